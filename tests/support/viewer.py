"""Run folders whose rollouts are given by hand and written by the run's own writers, and a viewer to serve them."""

import asyncio
import threading
from contextlib import AsyncExitStack, contextmanager
from functools import cache
from urllib.parse import urlencode

from ramet.chat.messages import tool_call
from ramet.records import (
    FORMAT_VERSION,
    Completion,
    Outcome,
    Prompt,
    PromptGroupRecord,
    Reply,
    Sample,
    Score,
    Shaped,
    Task,
    Turn,
)
from ramet.report.viewer.runs import Runs
from ramet.report.viewer.server import serving
from ramet.rewards.advantages import finish, rollout_advantages
from ramet.rewards.group import Group
from ramet.rollout.metrics import labelled, summarize
from ramet.runs.folder import RunFolder
from ramet.runs.setups import Setup, continued
from ramet.training.batch import admit, by_environment, summarize_groups
from ramet.training.settings import GrpoSettings
from support.endpoint import fetch
from support.models import tiny_tokenizer

HOSTILE = '</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"><!-- ${x} $script'


@cache
def tokenizer():
    return tiny_tokenizer().backend_tokenizer


def ids_of(text):
    return tuple(tokenizer().encode(text, add_special_tokens=False).ids)


def said(content, role="assistant", **fields):
    return {"role": role, "content": content, **fields}


def reply(prompt, message, text=None):
    """The nth token has the log-probability -n / 4."""
    ids = ids_of(text or message["content"])
    return Reply(
        message, Turn(ids_of(prompt), ids, tuple(-n / 4 for n in range(len(ids))), (0,) * len(ids), "end_token")
    )


def scored(messages, replies, reward, changes=None, **details):
    if reward is None:
        return Completion(tuple(messages), tuple(replies), Score(), "error", error=details.get("error", "no grader"))
    shaped = Shaped(reward + sum((changes or {}).values()), {}, changes or {})
    return Completion(tuple(messages), tuple(replies), Score(reward, details=details), shaped=shaped)


def answered(question, answer, reward, changes=None, **details):
    return scored([said(question, "user"), said(answer)], [reply(question, said(answer))], reward, changes, **details)


def from_endpoint(question, answer, reward):
    turn = Turn((), (), (), (), "end_token", (11, 3))
    return scored([said(question, "user"), said(answer)], [Reply(said(answer), turn)], reward)


def with_tools(question, reward, text="Oslo"):
    """Two calls at once, whose results come in the other order."""
    calls = [tool_call("a", "weather", f'{{"city": "{text}"}}'), tool_call("b", "clock", "{}")]
    asking = said("", reasoning_content=f"Ask about {text}.", tool_calls=calls)
    results = [said("noon", "tool", tool_call_id="b"), said(f"rain in {text}", "tool", tool_call_id="a")]
    replies = [reply(question, asking, "<calls>"), reply(f"{question}<calls><results>", said("It rains."))]
    return scored([said(question, "user"), asking, *results, said("It rains.")], replies, reward)


def branching(question, reward):
    """The agent drops its first reply from the history."""
    replies = [reply(question, said("A draft")), reply(f"{question} Again.", said("The end"))]
    return scored([said(question, "user"), said("Again.", "user"), said("The end")], replies, reward)


class WrittenRun:
    def __init__(self, path, rollouts_limit=None, *, with_tokenizer=True, **grpo):
        self.path = path
        self.folder = RunFolder(path, rollouts_limit)
        self.settings = GrpoSettings(**grpo)
        self.config = {"format_version": FORMAT_VERSION, "grpo": self.settings.model_dump(mode="json")}
        self.steps = self.drawn = 0
        path.mkdir(parents=True)
        self.folder.start(self.config, Setup(self.config, {}))
        if with_tokenizer:
            tokenizer().save(str(path / "tokenizer.json"))

    def train(self, *groups, **metrics):
        """A group is a list of rollouts, or a pair of an environment's name and that list."""
        self.steps += 1
        entries = [self._credited(admit(self._record(group), self.settings)) for group in groups]
        self.folder.write_rollouts("train", self.steps, (line for entry in entries for line in entry.lines()))
        self.folder.write_ledger(self.steps, [(entry.record.task, entry.outcome, entry.reason) for entry in entries])
        self.folder.write_metrics(
            "train", self.steps, summarize_groups(entries) | by_environment(entries) | {"seconds": 2.0} | metrics
        )

    def checkpoint(self):
        return self.steps, self.drawn, self.folder.sync()

    def resume(self, checkpoint):
        self.steps, self.drawn, sizes = checkpoint
        self.folder.rewind(self.steps, sizes, keep=False)
        self.folder.describe(self.config, continued(self.folder.setups(), self.steps, Setup(self.config, {})))

    def _record(self, group):
        env, completions = group if isinstance(group, tuple) else ("main", group)
        prompt = Prompt(completions[0].messages[:1])
        row = {"prompt": prompt.messages[0]["content"], "note": completions[0].answer}
        task = Task(f"train-{self.drawn}", env, prompt, row, "rows.jsonl", self.drawn % 4)
        self.drawn += 1
        return PromptGroupRecord(task, tuple(completions))

    def _credited(self, entry):
        if entry.outcome is Outcome.TRAINED:
            [values] = rollout_advantages(self.settings.adv_estimator, [Group.of(entry.record)])
            places = [place for place, each in enumerate(entry.record.completions) if each.shaped]
            samples = [Sample((), 0.0, float(value)) for value in values]
            entry.samples = dict(zip(places, finish(self.settings, samples), strict=True))
            if not values.any():
                entry.end(Outcome.NO_SIGNAL, "all rewards are equal")
        return entry


def _summary(records):
    names = {record.task.env for record in records}
    parts = {name: summarize(record for record in records if record.task.env == name) for name in names}
    return summarize(records) | labelled("env", parts) | {"seconds": 2.0}


def pair(question, best="right", worst="wrong"):
    return [answered(question, best, 1.0), answered(question, worst, 0.0)]


def every_outcome(run):
    """A ledger of 2,400 prompts in two environments, in which no two losses have the same message."""
    endings = [(Outcome.TRAINED, None)] * 1200
    endings += [(Outcome.NO_SIGNAL, f"all rewards are {reward}") for reward in [*range(5)] * 200 + [0] * 100]
    endings += [(Outcome.FAILED, f"0 of 4 rollouts were scored: no answer in row {n}") for n in range(40)]
    endings += [(Outcome.STALE, None)] * 30
    endings += [(Outcome.SKIPPED, f"the prompt has {5000 + n} tokens") for n in range(20)]
    endings += [(Outcome.UNUSED, "the run ended before its step")] * 10
    environments = ("workplace_assistant_simple_agent", "maths")
    tasks = (Task(f"train-{n}", environments[n % 2], Prompt(()), {}, "rows.jsonl", n) for n in range(len(endings)))
    lines = [(task, *ending) for task, ending in zip(tasks, endings, strict=True)]
    for step in range(3):
        run.folder.write_ledger(step + 1, lines[step::3])


class Viewer:
    def __init__(self, url):
        self.url = url
        self.origin, _, self.token = url.partition("/?token=")

    def get(self, topic, run="run", **query):
        """(status, body)."""
        return fetch(f"{self.origin}/api/{topic}?{urlencode({'run': run, 'token': self.token, **query})}")[:2]

    def ask(self, topic, run="run", **query):
        status, body = self.get(topic, run, **query)
        assert status == 200, body
        return body

    def all_of(self, topic, field, **query):
        """Follows the pages, of which a busy machine makes more."""
        pages = [self.ask(topic, **query)]
        while pages[-1]["more"]:
            pages.append(self.ask(topic, **query | {"after": pages[-1]["after"]}))
        return [item for page in pages for item in page[field]]

    def groups(self, **query):
        return {group["group_id"]: group for group in self.all_of("groups", "groups", **query)}

    def column(self, topic, name, **query):
        page = self.ask(topic, **query)
        return [row[page["columns"].index(name)] for row in page["rows"]]


@contextmanager
def viewing(*paths, port=0):
    """The real server, on a thread of its own."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        started = stack.enter_async_context(serving(Runs(paths), port))
        yield Viewer(asyncio.run_coroutine_threadsafe(started, loop).result())
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()

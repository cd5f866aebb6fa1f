"""A fault of the model is trained on, any other is not, and where Ramet cannot tell it stops."""

import asyncio
import errno
import json
import subprocess
import threading
import time

import pytest
from aiohttp import web

from ramet import RunError
from ramet.envs import calling
from ramet.envs.functions import RewardFunction
from ramet.runtime.http.client import Client
from ramet.runtime.http.server import serving
from support.endpoint import last_text
from support.engines import ScriptedEngine, script_replies
from support.project import command
from support.rollouts import manager_for, play, run, task, tool_call

MODES = {"in process": {}, "workers": {"grader_timeout_s": 20}, "server": {"server": True}}


@pytest.fixture
def guessing(project, monkeypatch):
    """One rollout in four gives no number."""
    script_replies(monkeypatch, ["1", "1", "0", "?"])
    project.write("custom.py", "def custom(answer, row):\n    return int(answer)\n")

    def configure(**settings):
        project.configure(env={"main": {"reward": "custom.py:custom", **settings}})
        return project

    return configure


@pytest.mark.parametrize("mode", MODES)
def test_a_reward_that_raises_on_some_answers_saves_and_stops(guessing, mode):
    project = guessing(**MODES[mode])
    words = r"(?s)raised on 3 of its last 12 .*on_error.*the answer '\?'.*custom.py\", line 2.*ValueError: invalid"
    with pytest.raises(RunError, match=words):
        project.train()
    assert project.run.checkpoints() == ["step_1"]


def test_an_evaluation_reports_no_figure_that_leaves_those_answers_out(guessing):
    with pytest.raises(RunError, match="raised on 12 of its last 48"):
        guessing().evaluate("eval.num_repeats=4")


@pytest.mark.parametrize("mode", ["in process", "server"])
def test_on_error_gives_them_a_reward(guessing, mode):
    run = guessing(on_error=-1, **MODES[mode]).train()
    assert run.column("reward") == [0.25] * 2 and run.column("num_unscored_rollouts") == [0, 0]


def test_on_error_is_a_penalty_under_gdpo_too(project, monkeypatch):
    script_replies(monkeypatch, ["1", "9", "0", "?"])
    project.use("def custom(answer, row):\n    return {'right': int(answer) / (row['id'] > 0), 'cost': -1}\n")
    run = project.train("env.main.on_error=-5", "grpo.adv_estimator.name=gdpo", "data.shuffle=false")
    ranked = sorted(run.rollouts()[4:8], key=lambda line: line["advantage"])
    assert [line["answer"] for line in ranked] == ["?", "0", "1", "9"] and run.outcomes()[0] == "no_signal"


@pytest.mark.slow
def test_a_reward_that_raises_behind_ramet_serve_is_treated_alike(guessing):
    project = guessing()
    with project.serving(config=project.write("served.yaml", "env: {main: {reward: 'custom.py:custom'}}")) as urls:
        project.configure(env={"main": {"url": urls["main"]}})
        with pytest.raises(RunError, match=r"(?s)raised on 3 of its last 12 .*ValueError: invalid"):
            project.train()
        assert project.train("env.main.on_error=-1", "run_dir=paid").column("reward") == [0.25] * 2


@pytest.mark.parametrize("error", ["OSError(28, 'No space left')", "HTTPError('', 401, 'Expired', None, None)"])
def test_on_error_pays_nothing_for_the_rewards_own_trouble(project, error):
    project.use(f"from urllib.error import HTTPError\ndef custom(answer, row):\n    raise {error}\n")
    with pytest.raises(RunError, match="an outage in the environment 'main'"):
        project.train("env.main.on_error=0")


def test_a_comparison_says_how_many_rollouts_it_leaves_out(guessing):
    project = guessing(on_error="unscored")
    project.evaluate("eval.num_repeats=4", "run_dir=earlier")
    run = project.evaluate("eval={num_repeats: 4, baseline: earlier, allow_other_rules: true}", "env.main.on_error=0")
    assert "(0 rollouts not scored, and 12 of the baseline's)" in run.log()


def test_a_headline_says_how_many_rollouts_it_leaves_out(guessing):
    run = guessing(on_error="unscored").train()
    assert run.log().count("reward 0.667 (3 of 12 rollouts not scored)") == 2


def test_rare_errors_stop_nothing(project):
    project.use("def custom(answer, row):\n    return 1 / (row['id'] % 60)\n")
    project.write_rows("train.jsonl", [{"prompt": "Hi", "id": index + 1} for index in range(200)])
    (metrics,) = project.evaluate("policy.generation.max_new_tokens=1").column("num_unscored_rollouts", "validation")
    assert metrics == 3


AGENT = """
import json, urllib.request

def custom(base_url, row):
    body = json.dumps({"messages": [{"role": "user", "content": row["prompt"]}]}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    (choice,) = json.load(opener.open(base_url + "/chat/completions", body))["choices"]
    if choice["finish_reason"] == "length":
        raise RuntimeError("the reply was cut off")
    return float(choice["message"]["content"])

def length(answer, row):
    return len(answer)
"""


@pytest.mark.parametrize(("reward", "expected"), [({}, [2, 2, 3, 5]), ({"reward": "custom.py:length"}, [1, 1, 1, 4])])
def test_an_agent_that_raises_on_a_reply_that_was_cut_off_is_scored(project, monkeypatch, reward, expected):
    script_replies(monkeypatch, ["2", "3", "5", "far too long"])
    project.write("custom.py", AGENT)
    project.configure(env={"main": {"agent": "custom.py:custom", **reward}})
    run = project.train("grpo={max_num_steps: 1, num_prompts_per_step: 1}")
    assert sorted(line["reward"] for line in run.rollouts()) == expected and run.column("truncation_rate") == [0.25]


def test_replies_that_are_all_cut_off_count_as_truncated(project, monkeypatch):
    script_replies(monkeypatch, ["far too long"])
    project.use(AGENT, "agent")
    with pytest.raises(RunError, match=r"gave up at a limit \(length\)"):
        project.train()
    assert project.run.column("truncation_rate") == [1, 1]


def test_a_reply_that_was_cut_off_ties_with_its_worst_sibling_under_gdpo(project, monkeypatch):
    script_replies(monkeypatch, ["2", "3", "5", "far too long"])
    project.use(
        AGENT.replace('float(choice["message"]["content"])', '{"a": int(choice["message"]["content"]), "b": -9}'),
        "agent",
    )
    run = project.train("grpo={max_num_steps: 1, num_prompts_per_step: 1, adv_estimator: {name: gdpo}}")
    advantages = {line["answer"]: line["advantage"] for line in run.rollouts()}
    assert advantages["far "] == advantages["2"] < advantages["3"]


def test_an_agent_whose_own_reward_raises_on_some_answers_saves_and_stops(project, monkeypatch):
    script_replies(monkeypatch, ["1", "1", "0", "?"])
    project.use(AGENT, "agent")
    with pytest.raises(RunError, match=r"(?s)raised on 3 of its last 12 .*the answer '\?'.*could not convert"):
        project.train()
    assert project.train("env.main.on_error=-1", "run_dir=paid").column("reward") == [0.25] * 2


def full_disk(code: str) -> str:
    """Writes."""
    raise OSError(errno.ENOSPC, "No space left on device")


def misspelt(code: str) -> str:
    """Computes."""
    return cdoe  # noqa: F821


def calculator(code: str) -> str:
    """Computes."""
    return eval(code)


@pytest.mark.parametrize(("tool", "is_scored"), [(full_disk, False), (misspelt, False), (calculator, True)])
def test_a_tools_own_trouble_is_not_the_models(tool, is_scored):
    completion = play(RewardFunction(lambda answer, row: 0, [tool]), tool_call(tool.__name__, code="x"), max_turns=1)
    assert (completion.reward is not None, completion.tool_errors) == (is_scored, is_scored)


class ServerError(Exception):
    status_code = 500


@pytest.mark.parametrize(
    ("failing", "expected"),
    [
        (lambda key, calls: key == "bad", [(0, 0), (0, 1)]),
        (lambda key, calls: key == "bad" and calls.count(key) == 1, [(0, 0), (0, 0)]),
        (lambda key, calls: True, [(None, 1), (None, 1)]),
    ],
    ids=["again", "once", "for all"],
)
def test_a_500_is_the_models_only_if_it_comes_again_while_other_calls_succeed(failing, expected):
    calls, keys = [], {}

    async def look_up(key: str) -> str:
        """Asks a server."""
        calls.append(key)
        if failing(key, calls):
            raise ServerError
        return "found"

    class Engine(ScriptedEngine):
        async def generate(self, request):
            key = keys.setdefault(request.seed, "bad" if keys else "good")
            script = lambda prompt, _: "Done" if "<tool_response>" in prompt else tool_call("look_up", key=key)  # noqa: E731
            return await ScriptedEngine(script).generate(request)

    record = run(manager_for(RewardFunction(lambda answer, row: 0, [look_up]), Engine(), context=4000), count=2)
    assert [(each.reward, each.tool_errors) for each in record.completions] == expected


def test_retry_after_holds_back_every_caller_of_a_server():
    arrivals = []

    async def handle(_):
        arrivals.append(time.monotonic())
        return web.Response(status=429, headers={"Retry-After": "0.6"}) if len(arrivals) == 1 else web.Response()

    async def main():
        async with serving([web.post("/", handle)]) as url:
            first, second = Client(url, "a"), Client(url, "b")
            assert (await first.post("/", {})).status == 429
            await asyncio.gather(*(client.post("/", {}) for client in [first, second] * 4))
            await asyncio.gather(first.close(), second.close())

    asyncio.run(main())
    assert len(arrivals) == 9 and arrivals[1] - arrivals[0] >= 0.6


LIMITED = """
import time
from urllib.error import HTTPError

refused = []

def ask():
    if not refused:
        refused.append(time.monotonic())
        raise HTTPError("", 429, "Slow down", {"Retry-After": "0.5"}, None)
    return time.monotonic() - refused[0]

def custom(answer, row):
    return ask()

class Judge:
    async def compare(self, conversation, responses, principle, reference):
        return [ask()] * len(responses), {}
"""


@pytest.mark.parametrize(
    "sections",
    [
        {"env": {"main": {"reward": "custom.py:custom"}}},
        {"env": {"main": {}}, "judges": {"own": {"type": "custom.py:Judge"}}},
    ],
    ids=["reward", "judge"],
)
def test_retry_after_is_honoured_where_the_users_own_client_meets_it(project, sections):
    project.write("custom.py", LIMITED)
    project.configure(**sections)
    run = project.train("grpo={max_num_steps: 1, num_prompts_per_step: 1}")
    assert run.column("total_reward/max")[0] >= 0.5


def completion(message, finish_reason="stop"):
    return 200, json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}]})


def test_a_reply_that_an_endpoint_withholds_is_not_scored(project, endpoint):
    replies = [
        completion({"content": None, "refusal": "I cannot help."}),
        completion({"content": ""}, "content_filter"),
        (400, '{"error": {"code": "content_filter"}}'),
        "Fine",
    ]
    endpoint.script = lambda request: replies[int(last_text(request).split()[1])]
    project.ask(endpoint)
    lines = sorted(project.evaluate("eval.limit=4").rollouts("validation"), key=lambda line: line["row_index"])
    assert [line["reward"] is None for line in lines] == [True, True, True, False]
    assert "I cannot help" in lines[0]["error"] and "content filter" in lines[1]["error"]


def test_a_reasoning_model_is_asked_in_the_fields_that_it_takes(project, endpoint):
    def script(request):
        if "max_tokens" in request:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        if "top_p" in request:
            return 400, "Unsupported parameter: 'top_p'."
        return str(request["max_completion_tokens"])

    endpoint.script = script
    project.ask(endpoint, max_new_tokens=77)
    assert [line["answer"] for line in project.evaluate().rollouts("validation")] == ["77"] * 12
    with pytest.raises(RunError, match="Unsupported parameter: 'top_p'"):
        project.evaluate("policy.generation.top_p=0.5")


JUDGE = """
import math

class Flaky:
    calls = 0

    async def compare(self, conversation, responses, principle, reference):
        self.calls += 1
        return list(range(len(responses) - (self.calls == 1))), {}

class Broken:
    async def compare(self, conversation, responses, principle, reference):
        return [math.nan] * len(responses), {}
"""


@pytest.mark.parametrize("judge", [{"type": "judge.py:Flaky"}, {"type": "judge.py:Broken", "weight": 0}])
def test_a_judges_short_list_is_asked_for_again_and_a_part_without_weight_costs_nothing(project, judge):
    project.write("judge.py", JUDGE)
    project.configure(judges={"second": judge})
    assert project.train("grpo.max_num_steps=1").column("num_unscored_rollouts") == [0]


def test_waiting_for_a_thread_does_not_count_and_a_hung_call_holds_none(monkeypatch):
    monkeypatch.setattr(calling, "_THREADS", 1)
    never = threading.Event()

    def reward(answer, row):
        never.wait(None if answer == "reply 0" else 0)
        return 1

    manager = manager_for(RewardFunction(reward), timeout_s=0.3)
    manager.retries.settings = manager.retries.settings.model_copy(update={"max_infra_attempts_per_prompt": 1})
    hung, *others = sorted(run(manager, task(), 4).completions, key=lambda each: each.answer)
    never.set()
    assert "timeout_s" in hung.error and [each.reward for each in others] == [1] * 3


@pytest.mark.slow
def test_a_call_that_never_returns_does_not_keep_the_command_from_exiting(project, endpoint):
    project.ask(endpoint)
    project.write(
        "custom.py", "import time\ndef custom(answer, row):\n    time.sleep(600 * (row['id'] == 0))\n    return 1"
    )
    project.configure(env={"main": {"reward": "custom.py:custom", "timeout_s": 0.5}})
    arguments = command("eval", project.config, "rollout_failure.max_infra_attempts_per_prompt=1")
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "1 of 12 rollouts not scored" in result.stdout + result.stderr


def test_on_error_does_not_pay_for_an_outage_in_a_worker_process(project):
    project.use("def custom(answer, row):\n    if row['id'] == 0:\n        raise ConnectionError\n    return 1\n")
    run = project.evaluate("env.main={grader_timeout_s: 20, on_error: -5}", "eval.limit=3")
    assert {(line["reward"], line["fault"]) for line in run.rollouts("validation")} == {
        (None, "infrastructure"),
        (1, None),
    }

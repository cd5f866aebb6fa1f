"""The classic API's groups, faults and rows, on the real library."""

import os
import signal
from collections import Counter

import psutil
import pytest

from ramet import ConfigError
from support import vf
from support.endpoint import last_text
from support.families import OUR_GYM
from support.project import read_lines
from support.rollouts import tool_call

pytestmark = vf.needs("classic")

RECORDING = """
import json, os
import verifiers as vf
from datasets import Dataset

class Unsteady(vf.SingleTurnEnv):
    '''The first rollout of every third row is lost, and so is the first scoring of the row after it.'''
    seen = set()

    async def setup_state(self, state):
        if state["example_id"] % 3 == 0 and state["example_id"] not in self.seen:
            self.seen.add(state["example_id"])
            raise vf.InfraError("the sandbox is gone")

def load_environment(record):
    def ranks(completions, states):
        ids = [state["example_id"] for state in states]
        with open(record, "a") as file:
            print(json.dumps({"ids": ids, "answers": [c[-1]["content"] if c else "" for c in completions]}), file=file)
        if ids[0] % 3 == 1 and ids[0] not in Unsteady.seen:
            Unsteady.seen.add(ids[0])
            raise ConnectionError("the judge is gone")
        return [10 * ids[0] + place for place in range(len(ids))]

    rows = [{"question": f"Twin {number // 2}"} for number in range(6)]
    return Unsteady(dataset=Dataset.from_list(rows), rubric=vf.Rubric([ranks]))
"""
FAULTY = """
import asyncio, os, time
import verifiers as vf
from datasets import Dataset

async def main(completion):
    match said := completion[-1]["content"]:
        case "raise": raise ValueError("no grade")
        case "outage": raise ConnectionError("no judge")
        case "hang": await asyncio.sleep(600)
        case "freeze" if not os.path.exists("frozen"):
            open("frozen", "w").write(str(os.getpid()))
            time.sleep(600)
    return {"none": None, "nan": float("nan")}.get(said, 0.5)

def bonus(**_):
    return 1

def watched(completion):
    said = completion[-1]["content"]
    return float("nan") if said == "nan metric" else 1 / (said != "metric")

def load_environment(prompts):
    rubric = vf.Rubric([main, bonus, watched], [2, 0.25, 0])
    return vf.SingleTurnEnv(dataset=Dataset.from_list([{"question": each} for each in prompts]), rubric=rubric)
"""


def use(project, source, config=None, **settings):
    project.write("custom.py", source)
    project.configure(env={"vf": vf.entry("classic", "custom.py", config, **settings)}, data={"shuffle": False})


@pytest.mark.parametrize("lag", ["max_trajectory_age_steps: 0", "max_trajectory_age_steps: 2, straggler_factor: null"])
def test_a_rubric_gets_all_rollouts_of_one_prompt_and_no_others(project, lag):
    use(project, RECORDING, {"record": str(project.path / "record.jsonl")})
    run = project.train(f"grpo={{{lag}}}")

    calls = read_lines(project.path / "record.jsonl")
    assert Counter(tuple(call["ids"]) for call in calls) == {(row,) * 4: 2 if row % 3 == 1 else 1 for row in range(6)}
    latest = {call["ids"][0]: call["answers"] for call in calls}
    for row in range(6):
        group = [line for line in run.rollouts() if line["row_index"] == row]
        assert [line["reward"] for line in group] == [10 * row + place for place in range(4)]
        assert [line["answer"].strip() for line in group] == [(answer or "").strip() for answer in latest[row]]
    assert latest[0] != latest[1] and sum(run.column("num_infrastructure_retries")) == 4
    assert [line["outcome"] for line in run.accounted()] == ["trained"] * 6


def test_a_reward_function_that_fails_leaves_its_rollout_unscored(project, endpoint):
    """Where the library itself gives 0."""
    prompts = ["fine", "raise", "outage", "none", "nan", "hang", "metric", "nan metric", "empty"]
    use(project, FAULTY, {"prompts": prompts}, timeout_s=3)
    project.ask(endpoint)
    endpoint.script = lambda request: last_text(request).replace("empty", "")
    attempts = "rollout_failure={max_infra_attempts_per_prompt: 1, max_data_attempts_per_prompt: 1}"
    lines = {line["row"]["question"]: line for line in project.evaluate(attempts).rollouts("validation")}

    assert {name: (line["reward"], line["fault"]) for name, line in lines.items()} == {
        "fine": (1.25, None),
        "raise": (None, "data"),
        "outage": (None, "infrastructure"),
        "none": (None, "data"),
        "nan": (None, None),
        "hang": (None, "infrastructure"),
        "metric": (1.25, None),
        "nan metric": (1.25, None),
        "empty": (0.25, None),
    }
    assert lines["raise"]["error"] == "main raised ValueError: no grade" and "timeout_s" in lines["hang"]["error"]
    assert lines["fine"]["components"] == {"main": 1, "bonus": 0.25}
    assert lines["fine"]["metrics"] == {"main": 0.5, "bonus": 1, "watched": 1, "num_turns": 1}
    assert "watched" not in lines["metric"]["metrics"]


AWKWARD = """
import datetime, os
import verifiers as vf
from datasets import Dataset

def rows(*questions):
    return Dataset.from_list([{"question": each, "made": datetime.date(2020, 1, 2)} for each in questions])

def probe(fault: str) -> str:
    '''Fail.'''
    raise {"sandbox": vf.SandboxError, "link": ConnectionError, "typo": KeyError}[fault](os.environ["SEARCH_KEY"])

def answered(completion):
    return len(completion[-1]["content"].strip())

class Chatty(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        if messages[0]["content"] == "late":
            raise TimeoutError
        said = await state["client"].get_response([vf.UserMessage(content="user")], state["model"], {}, state=state)
        return [vf.UserMessage(content=said.message.content)]

class Singly(vf.Rubric):
    async def score_rollout(self, state):
        state["reward"], state["metrics"] = 7, {}

def load_environment():
    think, plain = vf.ThinkParser(), lambda: vf.Rubric((answered,))
    faults, form = rows("sandbox", "link", "typo"), vf.Rubric([think.get_format_reward_func()])
    members = {
        "tools": vf.ToolEnv([probe], stop_errors=[vf.SandboxError], dataset=faults, rubric=plain()),
        "think": vf.SingleTurnEnv(dataset=rows("whole"), parser=think, rubric=form),
        "chat": Chatty(2, dataset=rows("late", "chat", "musing", "beyond the limit"), rubric=plain()),
        "singly": vf.SingleTurnEnv(dataset=rows("single"), rubric=Singly()),
    }
    return vf.EnvGroup(list(members.values()), list(members))
"""


def test_the_models_faults_are_scored_and_those_of_the_infrastructure_are_not(project, endpoint):
    def script(request):
        if request.get("tools") and not vf.turn_of(request):
            return tool_call("probe", fault=last_text(request))
        thoughts = {"whole": "<think>\nHm\n</think>\n42", "musing": "<think>On and on"}
        return thoughts.get(request["messages"][0]["content"], "Yes")

    use(project, AWKWARD, variables={"SEARCH_KEY": "open-sesame"}, max_train_rows=3)
    project.ask(endpoint)
    endpoint.script = script
    run = project.evaluate("rollout_failure.max_infra_attempts_per_prompt=1")
    lines = {line["row"]["question"]: line for line in run.rollouts("validation")}
    assert {name: (line["reward"], line["fault"], len(line["turns"])) for name, line in lines.items()} == {
        "sandbox": (None, "infrastructure", 1),
        "link": (None, "infrastructure", 2),
        "typo": (3, None, 2),
        "whole": (1, None, 1),
        "late": (None, "infrastructure", 1),
        "chat": (3, None, 2),
        "musing": (0, None, 2),
        "single": (7, None, 1),
    }
    assert lines["link"]["error"] == "InfraError: the tool probe failed: ConnectionError: <secret>"
    assert "sesame" not in (run.path / "config.yaml").read_text() and lines["chat"]["row"]["made"] == "2020-01-02"


@pytest.mark.thorough
def test_a_worker_that_freezes_is_replaced(project, endpoint):
    use(project, FAULTY, {"prompts": ["freeze"]}, timeout_s=1, group_timeout_s=200)
    project.ask(endpoint)
    endpoint.script = last_text
    run = project.evaluate()
    assert run.column("reward", "validation") == [1.25] and "has not answered for 1 s" in run.log()
    assert not psutil.pid_exists(int((project.path / "frozen").read_text())) and not psutil.Process().children()


def test_a_worker_that_is_killed_is_restarted(project, endpoint):
    use(project, FAULTY, {"prompts": ["fine"]})
    project.ask(endpoint)

    def script(request):
        if len(endpoint.requests) == 1:
            (worker,) = [p for p in psutil.Process().children(recursive=True) if p.cmdline()[1:2] == ["-P"]]
            os.kill(worker.pid, signal.SIGKILL)
        return "fine"

    endpoint.script = script
    run = project.evaluate()
    assert run.column("reward", "validation") == [1.25] and "custom is being restarted" in run.log()


def test_an_environment_is_loaded_once_and_what_it_says_meanwhile_is_logged(project, endpoint):
    use(
        project, f"{FAULTY}\nprint('loading', file=open('loads', 'a', 1))\nprint('almost there')", {"prompts": ["fine"]}
    )
    project.ask(endpoint)
    endpoint.script = last_text
    run = project.evaluate()
    assert run.column("reward", "validation") == [1.25] and (project.path / "loads").read_text() == "loading\n"
    assert "almost there" in (run.path / "logs" / "custom.log").read_text() and not psutil.Process().children()


def test_three_families_train_in_one_run_by_weight(counting):
    words = vf.entry("classic", "mixed_group", {"num_train": 3, "num_eval": 1}, max_rollout_turns=2)
    counting.write_rows("plain.jsonl", [{"prompt": "Say anything"}])
    counting.configure(
        env={"plain": {"reward": "rewards.py:noise"}, "nemo_gym": OUR_GYM, "vf": {"words": words}},
        data={
            "train": [
                {"path": "plain.jsonl", "env": "plain", "weight": 1},
                {"path": "train.jsonl", "env": "counter_agent", "weight": 2},
                {"vf": "words/reverse", "weight": 2},
                {"vf": "words/sort", "weight": 1},
            ]
        },
    )
    run = counting.train("grpo={num_prompts_per_step: 6, max_num_epochs: null}", "policy.generation.max_new_tokens=90")
    shares = {"plain": 1, "counter_agent": 2, "words/reverse": 2, "words/sort": 1}
    assert Counter(line["env"] for line in run.rollouts()) == {name: 8 * share for name, share in shares.items()}
    assert not [line["error"] for line in run.rollouts() if line["error"]] and len(run.accounted()) == 12
    assert all(line[f"env/{name}/reward"] is not None for line in run.metrics() for name in shares)
    assert max(len(line["turns"]) for line in run.rollouts() if line["env"] == "words/sort") <= 2
    assert max(run.column("token_mult_prob_error")) < 1.001


@pytest.mark.thorough
def test_the_librarys_reasoning_gym_environment_runs_unmodified(project, endpoint):
    name = "verifiers.envs.integrations.reasoninggym_env:ReasoningGymEnv"
    config = {"gym": "chain_sum", "num_train_examples": 4, "num_eval_examples": 3}
    project.configure(env={"vf": vf.entry("classic", name, config)}, data={})
    project.write("last.jinja", "<turn>{{ messages[-1].content }}<end>")  # Its system prompt is beyond a tiny context.
    run = project.train("policy.tokenizer.chat_template=last.jinja")
    assert len(run.accounted()) == 4 and run.column("num_unscored_rollouts") == [0, 0]

    def script(request):
        terms = last_text(request).partition(":")[2].partition("=")[0].replace("- ", "-").replace("+ ", "").split()
        return f"<answer>{sum(map(int, terms)) if len(endpoint.requests) > 1 else 'none'}</answer>"

    endpoint.script = script
    project.ask(endpoint)
    lines = project.evaluate("run_dir=evaluated", "eval.concurrency=1").rollouts("validation")
    assert [(line["env"], line["reward"]) for line in lines] == [("reasoninggym_env", reward) for reward in (0, 1, 1)]


def test_rows_drawn_at_random_are_the_same_when_the_run_resumes(project):
    source = """
        import random
        import verifiers as vf
        from datasets import Dataset

        def load_environment():
            rows = Dataset.from_list([{"question": str(random.random())} for _ in range(9)]).shuffle()
            return vf.SingleTurnEnv(dataset=rows, rubric=vf.Rubric([lambda completion: len(str(completion))]))
    """
    use(project, source)
    project.train("grpo.max_num_steps=1")
    assert [line["row_index"] for line in project.train().accounted()] == list(range(6))


def test_all_that_is_wrong_is_told_before_training(project):
    stray = """
        import verifiers as vf

        def load_environment():
            group = vf.EnvGroup([vf.load_environment("reverse_text")], ["known"])
            group.dataset = group.dataset.map(lambda row: {"info": {"env_id": "stray"}})
            return group
    """
    project.write("stray.py", stray)
    entries = {
        "stray": vf.entry("classic", "stray.py"),
        "typo": vf.entry("classic", "reverse_text", {"wrods": 3}),
        "absent": vf.entry("classic", "owner/no-such-one@1"),
        "knob": vf.entry("classic", "reverse_text", rollouts_per_episode=2),
    }
    project.configure(env={"vf": entries}, data={})
    with pytest.raises(ConfigError) as raised:
        project.train()
    expected = ["'no_such_one'", "has no effect", "row 0 is for stray/stray, but there are ['stray/known']", "'wrods'"]
    for problem, name, words in zip(raised.value.problems, sorted(entries), expected, strict=True):
        assert problem.startswith(f"env.vf.{name}: ") and words in problem

    project.write_rows("own.jsonl", [{"prompt": "Hello", "task_source": "words/spelling"}])
    project.configure(
        env={"vf": {"words": vf.entry("classic", "mixed_group")}}, data={"train": ["own.jsonl", {"vf": "words/maths"}]}
    )
    with pytest.raises(
        ConfigError, match=r"(?s)line 1: there is no environment 'words/spelling'.*no train rows of 'words/maths'"
    ):
        project.train()
    assert not project.run.path.exists()

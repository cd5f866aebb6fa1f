"""The v1 API's agents, clients and hosted defaults, on the real library."""

import pytest

from ramet import ConfigError, RunError
from support import vf
from support.counting import ROWS
from support.endpoint import last_text
from support.rollouts import tool_call

pytestmark = vf.needs("v1")

FAULTY = """
import asyncio
import verifiers.v1 as vf

__all__ = ["Faulty"]

class Graded(vf.Task):
    async def finalize(self, trace, runtime):
        await asyncio.sleep(600 * (trace.last_reply == "unfinished"))

    @vf.reward(weight=2)
    async def main(self, trace):
        match trace.last_reply:
            case "raise": raise ValueError("no grade")
            case "outage": raise ConnectionError("no judge")
            case "hang": await asyncio.sleep(600)
            case "hosted": await vf.Judge().complete("Is it good?")
        return 0.5

class Generous(Graded):
    @vf.reward
    async def bonus(self):
        return 3

class Watched(Graded):
    @vf.reward(weight=0)
    async def watched(self):
        return float("nan")

class Faulty(vf.Taskset[Graded]):
    def load(self):
        tasks = [Graded(vf.TaskData(prompt=each)) for each in ("fine", "raise", "outage", "hang", "hosted")]
        tasks.append(Graded(vf.TaskData(prompt="unfinished", timeout=vf.TaskTimeout(finalize=0.1))))
        tasks += tasks[:1] * 40  # So that a probe finds a row that works.
        return [*tasks, Generous(vf.TaskData(prompt="subclass")), Watched(vf.TaskData(prompt="nan without weight"))]
"""


def test_faults_are_not_scored_and_no_judge_is_hosted_by_default(project, endpoint):
    project.write("faulty.py", FAULTY)
    project.configure(env={"vf": vf.entry("v1", "faulty.py", timeout_s=8)}, data={})
    project.ask(endpoint)
    endpoint.script = last_text
    attempts = "rollout_failure={max_infra_attempts_per_prompt: 1, max_data_attempts_per_prompt: 1}"
    lines = {line["row"]["prompt"]: line for line in project.evaluate(attempts).rollouts("validation")}
    assert {name: (line["reward"], line["fault"]) for name, line in lines.items()} == {
        "fine": (1, None),
        "raise": (None, "data"),
        "outage": (None, "infrastructure"),
        "hang": (None, "infrastructure"),
        "hosted": (None, "data"),
        "unfinished": (None, "infrastructure"),
        "subclass": (4, None),
        "nan without weight": (1, None),
    }
    assert "ValueError: no grade" in lines["raise"]["error"] and "hosted models are off" in lines["hosted"]["error"]
    assert lines["subclass"]["components"] == {"main": 1, "bonus": 3}


def test_a_reward_that_raises_stops_an_evaluation_unless_on_error_says_what_it_earns(project, endpoint):
    project.write("faulty.py", FAULTY)
    project.configure(env={"vf": vf.entry("v1", "faulty.py", max_train_rows=2)}, data={})
    project.ask(endpoint)
    endpoint.script = last_text
    with pytest.raises(RunError, match=r"(?s)raised on 3 of its last 6 .*faulty.py\", line.*ValueError: no grade"):
        project.evaluate("eval.num_repeats=3")
    assert project.evaluate("env.vf.on_error=-2").column("reward", "validation") == [-0.5]


TOOLS = """
import errno
import verifiers.v1 as vf

__all__ = ["Probing"]

class Refused(Exception):
    def __init__(self, status):
        self.status_code = status

class Tools(vf.Toolset[vf.CONFIG]):
    TOOL_PREFIX = None
    hiccups = [Refused(500)]

    @vf.tool
    async def probe(self, fault: str) -> str:
        match fault:
            case "link": raise ConnectionError("no route")
            case "disk": raise OSError(errno.ENOSPC, "No space left on device")
            case "bug": return fualt
            case "typo": return eval("fualt")
            case "once" if self.hiccups: raise self.hiccups.pop()
            case "401" | "404" | "500": raise Refused(int(fault))
        return "found"

class Task(vf.Task):
    @vf.reward
    async def found(self, trace):
        return trace.last_reply == "found"

class Probing(vf.Taskset[Task]):
    def load(self):
        return [Task(vf.TaskData(prompt=each)) for each in PROMPTS]

OWNER.toolsets = classmethod(lambda cls, config: [Tools(vf.CONFIG())])

if __name__ == "__main__":
    Tools.run()
"""
OUTAGE = None, "infrastructure"


@pytest.mark.parametrize(
    ("owner", "config", "expected"),
    [
        (
            "Probing",
            "SharedToolsetConfig",
            dict.fromkeys(["link", "disk", "bug", "401"], OUTAGE)
            | dict.fromkeys(["typo", "404", "500"], (0, None))
            | dict.fromkeys(["fine", "once"], (1, None)),
        ),
        ("Task", "ToolsetConfig", {"fine": (1, None), "401": OUTAGE}),
    ],
    ids=["shared", "one for each rollout"],
)
def test_a_tools_own_trouble_is_not_the_models(project, endpoint, owner, config, expected):
    def script(request):
        return last_text(request) if vf.turn_of(request) else tool_call("probe", fault=last_text(request))

    project.write(
        "probing.py", TOOLS.replace("OWNER", owner).replace("CONFIG", config).replace("PROMPTS", str([*expected]))
    )
    project.configure(env={"vf": vf.entry("v1", "probing.py")}, data={})
    project.ask(endpoint)
    endpoint.script = script
    run = project.evaluate("rollout_failure={max_infra_attempts_per_prompt: 1, max_outage_s: 600}")
    lines = {line["row"]["prompt"]: line for line in run.rollouts("validation")}
    assert {name: (line["reward"], line["fault"]) for name, line in lines.items()} == expected
    assert lines["401"]["error"] == "the tool probe failed: Refused: 401"


def test_what_would_leave_the_machine_or_run_unisolated_has_to_be_asked_for(project):
    pinned = """
        import verifiers.v1 as vf
        from v1_spelling import Spelling

        __all__ = ["Spelling", "Coding"]

        class Config(vf.EnvConfig):
            agent: vf.AgentConfig = vf.AgentConfig(harness={"id": "bash"})

        class Coding(vf.Env[Config]):
            async def run(self, task, agents):
                await agents.agent.run(task)
    """
    project.write("pinned.py", pinned)
    cases = {
        "bash": (vf.entry("v1", "pinned.py"), "environment_config.agent.runtime.type: is required"),
        "classic": (vf.entry("v1", "classic.py"), "needs verifiers==0.3.1"),
        "endless": (vf.entry("v1", "v1_guessing"), "max_train_rows: is required"),
        "judge": (
            vf.entry("v1", "v1_spelling", {"taskset": {"task": {"judges": [{"id": "reference"}]}}}),
            "taskset.task.judges.0.base_url: is required",
        ),
        "typo": (vf.entry("v1", "v1_guessing", {"guesess": 2}), "environment_config.guesess: Extra inputs"),
    }
    project.write("classic.py", "import verifiers as vf\nclass Mine(vf.SingleTurnEnv): ...")
    project.configure(env={"vf": {name: entry for name, (entry, _) in cases.items()}}, data={})
    with pytest.raises(ConfigError) as raised:
        project.train()
    for problem, (name, (_, words)) in zip(raised.value.problems, cases.items(), strict=True):
        assert problem.startswith(f"env.vf.{name}: ") and words in problem


def test_the_train_client_goes_through_the_generate_route(project):
    project.configure(
        env={"vf": vf.entry("v1", "v1_guessing", {"guesses": 2}, client="train", max_train_rows=6)},
        data={},
        judges={"length": {"type": "longer.py:Longer"}},
    )
    project.write(
        "longer.py",
        "class Longer:\n  async def compare(self, conversation, responses, principle, reference):\n"
        "    return list(range(len(responses))), {}",
    )
    run = project.train()
    assert run.column("num_unscored_rollouts") == [0, 0] and run.column("turns_per_sample/max") == [2, 2]
    assert max(run.column("token_mult_prob_error")) < 1.001 and min(run.column("grad_norm")) > 0
    assert all(line["messages"][0] == {"role": "user", "content": "Guess my digit."} for line in run.rollouts())


def test_the_librarys_best_of_n_runs_unmodified_in_any_group_size(project):
    """Six rollouts take two episodes of four traces, and a validation's one rollout takes one."""
    best = {"id": "best-of-n", "n": 4, "max_concurrent_agents": 1}
    entry = vf.entry("v1", "v1_spelling", best, rollouts_per_episode=4, max_eval_rows=2)
    project.configure(env={"vf": entry}, data={})
    run = project.train("grpo={num_generations_per_prompt: 6, val_at_end: true}")
    lines = run.rollouts()
    assert len(lines) == 36 and {len(line["turns"]) for line in lines + run.rollouts("validation")} == {1}
    for episode in (lines[start : start + 4] for start in range(0, 36, 6)):
        top = max(line["reward"] for line in episode)
        assert [line["metrics"]["best"] for line in episode] == [line["reward"] == top for line in episode]
    assert {line["row"]["idx"] for line in run.rollouts("validation")} == {0, 1}
    assert min(line["row"]["idx"] for line in lines) > 1 and "kept a batch waiting" not in run.log()


def test_more_trained_traces_than_were_announced_are_refused(project, endpoint):
    project.configure(env={"vf": vf.entry("v1", "v1_contest", max_train_rows=1)}, data={})
    project.ask(endpoint)
    with pytest.raises(RunError, match="4 traces of trained agents, but rollouts_per_episode is 1"):
        project.evaluate()


def test_the_librarys_simulated_user_is_played_by_the_policy_but_not_trained_on(project, endpoint):
    def script(request):
        if "role-playing" in request["messages"][0]["content"]:
            return ["Flip drawer", "Are you sure?", "###DONE###"][vf.turn_of(request)]
        return ["Hm", "reward"][vf.turn_of(request)]

    endpoint.script = script
    project.ask(endpoint)
    project.configure(env={"vf": vf.entry("v1", "v1_spelling", {"id": "user-sim"}, max_train_rows=1)}, data={})
    (line,) = project.evaluate().rollouts("validation")
    assert [message["content"] for message in line["messages"][1:]] == ["Flip drawer", "Hm", "Are you sure?", "reward"]
    assert (line["reward"], len(line["turns"]), line["metrics"]["user_turns"]) == (1, 2, 3)


@pytest.mark.thorough
def test_the_librarys_gym_taskset_runs_unmodified(counting):
    reference = counting.train("run_dir=reference", "data.shuffle=false").rollouts()
    with counting.serving(config=counting.write("served.yaml", "env: {main: {type: counter}}")) as urls:
        taskset = {"dataset": str(counting.path / "train.jsonl"), "task": {"resources_url": urls["main"]}}
        counting.configure(env={"vf": vf.entry("v1", "nemo-gym", {"taskset": taskset})}, data={"shuffle": False})
        run = counting.train()
    assert len(run.accounted()) == len(ROWS) and max(run.column("token_mult_prob_error")) < 1.001
    assert [line["reward"] for line in run.rollouts()] == [line["reward"] for line in reference]


def test_the_librarys_own_harness_program_runs_if_it_is_named(project, endpoint):
    home = {"HOME": vf.offline_home(project.path, "v1")}
    entry = vf.entry("v1", "v1_spelling", {"agent": {"harness": {"id": "null"}}}, max_train_rows=1, variables=home)
    project.configure(env={"vf": entry}, data={})
    project.ask(endpoint)
    endpoint.script = lambda _: "reward"
    assert project.evaluate().column("reward", "validation") == [1]
    assert list(project.path.glob(".cache/verifiers/runtimes/scripts/*.py"))

"""Reward code that hangs or crashes costs its own rollout, and code that does neither cannot tell where it runs."""

import importlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ramet import ConfigError, RunError
from support.endpoint import last_text
from support.engines import script_replies
from support.project import command, eventually
from support.rollouts import tool_call

FAULTS = {
    "regex": "re.match(r'(a+)+$', 'a' * 60 + 'b')",
    "loop": "while True: pass",
    "uninterruptible": "sum(itertools.repeat(0))",
    "sleep": "time.sleep(600)",
    "abort": "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()",
    "exit": "os._exit(3)",
}
PREAMBLE = """
import asyncio, itertools, os, re, resource, time
import ramet

with open("loads", "a") as file:
    file.write("x")
calls = []

def grade(answer, row):
    calls.append(answer)
    if answer == "bad" and row["id"] == 1:
        {fault}
    return len(calls)
"""
KINDS = {
    "function": ("reward", "custom = grade"),
    "async": ("reward", "async def custom(answer, row):\n    return grade(answer, row)"),
    "waiting": ("reward", "def custom(answer, row):\n    time.sleep(0.2)\n    return grade(answer, row)"),
    "group": ("group_reward", "def custom(answers, row):\n    return [grade(each, row) for each in answers]"),
    "run_rollouts": (
        "type",
        "class custom(ramet.Environment):\n"
        "    async def run_rollouts(self, episodes):\n"
        "        await asyncio.gather(*map(self.play, episodes))\n"
        "        return [grade(each.answer, each.row) for each in episodes]",
    ),
    "class": (
        "type",
        "class custom(ramet.Environment):\n"
        "    async def start(self, episode):\n"
        "        episode.state['row'] = episode.row\n"
        "    def score(self, episode):\n"
        "        return grade(episode.answer, episode.state['row'])",
    ),
}


@pytest.fixture
def faulty(project, monkeypatch):
    """One answer to the second row meets the fault. Each reward is the number of calls that the module has seen."""
    script_replies(monkeypatch, ["a", "bad", "b", "c"])

    def configure(kind, fault, timeout_s=1):
        key, source = KINDS[kind]
        project.write("custom.py", PREAMBLE.format(fault=FAULTS[fault]) + source)
        project.configure(
            env={"main": {key: "custom.py:custom", "timeout_s": timeout_s}},
            data={"train": "train.jsonl", "shuffle": False},
        )
        return project

    return configure


def unscored(run):
    return [(line["row_index"], line["answer"], line["error"]) for line in run.rollouts() if line["reward"] is None]


def loads(project):
    return len((project.path / "loads").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["regex", "loop", "sleep"])
def test_a_call_that_hangs_is_ended_and_named_and_the_modules_state_survives(faulty, fault):
    project = faulty("function", fault)
    run = project.train()
    ((row, answer, error),) = unscored(run)
    assert (row, answer) == (1, "bad") and error.endswith("custom.py:custom gave no result within its timeout_s (1 s)")
    assert "Row 1 of" in next(line for line in run.log().splitlines() if error in line)
    assert run.checkpoints() == ["step_2"] and loads(project) == 1 and not psutil.Process().children()
    # Only a call that waited may have met an outage, and is made again.
    assert (max(line["reward"] or 0 for line in run.rollouts()) == 24) == (fault != "sleep")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fault"), [("function", "uninterruptible"), ("async", "regex"), ("waiting", "regex"), ("class", "regex")]
)
def test_a_call_that_cannot_be_interrupted_is_killed_and_no_other_rollout_is_lost(faulty, kind, fault):
    run = faulty(kind, fault).train()
    ((row, answer, error),) = unscored(run)
    assert (row, answer) == (1, "bad") and "custom.py:custom gave no result within its timeout_s (1 s)" in error
    assert run.checkpoints() == ["step_2"] and not psutil.Process().children()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["group", "run_rollouts"])
def test_a_group_reward_that_hangs_costs_its_group_alone(faulty, kind):
    run = faulty(kind, "regex").train("env.main.on_error=unscored")
    assert [outcome == "failed" for outcome in run.outcomes()] == [False, True, False, False, False, False]
    assert "custom.py:custom gave no result within its timeout_s (1 s)" in run.ledger()[1]["reason"]


@pytest.mark.parametrize(
    ("kind", "fault", "words"),
    [
        ("function", "abort", "died of SIGABRT"),
        ("waiting", "exit", "exited with code 3"),
        ("class", "exit", "exited with code 3"),
    ],
)
@pytest.mark.slow
def test_a_call_that_crashes_its_process_is_named(faulty, kind, fault, words):
    run = faulty(kind, fault, timeout_s=600).train()
    ((row, answer, error),) = unscored(run)
    assert (row, answer) == (1, "bad") and error.endswith(f"custom.py:custom {words}")
    assert "is loaded again" in run.log() and run.checkpoints() == ["step_2"]


@pytest.mark.slow
def test_threads_that_spin_take_no_time_from_later_steps(project):
    project.use("""
        import time

        def custom(answer, row):
            while row["id"] == 1:
                try:
                    int(answer + "?")
                except ValueError:
                    pass
            before = time.process_time()
            time.sleep(0.2)
            return time.process_time() - before
    """)
    run = project.train("env.main={timeout_s: 1, on_error: unscored}", "data.shuffle=false")
    assert run.outcomes()[1] == "failed" and max(line["reward"] for line in run.rollouts()[-12:]) < 0.05


NOTES = '''
import os
from notes import taken

def note(episode) -> str:
    """Takes a note."""
    taken.add((episode.row["id"], episode.index))
    episode.row["index"] = episode.index
    return "noted"
'''
READING = """
import os
from notes import taken

def custom(answer, row):
    if (row["id"], row["index"]) == CRASHING:
        os._exit(1)
    return (row["id"], row["index"]) in taken
"""


def calling_tools(project):
    """Settings that leave room for a tool call in the tiny model's context."""
    project.write("template.jinja", "{% for m in messages %}<turn>{{ m.role[0] }}:<end>{% endfor %}<turn>a:")
    return "policy={generation: {max_new_tokens: 80}, tokenizer: {chat_template: template.jinja}}"


@pytest.mark.parametrize("crashing", [None, (1, 0)])
def test_a_reward_sees_what_its_episodes_tools_left_in_a_module_even_after_a_crash(project, monkeypatch, crashing):
    script_replies(monkeypatch, [tool_call("note")], then="Done")
    project.write("notes.py", "taken = set()")
    project.write("tools.py", NOTES)
    project.write("custom.py", READING.replace("CRASHING", repr(crashing)))
    project.configure(env={"main": {"reward": "custom.py:custom", "tools": ["tools.py:note"]}})
    run = project.train(calling_tools(project), "grpo.max_num_steps=1", "data.shuffle=false")
    assert [line["reward"] for line in run.rollouts()] == [1] * 4 + [None if crashing else 1] + [1] * 7


def test_calls_that_wait_run_side_by_side(project):
    project.use("""
        import threading

        everyone = threading.Barrier(12, timeout=20)

        def custom(answer, row):
            return everyone.wait()
    """)
    assert sorted(line["reward"] for line in project.train("grpo.max_num_steps=1").rollouts()) == list(range(12))


@pytest.mark.slow
def test_a_tools_wait_for_a_thread_does_not_count_against_the_deadline(project, monkeypatch):
    script_replies(monkeypatch, [tool_call("wait")], then="Done")
    project.write("tools.py", 'import time\ndef wait() -> None:\n    """Waits."""\n    time.sleep(1)')
    project.configure(env={"main": {"reward": "rewards.py:constant", "tools": ["tools.py:wait"], "timeout_s": 1.8}})
    shape = "grpo={max_num_steps: 1, num_generations_per_prompt: 32}"
    run = project.train(calling_tools(project), shape, "rollout_failure.max_infra_attempts_per_prompt=1")
    assert len(run.rollouts()) == 96 and unscored(run) == []
    assert all(line["messages"][2]["content"] == "null" for line in run.rollouts())


def test_prints_and_values_of_the_users_own_classes_arrive_without_torch(project, capsys):
    project.use("""
        import sys
        import ramet

        class Verdict(float):
            def __str__(self):
                return "fine"

        class Note:
            def __str__(self):
                return "a note"

        def custom(answer, row):
            print("grading é", row["id"])
            return ramet.Score(Verdict(1), metrics={"torch": "torch" in sys.modules}, details={"note": Note()})
    """)
    run = project.train("grpo.max_num_steps=1")
    assert capsys.readouterr().out.count("grading é") == 12 and "custom" not in sys.modules
    assert all(line["reward"] == 1 and "a note" in str(line) for line in run.rollouts())
    assert run.column("metric/torch") == [0]


OWN_VALUES = '''
import dataclasses, enum, json, threading, urllib.request
from collections import defaultdict
import numpy
import ramet

class Word(enum.StrEnum):
    AGAIN = "again"

@dataclasses.dataclass
class Note:
    points: int

    def __float__(self):
        return float(self.points)

def note(episode) -> str:
    """Takes a note."""
    episode.row.update(note=Note(7), lock=threading.Lock())
    return "noted"

def agent(base_url, row):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(base_url + "/chat/completions", body).close()
    row.update(note=Note(7), lock=threading.Lock())

def reward(answer, row):
    with row["lock"]:
        return row["note"].points

def rewards(answers, row):
    return [reward(answer, row) for answer in answers]

class Talk(ramet.Environment):
    async def start(self, episode):
        episode.state["tools"] = episode.tools
        episode.messages[0]["note"] = Note(7)

    async def respond(self, episode):
        return Word.AGAIN if len(episode.messages) == 2 else None

    def score(self, episode):
        assert episode.state["tools"] is episode.tools and episode.messages[2]["content"] == "again"
        return episode.messages[0]["note"].points

class Judge:
    async def compare(self, conversation, responses, principle, reference):
        return (Note(7) for _ in responses), defaultdict(lambda: 0, seen=numpy.float32(1))
'''


@pytest.mark.parametrize(
    "sections",
    [
        {"env": {"main": {"reward": "own.py:reward", "tools": ["own.py:note"]}}},
        {"env": {"main": {"group_reward": "own.py:rewards", "agent": "own.py:agent"}}},
        {"env": {"main": {"type": "own.py:Talk"}}},
        {"env": {"main": {}}, "judges": {"own": {"type": "own.py:Judge"}}},
    ],
    ids=["tool", "agent", "class", "judge"],
)
def test_code_may_keep_and_return_values_that_the_run_could_not_unpickle(project, monkeypatch, sections):
    script_replies(monkeypatch, [tool_call("note") if "tools" in sections["env"]["main"] else "Hi"], then="Done")
    project.write("own.py", OWN_VALUES)
    project.configure(**sections)
    run = project.train(calling_tools(project), "grpo={max_num_steps: 1, num_prompts_per_step: 1}")
    assert [line["reward"] for line in run.rollouts()] == [7] * 4 and "own" not in sys.modules


def test_a_reply_that_the_environment_stops_waiting_for_is_no_part_of_its_rollout(project, endpoint):
    def script(request):
        if last_text(request) == "Slowly":
            (project.path / "asked").touch()
            time.sleep(0.5)
        return last_text(request)

    endpoint.script = script
    project.ask(endpoint)
    project.use(
        """
        import asyncio, os
        import ramet

        class custom(ramet.Environment):
            async def rollout(self, episode):
                episode.messages[0]["content"] = "Slowly"
                slow = asyncio.create_task(episode.generate())
                while not os.path.exists("asked"):
                    await asyncio.sleep(0.01)
                slow.cancel()
                await asyncio.wait([slow])
                episode.messages[0]["content"] = "Quickly"
                await episode.generate()

            def score(self, episode):
                return 1
    """,
        "type",
    )
    (line,) = project.evaluate("eval.limit=1").rollouts("validation")
    assert [message["content"] for message in line["messages"]] == ["Quickly"] * 2 and len(line["turns"]) == 1


def test_a_rewards_own_processes_inherit_the_environment_of_the_run(project):
    """Another Python would fail on this one's standard library."""
    project.use("""
        import subprocess
        from concurrent.futures import ProcessPoolExecutor
        import ramet

        pool = ProcessPoolExecutor(1)

        def double(number):
            return 2 * number

        def custom(answer, row):
            path = subprocess.run("echo $PYTHONPATH", shell=True, capture_output=True, text=True).stdout.strip()
            return ramet.Score(pool.submit(double, 2).result(), details={"path": path})
    """)
    lines = project.train("grpo={max_num_steps: 1, num_prompts_per_step: 1}").rollouts()
    assert [(line["reward"], line["details"]["path"]) for line in lines] == [(4, os.environ.get("PYTHONPATH", ""))] * 4
    assert not psutil.Process().children()


def test_a_class_without_tools_starts_without_the_libraries_that_tools_need(project):
    project.use(
        """
        import sys
        import ramet

        class custom(ramet.Environment):
            def score(self, episode):
                return len(sys.modules.keys() & {"pydantic", "docstring_parser", "msgspec"})
    """,
        "type",
    )
    assert project.train("grpo.max_num_steps=1").column("reward") == [0]


def test_async_code_runs_on_the_main_thread_that_loaded_it(project):
    project.use(
        """
        import signal, sqlite3
        import ramet

        database = sqlite3.connect(":memory:")

        class custom(ramet.Environment):
            async def start(self, episode):
                signal.signal(signal.SIGUSR1, signal.SIG_IGN)
                (episode.state["one"],) = database.execute("select 1").fetchone()

            def score(self, episode):
                return episode.state["one"]
    """,
        "type",
    )
    assert project.train().column("reward") == [1, 1]


def test_a_module_that_the_calling_program_has_imported_shares_its_state_with_that_program(project, monkeypatch):
    project.write("imported.py", "seen = []\ndef custom(answer, row):\n    seen.append(answer)\n    return bonus")
    monkeypatch.syspath_prepend(project.path)
    module = importlib.import_module("imported")
    module.bonus = 3
    project.configure(env={"main": {"reward": "imported:custom"}})
    try:
        assert project.train().column("reward") == [3, 3] and len(module.seen) == 24
    finally:
        del sys.modules["imported"]


def test_a_file_that_crashes_as_it_loads_is_a_problem_of_the_config(project):
    project.use("import os\nos._exit(4)")
    with pytest.raises(ConfigError, match=r"env.main.reward: loading .*custom.py:custom failed: .*exited with code 4"):
        project.train()


@pytest.fixture
def often_faulty(faulty):
    """One answer to every row meets the fault."""

    def configure(kind, fault, timeout_s):
        project = faulty(kind, fault, timeout_s)
        project.write("custom.py", (project.path / "custom.py").read_text().replace(' and row["id"] == 1', ""))
        return project

    return configure


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "fault"), [("function", "exit"), ("function", "regex"), ("group", "exit")])
def test_a_reward_that_always_hangs_or_crashes_stops_the_run_within_a_few_calls(faulty, kind, fault):
    project = faulty(kind, fault, timeout_s=0.5)
    source = (project.path / "custom.py").read_text()
    project.write(
        "custom.py",
        source.replace('answer == "bad" and row["id"] == 1', "print('call', file=open('calls', 'a')) is None"),
    )
    with pytest.raises(RunError, match=r"(?s)hung or crashed in 3 of its 3 calls.*custom.py:custom"):
        project.train("grpo.num_prompts_per_step=12")
    assert (project.path / "calls").read_text().count("call") < 24 and not psutil.Process().children()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fault", "settings"),
    [
        ("function", "regex", "{}"),
        ("class", "exit", "{}"),
        # The loops slow their server down, which must still be the first to time out.
        ("function", "loop", "{server: true, group_timeout_s: 30}"),
        ("function", "exit", "{grader_timeout_s: 20}"),
        ("function", "regex", "{grader_timeout_s: 0.3}"),
    ],
)
def test_answers_that_hang_or_crash_the_reward_stop_the_run_or_get_on_error(often_faulty, kind, fault, settings):
    project = often_faulty(kind, fault, 1)
    overrides = [f"env.main={settings}", "grpo.max_num_steps=1"]
    with pytest.raises(RunError, match=r"(?s) 3 of its .*on_error.*the answer 'bad'"):
        project.train(*overrides)
    run = project.train(*overrides, "env.main.on_error=-1", "run_dir=paid")
    assert [line["reward"] == -1 for line in run.rollouts()] == [False, True, False, False] * 3 and not unscored(run)


@pytest.mark.slow
@pytest.mark.parametrize("waits", [False, True])
def test_crashes_that_cost_others_their_state_are_no_outage(often_faulty, waits):
    project = often_faulty("class", "exit", 600)
    source = (project.path / "custom.py").read_text()
    project.write("custom.py", source.replace("return grade(", f"return time.sleep({0.1 * waits}) or grade("))
    run = project.train(
        "env.main.on_error=-1", "grpo.max_num_steps=1", "rollout_failure.max_infra_attempts_per_prompt=1"
    )
    assert sorted(line["answer"] for line in run.rollouts() if line["reward"] == -1) == ["bad"] * 3
    assert not unscored(run) and "outage" not in run.log().replace(str(project.path), "")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "async"])
def test_on_error_pays_nothing_for_a_call_that_only_waited(faulty, kind):
    run = faulty(kind, "sleep").train("env.main.on_error=-1", "rollout_failure.max_infra_attempts_per_prompt=2")
    (line,) = (line for line in run.rollouts() if (line["row_index"], line["answer"]) == (1, "bad"))
    assert (line["reward"], line["fault"]) == (None, "infrastructure")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_a_run_whose_reward_hangs_and_all_its_processes(project, number):
    project.use(f"""
        import re

        def custom(answer, row):
            if row["id"] == 4:
                open("hanging", "w").close()
                {FAULTS["regex"]}
            return sum(answer.encode())
    """)
    with subprocess.Popen(command("train", project.config, "data.shuffle=false")) as process:
        try:
            assert eventually((project.path / "hanging").exists, 120)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            code = process.wait(30)
        finally:
            process.kill()
    assert children and eventually(lambda: not any(map(is_alive, children)))
    if number != signal.SIGKILL:
        assert code == 128 + number and project.run.checkpoints() == ["step_1"]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_rows_are_checked_in_batches_and_refused_by_their_own_lines(project):
    project.use(
        """
        import ramet

        class Custom(ramet.Environment):
            def check_row(self, row):
                assert row["id"] not in (3, 40, 69), row["id"]

            def score(self, episode):
                return 1
        """,
        "type",
        "Custom",
    )
    project.write_rows("train.jsonl", [{"prompt": "Hi" if index != 35 else [], "id": index} for index in range(70)])
    with pytest.raises(ConfigError) as refusal:
        project.train()
    lines = [problem.partition(", line ")[2].partition(":")[0] for problem in refusal.value.problems]
    assert lines == ["4", "36", "41", "70"]

"""MCP servers as tools, with real server processes. Only the model's replies are scripted."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

import ramet
from ramet.envs.loading import EnvironmentLoader
from ramet.envs.settings import EnvironmentSettings
from ramet.envs.user_code import open_user_code
from ramet.errors import ConfigError
from ramet.records import Prompt, Sampling, Task
from support import mcp_server
from support.mcp_tools import ADD_TWICE, SERVER, alive, all_results, playing, started
from support.rollouts import manager_for, task, tool_call

REWARD = {"reward": "support.project:noise"}

pytestmark = pytest.mark.usefixtures("project")


def groups(calls, *, environment=REWARD, tasks=None, count=2, timeout_s=20.0, servers=None, **server):
    """Play the tasks side by side. Nothing of a server may be left afterwards."""
    written = {"mcp_servers": servers or {"test": SERVER | server}, "timeout_s": timeout_s, **environment}
    settings = EnvironmentSettings.model_validate(written)

    async def run():
        async with AsyncExitStack() as stack:
            runner = EnvironmentLoader(stack, open_user_code(settings.references, stack)).load("main", settings)
            await runner.open_toolsets()
            manager = manager_for(runner, playing(calls), timeout_s=timeout_s, context=20_000, max_turns=20)
            return await asyncio.gather(*(manager.run(each, count, Sampling()) for each in tasks or [task()]))

    try:
        return asyncio.run(run())
    finally:
        assert not alive()


def offered(record):
    return [tool["function"]["name"] for tool in record.completions[0].tools]


def test_each_episode_has_a_session_of_its_own_and_all_pages_of_tools():
    (record,) = groups([*ADD_TWICE, tool_call("spawn")])
    assert all_results([record]) == [["2", "5", "5"]] * 2
    assert offered(record) == mcp_server.NAMES
    assert len(started()) == 1 + 2 * 2  # The trial's process, and each episode's with its child.


def test_a_shared_session_is_one_process_for_all():
    records = groups([tool_call("pid")], tasks=[task(), task(group_id="other")], shared=True)
    assert all_results(records) == [list(map(str, started()))] * 4


def test_an_episode_without_a_call_starts_no_process():
    assert all_results(groups([])) == [[], []]
    assert len(started()) == 1


def together(answers, row):
    return [1.0] * len(answers)


class Watching(ramet.Environment):
    """The reward is the most servers that an episode has seen alive."""

    async def run_tools(self, episode):
        await super().run_tools(episode)
        episode.state["most"] = max(episode.state.get("most", 0), len(alive()))

    async def run_rollouts(self, episodes):
        await asyncio.gather(*map(self.play, episodes))
        return [episode.state["most"] for episode in episodes]


@pytest.mark.slow
def test_a_bound_below_a_group_that_is_scored_together_stalls_nothing(caplog):
    servers = {"a": SERVER | {"max_sessions": 1, "tools": ["add"]}, "b": SERVER | {"tools": ["pid"]}}
    tasks = [task(), task(group_id="other")]
    calls = [tool_call("pid"), tool_call("add", n=1)]
    records = groups(calls, environment={"type": f"{__name__}:Watching"}, servers=servers, tasks=tasks)
    assert [found[1] for found in all_results(records)] == ["1"] * 4
    assert {each.reward for record in records for each in record.completions} == {2}
    assert "kept a batch waiting" not in caplog.text


def test_results_and_errors_as_the_model_reads_them():
    image = {"type": "image", "data": "AA==", "mimeType": "image/png"}
    note = {"type": "resource", "resource": {"uri": "file:///a", "text": "a note"}}
    blob = {"type": "resource", "resource": {"uri": "file:///b", "blob": "AA=="}}
    link = {"type": "resource_link", "uri": "file:///c", "name": "c"}
    expected = {
        "[image of type image/png, not shown]\na note": {"result": {"content": [image, note]}},
        "[binary resource file:///b, not shown]\n[resource at file:///c]": {"result": {"content": [blob, link]}},
        '{"a": 1}': {"result": {"content": [], "structuredContent": {"a": 1}}},
        "Error: no such file": {"result": {"content": [{"type": "text", "text": "no such file"}], "isError": True}},
        "Error: n is missing": {"error": {"code": -32602, "message": "n is missing"}},
        "Error: over quota": {"error": {"code": -32000, "message": "over quota"}},
    }
    (record,) = groups([tool_call("echo", **reply) for reply in expected.values()], count=1, shared=True)
    assert all_results([record]) == [list(expected)]
    assert record.completions[0].tool_errors == 3
    assert not record.metrics


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"error": {"code": -32601, "message": "no method"}}, "refused a call of echo: no method"),
        ({"error": {"code": -32603, "message": "database down"}}, "nothing shows that the call was at fault"),
        ({"result": {"content": "nonsense"}}, "gave no usable answer to echo"),
    ],
)
def test_an_answer_that_the_model_did_not_cause_is_an_outage(reply, words):
    (record,) = groups([tool_call("echo", **reply)], count=1, shared=True)
    (completion,) = record.completions
    assert (completion.reward, completion.fault) == (None, "infrastructure")
    assert words in completion.error


def test_an_internal_error_is_the_models_if_it_recurs_while_the_tool_works():
    calls = [
        tool_call("echo", error={"code": -32603, "message": "bad path"}),
        tool_call("echo", result={"content": []}),
    ]
    (record,) = groups(calls, count=1, shared=True)
    assert all_results([record]) == [["Error: bad path", ""]]
    assert record.metrics == {"num_infrastructure_retries": 1}


@pytest.mark.parametrize("shared", [False, True])
def test_an_episode_whose_server_dies_is_played_again_from_its_start(shared):
    calls = [tool_call("spawn"), tool_call("add", n=2), tool_call("die_once")]
    (record,) = groups(calls, count=1, shared=shared)
    assert all_results([record]) == [["0", "2", "2"]]
    assert record.metrics == {"num_infrastructure_retries": 1}


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_a_server_that_hangs_is_killed_and_replaced(shared):
    (record,) = groups([tool_call("spawn"), tool_call("hang_once")], shared=shared, timeout_s=2.0)
    assert all_results([record]) == [["0", "0"]] * 2
    assert Path("hung").exists()


def test_a_choice_of_tools_with_a_prefix_beside_functions(project):
    servers = {
        "a": SERVER | {"tools": ["add", "pid"], "disabledTools": ["pid"], "shared": True},
        "b": SERVER | {"tools": ["add"], "tool_prefix": "b_", "shared": True},
        "off": {"command": "missing", "disabled": True},
    }
    calls = [tool_call("add", n=1), tool_call("b_add", n=5), tool_call("add", n=1), tool_call("pid")]
    (record,) = groups(calls, environment=REWARD | {"tools": [f"{__name__}:double"]}, servers=servers, count=1)
    assert offered(record) == ["double", "add", "b_add"]
    assert all_results([record]) == [["1", "5", "2", "Error: there is no tool 'pid'; the tools are double, add, b_add"]]


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


def add(n: int) -> int:
    """Add a number."""
    return n


def test_a_rows_own_tools_are_the_only_ones():
    tools = tuple({"type": "function", "function": {"name": name, "parameters": {}}} for name in ("add", "absent"))
    row = Task("group", "main", Prompt(({"role": "user", "content": "Hello"},), tools), {})
    calls = [tool_call("add", n=1), tool_call("pid"), tool_call("absent")]
    (found,) = all_results(groups(calls, tasks=[row], count=1, tools=["add", "pid"], shared=True))
    assert found == [
        "1",
        "Error: there is no tool 'pid'; the tools are add, absent",
        "Error: there is no tool 'absent'; the tools are add, pid",
    ]


def test_a_server_gets_its_own_variables_and_not_the_runs(monkeypatch):
    monkeypatch.setenv("OF_THE_RUN", "private")
    calls = [tool_call("variable", key=name) for name in ("PORT", "OF_THE_RUN")]
    assert all_results(groups(calls, count=1, env={"PORT": 80}, shared=True)) == [["80", "unset"]]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"command": "no-such-program"}, "cannot run no-such-program"),
        (
            {"args": ["-Sc", "print('hello'); raise SystemExit('no licence')"]},
            r"(?s)mcp_servers\.test: .*no licence.*with code 1",
        ),
        ({"args": ["-Sc", "input(); input()"], "startup_timeout_s": 0.2}, r"startup_timeout_s \(0.2 s\)"),
        ({"args": [*SERVER["args"], "--circle"]}, "its pages go in a circle"),
        ({"tools": ["ad"]}, "has no tool ad; its tools are add, pid"),
        ({"servers": {"a": SERVER | {"tools": ["add"]}, "b": SERVER}}, "more than one tool called add;"),
        ({"environment": REWARD | {"tools": [f"{__name__}:add"]}}, "more than one tool called add;"),
    ],
)
def test_a_server_that_cannot_be_used_is_refused_at_the_start(settings, words):
    with pytest.raises(ConfigError, match=words):
        groups([], **settings)


CLASSES = """
import asyncio, ramet

class Plain(ramet.Environment):
    @ramet.tool
    def double(self, n: int) -> int:
        "Double a number."
        return 2 * n

    def score(self, episode):
        return float(episode.messages[-2]["content"])

class Rollout(Plain):
    async def rollout(self, episode):
        while await episode.generate() != "Done":
            await self.run_tools(episode)

class Play(Plain):
    async def play(self, episode):
        await super().play(episode)

class Delegating(ramet.Environment):
    inner = Rollout()

    async def run_rollouts(self, episodes):
        await asyncio.gather(*map(self.inner.play, episodes))
        return list(map(self.inner.score, episodes))

class Bare(Plain):
    async def play(self, episode):
        await episode.generate()

    def score(self, episode):
        return 1.0

def last_result(completions, **_):
    return [float(each[-2]["content"]) for each in completions]
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Plain", "Rollout", "Play", "Delegating"])
def test_a_class_in_the_code_host_has_the_servers_tools_beside_its_own(project, name):
    project.write("classes.py", CLASSES)
    failing = tool_call("echo", error={"code": -32602, "message": "wrong"})
    calls = [tool_call("double", n=4), failing, tool_call("die_once"), *ADD_TWICE]
    (record,) = groups(calls, environment={"type": f"classes.py:{name}"}, max_sessions=1)
    assert all_results([record]) == [["8", "Error: wrong", "0", "2", "5"]] * 2
    assert [(each.reward, each.tool_errors) for each in record.completions] == [(5, 1)] * 2
    assert record.metrics == {"num_infrastructure_retries": 1}


@pytest.mark.slow
def test_a_class_that_bypasses_play_is_not_scored_as_if_it_had_the_tools(project):
    project.write("classes.py", CLASSES)
    (record,) = groups([], environment={"type": "classes.py:Bare"}, count=1)
    assert "did not go through Environment.play" in record.completions[0].error


@pytest.mark.slow
def test_trls_reward_functions_see_the_results(project):
    project.write("classes.py", CLASSES)
    row = task(prompt=[{"role": "user", "content": "Hello"}])
    (record,) = groups(ADD_TWICE, environment={"reward_funcs": "classes.py:last_result"}, tasks=[row])
    assert [each.reward for each in record.completions] == [5, 5]


@pytest.mark.parametrize("environment", [{"group_reward": f"{__name__}:together"}, {"type": "string_match"}, {}])
def test_other_kinds_of_reward_have_the_tools_too(environment):
    (record,) = groups(ADD_TWICE, environment=environment, tasks=[task(expected_answer="Done")], count=1, shared=True)
    assert all_results([record]) == [["2", "5"]]

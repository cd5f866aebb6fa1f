"""A subclass of `Environment` may use any name, and may close in `release` what it opened in `start`."""

import asyncio
import importlib
import sys
from contextlib import asynccontextmanager

import pytest

import ramet
from ramet.envs.class_runner import ClassRunner
from ramet.envs.host.calls import CodeHost
from ramet.envs.host.proxies import HostedRunner
from ramet.envs.host.wire import Limit
from ramet.envs.user_code import HostedCode, LocalCode
from ramet.records import Sampling
from ramet.runtime.coroutines import cancel
from support.endpoint import last_text
from support.project import eventually
from support.rollouts import manager_for, play, run, task, tool_call

DOCUMENTED = {"tools", "check_row", "start", "rollout", "respond", "score", "release", "run_rollouts", "close"}
DOCUMENTED |= {"play", "run_tools"}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
PLACES = ["in process", "code host", "server"]


@pytest.fixture
def evaluate(project, endpoint, monkeypatch):
    """Runs three rollouts of the class `custom` in one of the places that can hold it."""

    def run_in(place, source):
        project.ask(endpoint)
        project.write("own_environment.py", source)
        reference = "own_environment.py:custom"
        if place == "in process":
            monkeypatch.syspath_prepend(project.path)
            importlib.import_module("own_environment")
            reference = "own_environment:custom"
        project.configure(env={"main": {"type": reference, "server": place == "server"}})
        return project.evaluate("eval.limit=1", "grpo.val_num_generations_per_prompt=3")

    yield run_in
    sys.modules.pop("own_environment", None)


def test_the_class_has_only_its_documented_members():
    assert {name for name in vars(ramet.Environment) if not name.startswith("__")} == DOCUMENTED


RESERVING = '''
import ramet

class custom(ramet.Environment):
    __slots__ = ()

    def __setattr__(self, name, value):
        raise AssertionError(f"{name} was stored")

    async def start(self, episode):
        episode.state["count"] = 0

    @ramet.tool
    def add(self, episode) -> str:
        """Adds one."""
        episode.state["count"] += 1
        return "added"

    async def respond(self, episode):
        return "Again" if episode.answer == "added" else None

    def score(self, episode):
        assert not vars(self)
        return episode.state["count"] + 10 * (episode.answer == "Again")

    async def release(self, episode):
        pass

class Together(custom):
    async def run_rollouts(self, episodes):
        return await super().run_rollouts(episodes)

def refuse(self):
    raise AssertionError("a member of the user's own was read")

for name in NAMES:
    setattr(custom, name, property(refuse))
'''


@pytest.mark.parametrize(("place", "together"), [*((place, False) for place in PLACES), ("code host", True)])
def test_no_name_of_the_runner_is_reserved(evaluate, endpoint, place, together):
    runner = ClassRunner(ramet.Environment())
    earlier = ["bounds_its_scoring", "forms", "entries", "connect", "runner"]
    bare = {name.lstrip("_") for name in (*dir(runner), *dir(HostedRunner), *earlier) if not name.startswith("__")}
    names = sorted({*bare, *(f"_{name}" for name in bare)} - DOCUMENTED)
    assert {"_score", "_begin", "toolbox", "scores_together", "_call_tool", "problems_of"} <= set(names)
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    endpoint.script = lambda request: calling if len(request["messages"]) == 1 else last_text(request)
    source = RESERVING.replace("NAMES", repr(names)) + "custom = Together" * together
    assert [line["reward"] for line in evaluate(place, source).rollouts("validation")] == [11] * 3


SCOPED = """
import asyncio, contextlib, contextvars
import anyio
import ramet

index = contextvars.ContextVar("index")

class custom(ramet.Environment):
    async def start(self, episode):
        stack = episode.state["stack"] = contextlib.AsyncExitStack()
        stack.callback(index.reset, index.set(episode.index))
        await stack.enter_async_context(anyio.create_task_group())
        episode.state["task"] = asyncio.current_task()
        await self.meet(episode, "start")

    async def respond(self, episode):
        assert index.get() == episode.index
        await self.meet(episode, "respond")

    async def score(self, episode):
        return 1

    async def release(self, episode):
        assert asyncio.current_task() is episode.state["task"] and not asyncio.current_task().cancelling()
        await episode.state["stack"].aclose()
        with open("released", "a") as file:
            file.write(str(episode.index))

    async def meet(self, episode, where):
        if where == WHERE and episode.index == 1:
            raise KeyError("broken")
        if where == WHERE and episode.index == 2:
            open("hanging", "w").close()
            await asyncio.Event().wait()
"""
GATHERING = """
    async def run_rollouts(self, episodes):
        faults = await asyncio.gather(*map(self.play, episodes), return_exceptions=True)
        return [fault or 1 for fault in faults]
"""


@asynccontextmanager
async def scoped(project, place, source, timeout_s):
    path = project.write("scoped.py", source)
    host = CodeHost()
    try:
        code = LocalCode() if place == "in process" else HostedCode(host)
        runner = code.environment("env.main.type", Limit(f"{path}:custom", timeout_s), {})
        yield manager_for(runner, batch_wait_s=None, timeout_s=timeout_s)
    finally:
        await host.close()


@pytest.mark.parametrize("where", ["start", "respond"])
@pytest.mark.parametrize("gathering", ["", GATHERING], ids=["alone", "gathered"])
@pytest.mark.parametrize("place", PLACES[:2])
class TestStartAndReleaseShareATask:
    @pytest.mark.slow
    def test_when_an_episode_ends_fails_or_times_out(self, project, place, gathering, where):
        async def main():
            async with scoped(project, place, SCOPED.replace("WHERE", repr(where)) + gathering, 1) as manager:
                return await manager.run(task(), 3, Sampling(), infra_attempts=1)

        ended, failed, late = asyncio.run(main()).completions
        assert ended.reward == 1 and "broken" in failed.error and "its timeout_s" in late.error
        assert sorted((project.path / "released").read_text()) == ["0", "1", "2"]

    def test_when_the_group_is_cancelled(self, project, place, gathering, where):
        async def main():
            async with scoped(project, place, SCOPED.replace("WHERE", repr(where)) + gathering, 60) as manager:
                job = asyncio.create_task(manager.run(task(), 3, Sampling()))
                assert await asyncio.to_thread(eventually, (project.path / "hanging").exists)
                await cancel([job])

        asyncio.run(main())
        assert sorted((project.path / "released").read_text()) == ["0", "1", "2"]


def test_a_task_group_of_starts_that_fails_costs_the_episode_and_is_released_once():
    released = []

    async def crash():
        await asyncio.sleep(0.01)
        raise KeyError

    class Crashing(ramet.Environment):
        async def start(self, episode):
            episode.state["tasks"] = await asyncio.TaskGroup().__aenter__()
            episode.state["tasks"].create_task(crash())

        async def score(self, episode):
            await asyncio.sleep(0.05)
            return 1

        async def release(self, episode):
            released.append(episode)
            await episode.state["tasks"].__aexit__(None, None, None)

    (completion,) = run(manager_for(Crashing()), count=1).completions
    assert completion.reward is None and "cancelled the episode" in completion.error
    assert len(released) == len(set(released)) == 4  # One for each attempt.


def test_an_environment_may_delegate_to_another_that_has_its_own_tools():
    class Inner(ramet.Environment):
        @ramet.tool
        def secret(self) -> str:
            """Tells the secret."""
            return "42"

    class Outer(ramet.Environment):
        async def play(self, episode):
            await Inner().play(episode)

        def score(self, episode):
            return float(episode.messages[2]["content"])

    assert play(Outer(), tool_call("secret"), "Done").reward == 42

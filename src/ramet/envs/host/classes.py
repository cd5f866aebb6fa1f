"""What the code host does with tools and `Environment` subclasses, which are given copies of the run's episodes."""

import inspect
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from ramet.envs.calling import finding_runaways
from ramet.envs.class_runner import ClassRunner
from ramet.envs.host.episodes import Changes, Snapshot
from ramet.envs.host.wire import Limit, Portable, plain, portable_reward, portable_rewards
from ramet.envs.host.worker import HostRequest, Worker, current_request
from ramet.envs.runner import Runner
from ramet.envs.tool_faults import SuspectCalls
from ramet.envs.tools import Toolbox
from ramet.records import Message, Tool
from ramet.runtime.clock import Clock


class _RunToolsets:
    """Stands for all of an environment's toolsets, which stay in the run. The run also lists and frees them."""

    async def list_tools(self) -> Sequence[Tool]:
        return ()

    async def start(self, episode: Any) -> Sequence[Tool]:
        schemas: list[Tool] = await episode.ask("start_toolsets")
        return schemas

    async def call(self, episode: Any, name: str, arguments: dict[str, Any]) -> str:
        text: str = await episode.ask("call_tool", name, arguments)
        return text

    async def release(self, episode: Any) -> None: ...

    async def close(self) -> None: ...


class EpisodeCopy:
    """As much of a `ManagedEpisode` as a user's code and a `ClassRunner` need. It holds the `state`."""

    answer: str
    tool_errors: int
    started: bool
    played: bool
    closed: bool

    def __init__(self, runner: Runner, snapshot: Snapshot, limit: Limit) -> None:
        self.runner = runner
        self.row = snapshot.row
        self.messages: list[Message] = []
        self.tools: list[Tool] = []
        self.state: dict[str, Any] = {}
        self.suspect_calls = SuspectCalls()
        self._key = snapshot.key
        self._limit = limit
        self._clock = Clock()

    def update(self, snapshot: Snapshot) -> None:
        # In place, since the user's code may hold on to a list or a message, or have put objects of its own there.
        if plain(self.messages) != snapshot.messages[: len(self.messages)]:
            self.messages.clear()
        self.messages += snapshot.messages[len(self.messages) :]
        if plain(list(self.tools)) != snapshot.tools:
            self.tools[:] = snapshot.tools
        self.replies = range(snapshot.num_replies)
        self.toolsets = dict.fromkeys(snapshot.toolset_tools, _RunToolsets())
        vars(self).update(snapshot.status)

    def changes(self) -> Changes:
        is_for_function = not isinstance(self.runner, ClassRunner)
        row = current_request.get().worker.hold_row(self._key, self.row) if is_for_function else None
        messages, tools = plain((list(self.messages), list(self.tools)))
        return Changes(row, messages, tools, self.tool_errors, self.started, self.played, self.suspect_calls.outage())

    async def generate(self) -> str:
        await self.ask("generate")
        return self.answer

    def close(self) -> None:
        self.closed = True

    @asynccontextmanager
    async def deadline(self, *, shared: bool = False) -> AsyncIterator[None]:
        """Playing ends with its deadline's block. The run is told here, because `close` cannot wait for its reply."""
        complaint = f"{self._limit.name} gave no result within its timeout_s"
        try:
            with finding_runaways() if self.closed else nullcontext():
                async with self._clock.limit(self._limit.seconds, complaint):
                    yield
        finally:
            if not self.closed:
                await self.ask("close")

    async def ask(self, action: str, *arguments: Any) -> Any:
        """Have the run act on the real episode. That is bounded there."""
        with self._clock.paused():
            snapshot, result, error = await current_request.get().ask(action, self._key, self.changes(), *arguments)
        self.update(snapshot)
        if error is not None:
            raise error
        return result


def build_toolbox(worker: Worker, key: str, references: Sequence[str]) -> tuple[Runner, list[Tool]]:
    """For the tools of a reward function, which gets the row as they have left it."""
    runner = Runner()
    runner.toolbox = Toolbox(worker.finder.find_all(key, references))
    worker.scorer.has_async_code |= runner.toolbox.has_async_tools
    return runner, runner.toolbox.schemas


def build_environment(worker: Worker, reference: str, arguments: dict[str, Any]) -> tuple[Runner, Any]:
    """The description is the schemas of the class's tools, and the methods that it overrides."""
    runner = ClassRunner.of_class(worker.finder.find(reference), arguments)
    is_async = runner.overridden - {"check_row"} or inspect.iscoroutinefunction(runner.environment.score)
    worker.scorer.has_async_code |= bool(is_async) or runner.toolbox.has_async_tools
    return runner, (runner.toolbox.schemas, runner.overridden)


async def release(request: HostRequest, handle: int, limit: Limit, snapshot: Snapshot) -> None:
    request.announce()
    episode = request.worker.episodes.get(snapshot.key)
    if episode is None or episode.started:
        runner = request.worker.loaded(handle)
        await runner.release(_copy_of(request.worker, runner, snapshot, limit))


async def call_with_episodes(
    request: HostRequest, handle: int, limit: Limit, method: str, snapshots: Sequence[Snapshot], *arguments: Any
) -> tuple[Any, Portable | None, list[Changes]]:
    """The result or the error, and in either case the changes to the episodes."""
    runner = request.worker.loaded(handle)
    runner.toolsets = [_RunToolsets()] if snapshots[0].has_toolsets else []
    episodes = [_copy_of(request.worker, runner, snapshot, limit) for snapshot in snapshots]
    result = error = None
    try:
        result = await _call(request, runner, limit, method, episodes, arguments)
    except Exception as raised:
        error = Portable(raised)
    return result, error, [episode.changes() for episode in episodes]


async def _call(
    request: HostRequest, runner: Any, limit: Limit, method: str, episodes: list[EpisodeCopy], arguments: Sequence[Any]
) -> Any:
    if method == "run_rollouts":
        request.announce()
        return portable_rewards(await runner.run_rollouts(tuple(episodes)), len(episodes))
    (episode,) = episodes
    if episode in getattr(runner, "lifetimes", ()):
        runner.lifetimes[episode].share_variables()
    if method == "score":
        scorer = request.worker.scorer
        return portable_reward(await scorer.score(runner.environment.score, (episode,), limit, request.announce))
    request.announce()
    return plain(await getattr(runner, method)(episode, *arguments))


def _copy_of(worker: Worker, runner: Runner, snapshot: Snapshot, limit: Limit) -> EpisodeCopy:
    if snapshot.key not in worker.episodes:
        worker.episodes[snapshot.key] = EpisodeCopy(runner, snapshot, limit)
    episode: EpisodeCopy = worker.episodes[snapshot.key]
    episode.update(snapshot)
    return episode

"""What the code host does with tools and `Environment` subclasses, which are handed copies of the run's episodes."""

import inspect
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from ramet.envs.base import Environment
from ramet.envs.building import ASYNC_METHODS, instance_of, toolbox_of
from ramet.envs.calling import finding_runaways
from ramet.envs.host.episodes import Changes, Snapshot
from ramet.envs.host.wire import Limit, Portable, plain, portable_reward, portable_rewards
from ramet.envs.host.worker import HostRequest, Worker, current_request
from ramet.envs.tool_faults import SuspectCalls
from ramet.records import Message, Tool
from ramet.runtime.clock import Clock

_OVERRIDABLE = (*ASYNC_METHODS, "check_row", "play", "run_tools")


class EpisodeCopy:
    """As much of a `ManagedEpisode` as a user's code and the methods of `Environment` need. It holds the `state`."""

    def __init__(self, snapshot: Snapshot, limit: Limit) -> None:
        self.row = snapshot.row
        self.messages: list[Message] = []
        self.tools: list[Tool] = []
        self.state: dict[str, Any] = {}
        self.suspect_calls = SuspectCalls()
        self._key = snapshot.key
        self._limit = limit
        self._clock = Clock()
        self.update(snapshot)

    def update(self, snapshot: Snapshot) -> None:
        # In place, since the user's code may hold on to a list or a message, or have put objects of its own there.
        if plain(self.messages) != snapshot.messages[: len(self.messages)]:
            self.messages.clear()
        self.messages += snapshot.messages[len(self.messages) :]
        if plain(list(self.tools)) != snapshot.tools:
            self.tools[:] = snapshot.tools
        self.index = snapshot.index
        self.answer = snapshot.answer
        self.end_reason = snapshot.end_reason
        self.truncated = snapshot.truncated
        self.tool_errors = snapshot.tool_errors
        self.replies = range(snapshot.num_replies)
        self.started = snapshot.started
        self.closed = snapshot.closed
        self.played = snapshot.played

    def changes(self, *, with_row: bool = False) -> Changes:
        row = current_request.get().worker.hold_row(self._key, self.row) if with_row else None
        messages, tools = plain((list(self.messages), list(self.tools)))
        return Changes(row, messages, tools, self.tool_errors, self.started, self.played, self.suspect_calls.outage())

    async def generate(self) -> str:
        with self._clock.paused():
            await self._ask("generate")
        return self.answer

    def close(self) -> None:
        self.closed = True

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Playing ends with its deadline's block. The run is told here, because `close` cannot wait for its reply."""
        complaint = f"{self._limit.name} gave no result within its timeout_s"
        try:
            with finding_runaways() if self.closed else nullcontext():
                async with self._clock.limit(self._limit.seconds, complaint):
                    yield
        finally:
            if not self.closed:
                await self._ask("close")

    async def _ask(self, action: str) -> None:
        snapshot, error = await current_request.get().ask(action, self._key, self.changes())
        self.update(snapshot)
        if error is not None:
            raise error


class _ToolHolder(Environment):
    """For the tools of a reward function, which gets the row as they have left it."""


def build_toolbox(worker: Worker, key: str, references: Sequence[str]) -> tuple[Environment, list[Tool]]:
    holder = _ToolHolder()
    holder.toolbox = toolbox_of(worker.finder, key, references)
    worker.scorer.has_async_code |= holder.toolbox.has_async_tools
    return holder, holder.toolbox.schemas


def build_environment(worker: Worker, reference: str, arguments: dict[str, Any]) -> tuple[Environment, Any]:
    """Tells the schemas of its tools, and which methods it overrides."""
    environment = instance_of(worker.finder.find(reference), arguments)
    methods = {name: getattr(environment, name) for name in _OVERRIDABLE}
    overridden = {
        name for name, method in methods.items() if getattr(method, "__func__", None) is not getattr(Environment, name)
    }
    is_async = overridden - {"check_row"} or inspect.iscoroutinefunction(environment.score)
    worker.scorer.has_async_code |= bool(is_async) or environment.toolbox.has_async_tools
    return environment, (environment.toolbox.schemas, overridden)


async def check_row(request: HostRequest, handle: int, row: Any) -> None:
    request.announce()
    request.worker.loaded(handle).check_row(row)


async def problems_of(request: HostRequest, handle: int, rows: list[Any]) -> list[str | None]:
    request.announce()
    return Environment.problems_of(request.worker.loaded(handle), rows)


async def release(request: HostRequest, handle: int, limit: Limit, snapshot: Snapshot) -> None:
    request.announce()
    episode = request.worker.episodes.get(snapshot.key)
    if episode is None or episode.started:
        await request.worker.loaded(handle).release(_copy_of(request.worker, snapshot, limit))


async def call_with_episodes(
    request: HostRequest, handle: int, limit: Limit, method: str, snapshots: Sequence[Snapshot], *arguments: Any
) -> tuple[Any, Portable | None, list[Changes]]:
    """The result or the error, and in either case what has become of the episodes."""
    environment = request.worker.loaded(handle)
    episodes = [_copy_of(request.worker, snapshot, limit) for snapshot in snapshots]
    try:
        result, error = await _call(request, getattr(environment, method), limit, method, episodes, arguments), None
    except Exception as raised:
        result, error = None, Portable(raised)
    return result, error, [episode.changes(with_row=isinstance(environment, _ToolHolder)) for episode in episodes]


async def _call(
    request: HostRequest, method: Any, limit: Limit, name: str, episodes: list[EpisodeCopy], arguments: tuple[Any, ...]
) -> Any:
    if name == "score":
        return portable_reward(await request.worker.scorer.score(method, (episodes[0],), limit, request.announce))
    request.announce()
    if name == "run_rollouts":
        return portable_rewards(await method(tuple(episodes)), len(episodes))
    result = await method(episodes[0], *arguments)
    return plain(result) if name in ("respond", "_call_tool") else None


def _copy_of(worker: Worker, snapshot: Snapshot, limit: Limit) -> EpisodeCopy:
    if snapshot.key in worker.episodes:
        episode: EpisodeCopy = worker.episodes[snapshot.key]
        episode.update(snapshot)
    else:
        episode = worker.episodes[snapshot.key] = EpisodeCopy(snapshot, limit)
    return episode

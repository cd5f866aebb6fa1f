"""Proxies for a user's functions and classes, which forward each call to the code host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ramet.envs.host import classes, functions
from ramet.envs.host.calls import CodeHost, Operation
from ramet.envs.host.episodes import Changes, Snapshot
from ramet.envs.host.sessions import state_intact
from ramet.envs.host.wire import Limit, Portable
from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.envs.tool_faults import SuspectCalls
from ramet.envs.tools import Toolbox
from ramet.errors import NotScored
from ramet.records import Row, Tool


class HostedObject:
    """What `build` has made in the host, with the `description` that it gave."""

    def __init__(self, host: CodeHost, key: str, limit: Limit, build: Callable[..., Any], *arguments: Any) -> None:
        self.host = host
        self.limit = limit
        self.handle, self.description = host.load(key, limit.name, build, *arguments)

    async def call(self, operation: Operation, *arguments: Any) -> Any:
        return await self.host.call(self.limit, operation, self.handle, *arguments)

    def call_blocking(self, operation: Operation, *arguments: Any) -> Any:
        return self.host.call_blocking(self.limit, operation, self.handle, *arguments)

    async def score_answers(self, answers: str | list[str], row: Any) -> Any:
        return await self.host.score(self.limit, functions.score_answers, self.handle, self.limit, answers, row)

    async def run_agent(self, base_url: str, episode: ManagedEpisode) -> Any:
        session = self.host.admit(episode)
        result, error, session.row = await self.call(functions.run_agent, session.key, base_url, episode.row)
        if error is not None:
            raise error
        return result

    async def call_method(self, method: str, episodes: Sequence[ManagedEpisode], *arguments: Any) -> Any:
        """Call a runner's method with copies of the episodes, and apply what it has changed in them."""
        by_key = {self.host.session(episode).key: episode for episode in episodes}
        snapshots = [Snapshot.of(key, episode) for key, episode in by_key.items()]
        send: Operation = self.host.call
        request = self.handle, self.limit, method, snapshots, *arguments
        answer = partial(_answer, by_key)
        with state_intact(episodes):
            if method == "score":  # Scoring leaves nothing that a later call needs.
                send = partial(self.host.score, seed=episodes[0].seed)
            else:
                for episode in episodes:
                    self.host.admit(episode)
            result, error, changes = await send(self.limit, classes.call_with_episodes, *request, answer=answer)
            for episode, changed in zip(episodes, changes, strict=True):
                changed.apply(episode)
                self.host.session(episode).row = changed.row
            if error is not None:
                raise error
        return result

    async def close(self) -> None:
        await self.host.call_to_close(self.limit, functions.call_method, self.handle, "close")


async def _answer(
    episodes: dict[int, ManagedEpisode], action: str, key: int, changes: Changes, *arguments: Any
) -> tuple[Snapshot, Any, Portable | None]:
    episode = episodes[key]
    changes.apply(episode)
    try:
        result = await _act(episode, action, arguments)
    except Exception as error:
        return Snapshot.of(key, episode), None, Portable(error)
    return Snapshot.of(key, episode), result, None


async def _act(episode: ManagedEpisode, action: str, arguments: Sequence[Any]) -> Any:
    match action:
        case "generate":
            await episode.generate()
        case "close":
            episode.close()
        case "start_toolsets":
            return await episode.runner.start_toolsets(episode)
        case "call_tool":
            return await episode.runner.call_tool(episode, *arguments)
    return None


class HostedToolbox(Toolbox):
    def __init__(self, hosted: HostedObject, schemas: list[Tool]) -> None:
        super().__init__(())
        self.schemas = schemas
        self._hosted = hosted

    async def run(self, name: str, arguments: Any, episode: Any, suspect_calls: SuspectCalls) -> str:
        text: str = await self._hosted.call_method("call_tool", [episode], name, arguments)
        return text


class HostedRunner(Runner):
    """Only the methods that the user's class overrides are forwarded. The others run here, with the real episodes."""

    def __init__(self, hosted: HostedObject) -> None:
        self._hosted = hosted
        schemas, self._overridden = hosted.description
        self.toolbox = HostedToolbox(hosted, schemas)
        self.scores_together = "run_rollouts" in self._overridden
        self.needs_release = "release" in self._overridden

    def check_row(self, row: Row) -> None:
        if "check_row" in self._overridden:
            self._hosted.call_blocking(functions.call_method, "check_row", row)

    def problems_of(self, rows: Sequence[Row]) -> list[str | None]:
        if "check_row" not in self._overridden:
            return [None] * len(rows)
        try:
            return list(self._hosted.call_blocking(functions.call_method, "problems_of", rows))
        except NotScored:  # One of them hangs or crashes the code, and is found by going through them one by one.
            return super().problems_of(rows)

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        if self.scores_together:
            return list(await self._play_in_host("run_rollouts", episodes))
        return await super().run_rollouts(episodes)

    async def play(self, episode: ManagedEpisode) -> None:
        if "play" in self._overridden:
            await self._play_in_host("play", [episode])
        else:
            await super().play(episode)

    async def start(self, episode: ManagedEpisode) -> None:
        if "start" in self._overridden:
            await self._hosted.call_method("start", [episode])

    async def rollout(self, episode: ManagedEpisode) -> None:
        if self._overridden & {"rollout", "run_tools"}:
            await self._hosted.call_method("rollout", [episode])
        else:
            await super().rollout(episode)

    async def respond(self, episode: ManagedEpisode) -> str | None:
        return await self._hosted.call_method("respond", [episode]) if "respond" in self._overridden else None

    async def score(self, episode: ManagedEpisode) -> Any:
        return await self._hosted.call_method("score", [episode])

    async def release(self, episode: ManagedEpisode) -> None:
        session = self._hosted.host.session(episode)
        if session.failure is None:
            await self._hosted.call(classes.release, self._hosted.limit, Snapshot.of(session.key, episode))

    async def close(self) -> None:
        if "close" in self._overridden:
            await self._hosted.close()

    async def _play_in_host(self, method: str, episodes: Sequence[ManagedEpisode]) -> Any:
        try:
            return await self._hosted.call_method(method, episodes)
        except BaseException:
            for episode in episodes:
                episode.started = True  # Only the host knows which of them it has started.
            raise


class HostedStrategy:
    def __init__(self, hosted: HostedObject) -> None:
        self.compare = partial(hosted.call, functions.compare)
        has_close = hosted.description
        if has_close:
            self.close = hosted.close

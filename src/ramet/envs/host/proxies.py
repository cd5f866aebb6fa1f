"""Stand-ins for a user's functions and classes, which forward each call to the code host."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ramet.envs.base import Environment, Episode, Reward, managed
from ramet.envs.host import classes, functions
from ramet.envs.host.calls import CodeHost, Operation
from ramet.envs.host.episodes import Changes, Snapshot
from ramet.envs.host.sessions import state_intact
from ramet.envs.host.wire import Limit, Portable
from ramet.envs.tool_faults import SuspectCalls
from ramet.envs.tools import Toolbox
from ramet.errors import NotScored
from ramet.records import Row, Tool


class HostedObject:
    """An `Environment` in the host."""

    def __init__(self, host: CodeHost, handle: int, limit: Limit) -> None:
        self.host = host
        self.handle = handle
        self.limit = limit

    async def call(self, method: str, episodes: Sequence[Episode], *arguments: Any) -> Any:
        """Call a method with the copies of the episodes, and take over what it has changed in them."""
        by_key = {self.host.session(episode).key: episode for episode in episodes}
        snapshots = [Snapshot.of(key, managed(episode)) for key, episode in by_key.items()]
        send: Operation = self.host.call
        request = self.handle, self.limit, method, snapshots, *arguments
        answer = partial(_answer, by_key)
        with state_intact(episodes):
            if method == "score":  # Scoring leaves nothing that a later call needs.
                send = partial(self.host.score, seed=managed(episodes[0]).seed)
            else:
                for episode in episodes:
                    self.host.admit(episode)
            result, error, changes = await send(self.limit, classes.call_with_episodes, *request, answer=answer)
            for episode, changed in zip(episodes, changes, strict=True):
                changed.apply(managed(episode))
                self.host.session(episode).row = changed.row
            if error is not None:
                raise error
        return result


async def _answer(episodes: dict[int, Episode], action: str, key: int, changes: Changes) -> tuple[Snapshot, Any]:
    episode, failure = managed(episodes[key]), None
    changes.apply(episode)
    try:
        if action == "generate":
            await episode.generate()
        else:
            episode.close()
    except Exception as error:
        failure = Portable(error)
    return Snapshot.of(key, episode), failure


class HostedToolbox(Toolbox):
    def __init__(self, hosted: HostedObject, schemas: list[Tool]) -> None:
        super().__init__(())
        self.schemas = schemas
        self._hosted = hosted

    async def run(self, name: str, arguments: Any, episode: Any, suspect_calls: SuspectCalls) -> str:
        text: str = await self._hosted.call("_call_tool", [episode], name, arguments)
        return text


class HostedEnvironment(Environment):
    """Only the methods that the user's class overrides are forwarded. The others run here, with the real episodes."""

    def __init__(self, hosted: HostedObject, schemas: list[Tool], overridden: set[str]) -> None:
        self._hosted = hosted
        self._overridden = overridden
        self.toolbox = HostedToolbox(hosted, schemas)
        self.scores_together = "run_rollouts" in overridden

    def check_row(self, row: Row) -> None:
        hosted = self._hosted
        if "check_row" in self._overridden:
            hosted.host.call_blocking(hosted.limit, classes.check_row, hosted.handle, row)

    def problems_of(self, rows: Sequence[Row]) -> list[str | None]:
        hosted = self._hosted
        if "check_row" not in self._overridden:
            return [None] * len(rows)
        try:
            return list(hosted.host.call_blocking(hosted.limit, classes.problems_of, hosted.handle, rows))
        except NotScored:  # One of them hangs or crashes the code, and is found by going through them one by one.
            return super().problems_of(rows)

    async def start(self, episode: Episode) -> None:
        if "start" in self._overridden:
            await self._hosted.call("start", [episode])

    async def play(self, episode: Episode) -> None:
        if "play" in self._overridden:
            await self._hosted.call("play", [episode])
        else:
            await super().play(episode)

    async def rollout(self, episode: Episode) -> None:
        if self._overridden & {"rollout", "run_tools"}:
            await self._hosted.call("rollout", [episode])
        else:
            await super().rollout(episode)

    async def respond(self, episode: Episode) -> str | None:
        return await self._hosted.call("respond", [episode]) if "respond" in self._overridden else None

    async def score(self, episode: Episode) -> Reward:
        reward: Reward = await self._hosted.call("score", [episode])
        return reward

    async def run_rollouts(self, episodes: Sequence[Episode]) -> Sequence[Reward | BaseException]:
        if not self.scores_together:
            return await super().run_rollouts(episodes)
        try:
            results: list[Reward | BaseException] = await self._hosted.call("run_rollouts", episodes)
        except BaseException:
            for episode in episodes:
                managed(episode).started = True  # Only the host knows which of them it has started.
            raise
        return results

    async def release(self, episode: Episode) -> None:
        hosted = self._hosted
        if "release" not in self._overridden:
            return
        session = hosted.host.session(episode)
        if session.loss is None:
            snapshot = Snapshot.of(session.key, managed(episode))
            await hosted.host.call(hosted.limit, classes.release, hosted.handle, hosted.limit, snapshot)

    async def close(self) -> None:
        hosted = self._hosted
        if "close" in self._overridden:
            await hosted.host.call_to_close(hosted.limit, functions.close, hosted.handle)


class HostedStrategy:
    def __init__(self, hosted: HostedObject, closes: bool) -> None:
        self._hosted = hosted
        self._closes = closes

    async def compare(self, *arguments: Any) -> Any:
        hosted = self._hosted
        return await hosted.host.call(hosted.limit, functions.compare, hosted.handle, *arguments)

    async def close(self) -> None:
        hosted = self._hosted
        if self._closes:
            await hosted.host.call_to_close(hosted.limit, functions.close, hosted.handle)

"""The API that environments are written against."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import anyio.to_thread

from ramet.records import Message, Row, Score

Reward: TypeAlias = float | Mapping[str, float] | Score | None


class OutOfContext(Exception):
    """The conversation leaves no room for another token."""


class Episode(Protocol):
    """One rollout of a prompt, handed to the environment to play."""

    row: Row
    """This episode's own copy of the data row."""
    messages: list[Message]
    """The conversation, which starts as the row's prompt. The environment may change it between model calls."""

    @property
    def index(self) -> int:
        """The episode's place in its group, from 0."""

    @property
    def answer(self) -> str:
        """The text of the model's latest reply."""

    @property
    def truncated(self) -> bool:
        """Whether a token limit has cut the episode short."""

    async def generate(self) -> str:
        """Have the model reply to `messages`, append the reply, and return its text."""

    def close(self) -> None:
        """Say that there will be no more model calls, so that no batch waits for one."""


class Environment:
    """Plays and scores rollouts. Override `score`, and `rollout` if an episode is more than one reply.

    To score the rollouts of a prompt together, override `run_rollouts`. One instance serves the whole run, and its
    episodes run concurrently.
    """

    async def rollout(self, episode: Episode) -> None:
        """Play one episode."""
        await episode.generate()

    def score(self, episode: Episode) -> Reward | Awaitable[Reward]:
        """A number, named components that add up to the reward, a `Score`, or None for "not scored".

        It may be `async`. If it is not, it runs in a worker thread.
        """
        raise TypeError(f"{type(self).__name__} should define score or run_rollouts")

    async def run_rollouts(self, episodes: Sequence[Episode]) -> Sequence[Reward | BaseException]:
        """Play and score all the episodes of one prompt. An exception in place of a reward fails that one alone."""

        async def run(episode: Episode) -> Any:
            await self.play(episode)
            return await call(self.score, episode)

        return await asyncio.gather(*map(run, episodes), return_exceptions=True)

    async def play(self, episode: Episode) -> None:
        """Run `rollout` and close the episode. One that outgrows the context ends as truncated, to be scored."""
        try:
            await self.rollout(episode)
        except OutOfContext:
            if not episode.truncated:
                raise
        finally:
            episode.close()

    async def close(self) -> None:
        """Release whatever the environment holds. Called once, when the run ends."""


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function without blocking the event loop, and so without holding up sampling."""
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        result = await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)
        return await result if inspect.isawaitable(result) else result
    except SystemExit as exit:
        # A grader that runs the model's code can meet `exit()` there, which must not end the run.
        raise RuntimeError(f"it called exit({exit.code!r})") from exit

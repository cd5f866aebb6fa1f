"""The API that environments are written against."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from ramet.chat.calls import INVALID_CALL
from ramet.engines.base import ChatClient
from ramet.envs.calling import call
from ramet.envs.tool_faults import SuspectCalls
from ramet.envs.tools import Toolbox, ToolError
from ramet.errors import EpisodeOver, complaint
from ramet.records import EndReason, Message, Prompt, Reply, Row, Sampling, Score, Tool

Reward: TypeAlias = float | Mapping[str, float] | Score | None
F = TypeVar("F", bound=Callable[..., Any])


class Episode(Protocol):
    """One rollout of a prompt, handed to the environment to play."""

    row: Row
    """This episode's own copy of the data row."""
    messages: list[Message]
    """The conversation in OpenAI form, which starts as the row's prompt. It may be changed between model calls."""
    tools: list[Tool]
    """The tools that the model is told of, and the only ones that it can call: the row's, or else the environment's."""
    state: dict[str, Any]
    """The environment's own. It is emptied once the episode has been scored and released."""

    @property
    def index(self) -> int:
        """The episode's place in its group, from 0."""

    @property
    def answer(self) -> str:
        """The final text of the model's latest reply, without its reasoning or tool calls."""

    @property
    def end_reason(self) -> EndReason:
        """`completed`, unless a limit has ended the episode: `length`, `context` or `max_turns`."""

    @property
    def truncated(self) -> bool:
        """Whether a token limit has cut the episode short."""

    @property
    def tool_errors(self) -> int:
        """How many tool calls have been answered with an error."""

    async def generate(self) -> str:
        """Have the model reply to `messages`, append the reply, and return its final text."""


class ManagedEpisode(Episode, Protocol):
    """What Ramet's own environments may also use. Every `Episode` is one."""

    replies: list[Reply]
    sampling: Sampling
    end_reason: EndReason
    tool_errors: int
    suspect_calls: SuspectCalls
    gave_up: bool
    """Whether its agent has raised after meeting a limit."""
    reward_failed: bool
    """Whether its agent, which gives the reward itself, has raised after a reply."""
    started: bool
    played: bool
    closed: bool

    @property
    def prompt(self) -> Prompt:
        """What `generate` would ask."""

    @property
    def replayed(self) -> bool:
        """Whether the replies come from a saved rollout."""

    @property
    def place(self) -> dict[str, Any]:
        """The fields by which a server that scores whole groups tells the episode's group, and its place there."""

    @property
    def seed(self) -> int:
        """The same in every attempt."""

    def close(self) -> None:
        """Say that there will be no more model calls, so that no batch waits for one."""

    def deadline(self) -> AbstractAsyncContextManager[None]:
        """The block fails once it has taken `timeout_s` since the last model call."""

    async def call(self, prompt: Prompt) -> Reply:
        """Make a model call for an agent that keeps the conversation itself."""

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]: ...

    def aside(self) -> ChatClient:
        """A dialogue with the same model, which is no part of this episode."""

    def adopt(self, replies: Sequence[Reply]) -> None:
        """Count replies that were sampled aside as this episode's."""

    def unawaited(self) -> AbstractContextManager[None]:
        """During the block, no batch waits for this episode."""

    def away(self) -> AbstractContextManager[None]:
        """During the block, the episode is `unawaited` and its deadline stands still."""

    def queued(self, slots: asyncio.Semaphore) -> AbstractAsyncContextManager[None]:
        """Hold one of the slots, and be `away` until there is one."""


def managed(episode: Episode) -> ManagedEpisode:
    return cast(ManagedEpisode, episode)


def tool(method: F) -> F:
    """Offer a method of an `Environment` to the model. Its types and docstring tell the model how to call it.

    A parameter named `episode` is hidden from the model, and receives the episode.
    """
    method._is_tool = True  # type: ignore[attr-defined]
    return method


class Environment:
    """Plays and scores rollouts. Override `score`; the other methods are optional.

    One instance serves the whole run, and its episodes run concurrently, so their state belongs in `episode.state`.
    """

    tools: Sequence[Callable[..., Any]] = ()
    """Functions to offer to the model, besides the methods marked with `@ramet.tool`."""

    _bounds_its_scoring = False
    """If so, waiting for a free grader does not count against the group's deadline."""
    _gives_reward = True
    """If not, its judges do."""
    scores_again = True
    """Whether an episode whose scoring has failed can be scored once more, without being played anew."""
    waits_for_siblings = False
    """Whether playing an episode may include waiting for the others."""

    def check_row(self, row: Row) -> None:
        """Raise if the row cannot be played or scored. Every row comes here before the model loads."""

    def problems_of(self, rows: Sequence[Row]) -> list[str | None]:
        """What is wrong with each. Rows come in batches, as the code that checks them may be in another process."""
        problems: list[str | None] = []
        for row in rows:
            try:
                self.check_row(row)
                self._check_gold(row)
                problems.append(None)
            except Exception as error:
                problems.append(complaint(error))
        return problems

    def _check_gold(self, row: Row) -> None:
        """Raise if a reply made from the row's gold would not be paid. Only a data source's rows come here."""

    async def start(self, episode: Episode) -> None:
        """Prepare an episode, before its first model call."""

    async def rollout(self, episode: Episode) -> None:
        """Play one episode: run the model's tool calls, and let `respond` answer its other replies."""
        while True:
            await episode.generate()
            if episode.truncated:
                return
            if self._runs_tools and episode.messages[-1].get("tool_calls"):
                await self.run_tools(episode)
            elif (text := await self.respond(episode)) is not None:
                episode.messages.append({"role": "user", "content": text})
            else:
                return

    async def respond(self, episode: Episode) -> str | None:
        """The user's next message, or None to end the episode."""
        return None

    def score(self, episode: Episode) -> Reward | Awaitable[Reward]:
        """A number, named components that add up to the reward, a `Score`, or None for "not scored".

        It may be `async`. If it is not, it runs in a worker thread.
        """
        raise TypeError(f"{type(self).__name__} should define score or run_rollouts")

    async def release(self, episode: Episode) -> None:
        """Free what `start` took. It runs after scoring, however the episode ended."""

    async def run_rollouts(self, episodes: Sequence[Episode]) -> Sequence[Reward | BaseException]:
        """Play and score all the episodes of one prompt. An exception in place of a reward fails that one alone."""

        async def run(episode: Episode) -> Any:
            await self.play(episode)
            return await self._score(episode)

        return await asyncio.gather(*map(run, episodes), return_exceptions=True)

    async def close(self) -> None:
        """Release whatever the environment holds. Called once, when the run ends."""

    async def play(self, episode: Episode) -> None:
        """Run `start` and `rollout`, and close the episode. One that meets a limit ends there, to be scored."""
        if managed(episode).closed:
            return
        try:
            async with managed(episode).deadline():
                await self._begin(episode)
                await self.rollout(episode)
        except EpisodeOver:
            if not managed(episode).replies:
                raise
        finally:
            managed(episode).close()
        managed(episode).played = True

    async def run_tools(self, episode: Episode) -> None:
        """Run the latest reply's tool calls in order, and append their results. A bad call's result is an error."""
        for each in episode.messages[-1].get("tool_calls", ()):
            name, arguments = each["function"]["name"], json.loads(each["function"]["arguments"])
            try:
                if name == INVALID_CALL:
                    raise ToolError(arguments.get("error"))
                result = await self._call_tool(episode, name, arguments)
            except ToolError as error:
                managed(episode).tool_errors += name != INVALID_CALL
                result = error.for_model()
            episode.messages.append({"role": "tool", "tool_call_id": each["id"], "content": result})

    @cached_property
    def toolbox(self) -> Toolbox:
        names = dict.fromkeys(name for owner in reversed(type(self).__mro__) for name in vars(owner))
        marked = [name for name in names if getattr(getattr(type(self), name, None), "_is_tool", None) is True]
        return Toolbox([*self.tools, *(getattr(self, name) for name in marked)])

    @cached_property
    def _runs_tools(self) -> bool:
        """If not, a reply with tool calls is a final answer."""
        return bool(self.toolbox.schemas)

    @cached_property
    def scores_together(self) -> bool:
        """Whether one episode's reward may depend on the others, so that it is always given the whole group."""
        return type(self).run_rollouts is not Environment.run_rollouts

    async def _score(self, episode: Episode) -> Any:
        with managed(episode).away() if self._bounds_its_scoring else nullcontext():
            async with managed(episode).deadline():
                return await call(self.score, episode)

    async def _begin(self, episode: Episode) -> None:
        managed(episode).started = True
        episode.tools = episode.tools or list(self.toolbox.schemas)
        await self.start(episode)

    async def _call_tool(self, episode: Episode, name: str, arguments: dict[str, Any]) -> str:
        return await self.toolbox.run(name, arguments, episode, managed(episode).suspect_calls)

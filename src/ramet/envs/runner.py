"""Plays and scores the episodes of one environment. Every kind of environment is a `Runner` to the rest of Ramet."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, nullcontext
from typing import Any, NamedTuple, Protocol, TypeAlias

from ramet.chat.calls import INVALID_CALL
from ramet.engines.base import ChatClient
from ramet.envs.base import Episode, Reward
from ramet.envs.calling import call
from ramet.envs.tool_faults import SuspectCalls
from ramet.envs.tools import Toolbox, ToolError, names_of, no_such_tool
from ramet.envs.toolsets import Toolset
from ramet.errors import ConfigError, EpisodeOver, complaint
from ramet.records import EndReason, Prompt, Reply, Row, Sampling, Tool

Results: TypeAlias = Sequence[Reward | BaseException]


class GroupAttempt(NamedTuple):
    """Identifies an episode's group to a server. The id is random, so no other run or validation repeats it."""

    group_id: str
    number: int
    group_size: int


class ManagedEpisode(Episode, Protocol):
    """An episode with the members that only runners use."""

    runner: "Runner"
    replies: list[Reply]
    sampling: Sampling
    end_reason: EndReason
    tool_errors: int
    suspect_calls: SuspectCalls
    gave_up: bool
    """Whether its agent raised after meeting a limit."""
    reward_failed: bool
    """Whether its agent, which gives the reward itself, raised after a reply."""
    toolsets: dict[str, Toolset]
    """By the names of their tools."""
    on_close: list[Callable[[], object]]
    """Each is called once, when the episode is closed."""
    started: bool
    played: bool
    closed: bool

    @property
    def prompt(self) -> Prompt:
        """What `generate` would ask."""

    @property
    def attempt(self) -> GroupAttempt: ...

    @property
    def seed(self) -> int:
        """The same in every attempt."""

    @property
    def group_seed(self) -> int:
        """The same for all its siblings too."""

    def close(self) -> None:
        """Say that there will be no more model calls, so that no batch waits for one."""

    def deadline(self, *, shared: bool = False) -> AbstractAsyncContextManager[None]:
        """Fail the block `timeout_s` after the last model call: this episode's, or if `shared`, any in its group."""

    async def choices(self, prompt: Prompt, count: int) -> list[Reply]:
        """Make a model call, with so many replies, for an agent that keeps the conversation itself."""

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]: ...

    def unrecorded_client(self) -> ChatClient:
        """A client of the same model, whose calls are not part of this episode."""

    def adopt(self, replies: Sequence[Reply]) -> None:
        """Record replies that were sampled elsewhere as this episode's."""

    def outside_barrier(self) -> AbstractContextManager[None]:
        """During the block, no batch waits for this episode."""

    def suspended(self) -> AbstractContextManager[None]:
        """During the block, the episode is `outside_barrier` and its timeout is paused."""

    def queued(self, slots: asyncio.Semaphore) -> AbstractAsyncContextManager[None]:
        """Hold one of the slots, and be `suspended` until one is free."""


class Runner:
    """A method that `ramet.Environment` also has does what is documented there."""

    toolbox = Toolbox(())
    toolsets: Sequence[Toolset] = ()
    scores_together = False
    """Whether one episode's reward may depend on the others, so that a retry includes the whole group."""
    scores_again = True
    """Whether an episode whose scoring failed can be scored again without being played again."""
    gives_reward = True
    """If not, the environment's judges do."""
    seats = 1
    """How many rollouts play one game together. A group is rounded up to whole games."""
    needs_release = False
    waits_for_siblings = False
    """Whether playing an episode may include waiting for the rest of its group."""
    has_grader_timeout = False
    """If so, `timeout_s` is paused during scoring, so that waiting for a free grader does not count."""

    @property
    def runs_tools(self) -> bool:
        """If not, a reply with tool calls is a final answer."""
        return bool(self.toolbox.schemas or self.toolsets)

    async def open_toolsets(self) -> None:
        """Called before any episode. Raises `ConfigError`."""
        names = names_of(self.toolbox.schemas)
        for toolset in self.toolsets:
            names += names_of(await toolset.list_tools())
        repeated = [name for name, count in Counter(names).items() if count > 1]
        if repeated:
            advice = "rename one, or give its MCP server a tool_prefix or exclude_tools"
            raise ConfigError(f"has more than one tool called {' and '.join(repeated)}; {advice}")

    def check_row(self, row: Row) -> None: ...

    def check_gold(self, row: Row) -> None:
        """Raise if the row's own gold answer would earn no reward. Only the rows of a data source come here."""

    def problems_of(self, rows: Sequence[Row]) -> list[str | None]:
        """What is wrong with each row. They come in batches, as the code that checks them may be in another process."""
        problems: list[str | None] = []
        for row in rows:
            try:
                self.check_row(row)
                self.check_gold(row)
                problems.append(None)
            except Exception as error:
                problems.append(complaint(error))
        return problems

    def recall(self, episode: ManagedEpisode, details: Mapping[str, Any]) -> None:
        """Is given a saved rollout's details, before the episode plays its replies back."""

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        return await asyncio.gather(*map(self.run_episode, episodes), return_exceptions=True)

    async def run_episode(self, episode: ManagedEpisode) -> Any:
        await self.play(episode)
        return await self.score_within_timeout(episode)

    async def play(self, episode: ManagedEpisode) -> None:
        if episode.closed:
            return
        try:
            async with episode.deadline(shared=self.waits_for_siblings):
                await self.begin(episode)
                await self.rollout(episode)
        except EpisodeOver:
            if not episode.replies:
                raise
        finally:
            episode.close()
        episode.played = True

    async def begin(self, episode: ManagedEpisode) -> None:
        """From here on, the episode has to be released."""
        episode.started = True
        schemas = [*self.toolbox.schemas, *await self.start_toolsets(episode)]
        episode.tools = episode.tools or schemas
        await self.start(episode)

    async def start_toolsets(self, episode: ManagedEpisode) -> list[Tool]:
        schemas: list[Tool] = []
        for toolset in self.toolsets:
            own = await toolset.start(episode)
            episode.toolsets |= dict.fromkeys(names_of(own), toolset)
            schemas += own
        return schemas

    async def start(self, episode: ManagedEpisode) -> None: ...

    async def rollout(self, episode: ManagedEpisode) -> None:
        while True:
            await episode.generate()
            if episode.truncated:
                return
            if self.runs_tools and episode.messages[-1].get("tool_calls"):
                await self.run_tools(episode)
                continue
            text = await self.respond(episode)
            if text is None:
                return
            episode.messages.append({"role": "user", "content": text})

    async def respond(self, episode: ManagedEpisode) -> str | None:
        return None

    async def run_tools(self, episode: ManagedEpisode) -> None:
        for tool_call in episode.messages[-1].get("tool_calls", ()):
            name = tool_call["function"]["name"]
            arguments = json.loads(tool_call["function"]["arguments"])
            try:
                if name == INVALID_CALL:
                    raise ToolError(arguments.get("error"))
                result = await self.call_tool(episode, name, arguments)
            except ToolError as error:
                episode.tool_errors += name != INVALID_CALL
                result = error.for_model()
            episode.messages.append({"role": "tool", "tool_call_id": tool_call["id"], "content": result})

    async def call_tool(self, episode: ManagedEpisode, name: str, arguments: dict[str, Any]) -> str:
        if name in episode.toolsets:
            return await episode.toolsets[name].call(episode, name, arguments)
        own = names_of(self.toolbox.schemas)
        if name not in own:
            raise no_such_tool(name, [*own, *episode.toolsets])
        return await self.toolbox.run(name, arguments, episode, episode.suspect_calls)

    async def score_within_timeout(self, episode: ManagedEpisode) -> Any:
        with episode.suspended() if self.has_grader_timeout else nullcontext():
            async with episode.deadline():
                return await call(self.score, episode)

    def score(self, episode: ManagedEpisode) -> Reward | Awaitable[Reward]:
        raise NotImplementedError

    async def release(self, episode: ManagedEpisode) -> None:
        """Called only if `needs_release` is set."""

    async def finish(self, episode: ManagedEpisode) -> None:
        """Free all that `begin` took."""
        async with AsyncExitStack() as stack:
            for toolset in self.toolsets:
                stack.push_async_callback(toolset.release, episode)
            if self.needs_release:
                await self.release(episode)

    async def close(self) -> None: ...

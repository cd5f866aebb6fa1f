"""The API that environments are written against."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from ramet.records import EndReason, Message, Row, Score, Tool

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
    """For the environment's own use. It is emptied once the episode has been scored and released."""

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

    def check_row(self, row: Row) -> None:
        """Raise if the row cannot be played or scored. Every row comes here before the model loads."""

    async def start(self, episode: Episode) -> None:
        """Prepare an episode, before its first model call."""

    async def rollout(self, episode: Episode) -> None:
        """Play one episode: run the model's tool calls, and let `respond` answer its other replies."""
        await _runner(self, episode).default_rollout(episode)

    async def respond(self, episode: Episode) -> str | None:
        """The user's next message, or None to end the episode."""
        return None

    def score(self, episode: Episode) -> Reward | Awaitable[Reward]:
        """A number, named components that add up to the reward, a `Score`, or None for "not scored".

        It may be `async`. If it is not, it runs in a worker thread.
        """
        raise TypeError(f"{type(self).__name__} should define score or run_rollouts")

    async def release(self, episode: Episode) -> None:
        """Free what `start` took. It runs after scoring, however the episode ended, in the same task as `start`."""

    async def run_rollouts(self, episodes: Sequence[Episode]) -> Sequence[Reward | BaseException]:
        """Play and score all the episodes of one prompt. An exception in place of a reward fails that one alone."""
        if not episodes:
            return []
        return list(await _runner(self, episodes[0]).default_run_rollouts(episodes))

    async def close(self) -> None:
        """Release whatever the environment holds. Called once, when the run ends."""

    async def play(self, episode: Episode) -> None:
        """Run `start` and `rollout`, and close the episode. One that meets a limit ends there, to be scored."""
        await _runner(self, episode).default_play(episode)

    async def run_tools(self, episode: Episode) -> None:
        """Run the latest reply's tool calls in order, and append their results. A bad call's result is an error."""
        await _runner(self, episode).default_run_tools(episode)


def _runner(environment: Environment, episode: Any) -> Any:
    """The episode brings its `ClassRunner` along, so Ramet stores nothing on an environment, and reserves no name."""
    return episode.runner.runner_of(environment)

"""The API that group judges are written against."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ramet.records import Message, Reply


@dataclass(frozen=True, slots=True)
class Response:
    """One rollout, as a judge sees it."""

    answer: str
    """The final text of its last reply."""
    reasoning: str = ""
    """The reasoning of all its replies."""
    num_tokens: int = 0
    """How many tokens it has sampled, or 0 if that is not known."""
    messages: Sequence[Message] = ()
    """Its whole conversation, with the prompt and any tool calls."""


def response_of(replies: Sequence[Reply], messages: Sequence[Message] = ()) -> Response:
    reasoning = "".join(reply.message.get("reasoning_content", "") for reply in replies)
    num_tokens = sum(reply.turn.num_sampled for reply in replies)
    return Response(replies[-1].message["content"], reasoning, num_tokens, messages)


class ComparisonStrategy(Protocol):
    """Scores the rollouts of one prompt by comparing them. One instance serves the whole run."""

    async def compare(
        self,
        conversation: Sequence[Message],
        responses: Sequence[Response],
        principle: str | None,
        reference: str | None,
    ) -> tuple[Sequence[float | None], Mapping[str, float]]:
        """A reward for each response, in order, or None for one that could not be judged; and the group's metrics.

        `responses` is one whole group. `principle` and the `reference` answer are the row's, if it has them. Metrics
        whose names start with `num_` are added up over groups, and the others are averaged.
        """


class Comparison(NamedTuple):
    """What Ramet's own strategies return: the two values of the protocol, and what they were derived from."""

    rewards: Sequence[float | None]
    metrics: Mapping[str, float]
    verdicts: Sequence[Mapping[str, Any]] = ()
    """Each with `response_i`, which was shown first, `response_j` and `judge_idx`."""
    error: str | None = None
    """Why the first comparison that failed did so."""
    met_outage: bool = False
    """Whether one failed through the infrastructure."""


class Strategy(Protocol):
    """A `ComparisonStrategy`, or one of Ramet's own, whose `compare` returns a whole `Comparison`."""

    @property
    def compare(self) -> Callable[..., Awaitable[tuple[Any, ...]]]: ...

"""What the rest of Ramet knows about a model that samples: by tokens as an `Engine`, by messages as a `ChatModel`."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from ramet.errors import BadInput, Outage
from ramet.records import Message, Prompt, Reply, Sampling, Turn


@dataclass(frozen=True, slots=True)
class Request:
    """One model call. Its `seed` starts a random stream that no other request touches."""

    prompt_ids: Sequence[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int
    stop_strings: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    family: int = 0
    """The same for the calls of all episodes that began with one prompt."""
    routes_from: int = 0
    """With router replay, the turn's routes start at this position, as the caller has those before it."""


@dataclass(frozen=True, slots=True)
class LabelProbabilities:
    """How likely each of some labels is to start the reply to a prompt."""

    probabilities: tuple[float, ...]
    num_prompt: int


class Engine(Protocol):
    @property
    def busy_seconds(self) -> float:
        """How long it has computed for, in all."""

    async def generate(self, request: Request) -> Turn:
        """Sample one turn. Calls made in one pass of the event loop are admitted together, in their order.

        Raises `RunError` if the engine cannot go on.
        """

    async def next_token_probs(self, prompts: Sequence[tuple[int, ...]], token_ids: Sequence[int]) -> list[list[float]]:
        """For each prompt, how likely each of the tokens is to come next. Other work changes no bit of it."""

    def updating(self, version: int) -> AbstractAsyncContextManager[None]:
        """The learner changes the weights within the block. After it, they are sampled as `version`, from a cold cache.

        An engine that shares the learner's weights holds sampling for that long.
        """


class ChatClient(Protocol):
    """The model calls of one episode, made one at a time."""

    async def reply(self, prompt: Prompt, sampling: Sampling, seed: int) -> Reply:
        """Raises `OutOfContext`, `BadInput` for a prompt that cannot be written out, `NotScored` for a fault of this
        call alone, and `RunError` for one that every call would meet."""

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]:
        """The ids that `reply` would be prompted with."""
        raise BadInput("this model's tokenizer is not available")

    def given(self, prompt: Prompt, message: Message, sampled: Turn | None = None) -> Reply:
        """As `reply`, had the model given this message, in the tokens of `sampled` or else in its own."""
        raise BadInput("this model's tokenizer is not available")

    def late_fault(self) -> Outage | None:
        """Once the episode has been played: why its replies cannot be used after all, if so."""
        return None

    def outside_barrier(self) -> AbstractContextManager[None]:
        """No call will come during the block, so no batch need wait for one."""
        return nullcontext()

    def close(self) -> None:
        """No call will come any more."""
        return


class ChatModel(Protocol):
    @property
    def control_texts(self) -> Sequence[str]:
        """What its tokenizer is known to read as control tokens."""
        return ()

    async def label_probabilities(
        self, prompts: Sequence[Prompt], labels: Sequence[str]
    ) -> list[LabelProbabilities | Exception]:
        """For each prompt, the result or what `ChatClient.reply` would raise for it alone."""

    def open(self, *, ordered: bool = True) -> ChatClient:
        """A new client. Deterministic batches wait for the `ordered` ones, and take them in the order of opening."""

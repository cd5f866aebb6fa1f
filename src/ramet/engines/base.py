"""What the rest of Ramet knows about an engine."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from ramet.records import Sampling, Turn


@dataclass(frozen=True, slots=True)
class Request:
    """One model call. Its `seed` starts a random stream that no other request touches."""

    prompt_ids: tuple[int, ...]
    max_new_tokens: int
    sampling: Sampling
    seed: int
    stop_strings: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()


class Engine(Protocol):
    async def generate(self, request: Request) -> Turn:
        """Sample one turn. Calls made in one pass of the event loop are admitted together, in their order.

        Raises `RunError` if the engine cannot go on.
        """

    def updating(self, version: int) -> AbstractAsyncContextManager[None]:
        """Hold sampling while the weights change, then go on as `version` with nothing cached from before."""

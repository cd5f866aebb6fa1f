"""The engine of a run that samples nothing, which so needs no second copy of the weights and no weight sync."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from ramet.engines.base import Request
from ramet.errors import RunError
from ramet.records import Turn

_IDLE = "a run whose environments are all of type sft has no sampler"


class IdleEngine:
    busy_seconds = 0.0

    async def generate(self, request: Request) -> Turn:
        raise RunError(_IDLE)

    async def next_token_probs(self, prompts: Sequence[tuple[int, ...]], token_ids: Sequence[int]) -> list[list[float]]:
        raise RunError(_IDLE)

    def updating(self, version: int) -> AbstractAsyncContextManager[None]:
        return nullcontext()

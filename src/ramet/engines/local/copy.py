"""An engine with its own copy of the weights, which samples on, off-policy, while the learner changes them."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from ramet.engines.base import Request
from ramet.engines.local.engine import LocalEngine
from ramet.engines.local.process import EngineProcess
from ramet.errors import RunError
from ramet.model.policy import checksum
from ramet.model.source import WeightSender
from ramet.records import Turn


class SeparateEngine:
    """An `Engine`. Sampling stops only for the weight sync, and a version counts only once they match."""

    def __init__(self, receiver: LocalEngine | EngineProcess, sender: WeightSender) -> None:
        self.receiver = receiver
        self._sender = sender
        self._version: int | None = None
        self._checksum = 0

    @property
    def busy_seconds(self) -> float:
        return self.receiver.busy_seconds

    async def generate(self, request: Request) -> Turn:
        return await self.receiver.generate(request)

    async def next_token_probs(self, prompts: Sequence[tuple[int, ...]], token_ids: Sequence[int]) -> list[list[float]]:
        return await self.receiver.next_token_probs(prompts, token_ids)

    @asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        yield
        weights = None
        if version != self._version:
            weights = await self._sender.snapshot()
            self._checksum = await asyncio.to_thread(checksum, weights)
        # Both were loaded from one folder, so the first version needs no copy.
        if self._checksum != await self.receiver.load(version, None if self._version is None else weights):
            fault = f"the sampler does not hold the learner's weights of version {version}"
            raise RunError(f"{fault}, so its update was lost")
        self._version = version

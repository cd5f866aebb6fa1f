"""The local engine's loop.

Requests join the batch between forward passes and leave it as they finish. No pass overlaps a weight update, and
none reads cached state from before one: both hold `_weights`, and an update clears the decoder. Only the driver task
touches the decoder otherwise, so the model's thread needs no locks.
"""

import asyncio
import math
import time
from collections import abc, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from typing import TypeVar

import torch

from ramet.engines.base import Request
from ramet.engines.local.decoders import Decoder, PlainDecoder, TreeDecoder, bytes_per_token
from ramet.engines.local.packing import PackedWeights
from ramet.engines.local.sampler import draw
from ramet.engines.local.sequence import Sequence
from ramet.engines.settings import GenerationSettings
from ramet.errors import ConfigError, RunError, describe
from ramet.model.policy import Policy, checksum
from ramet.records import Sampling, Turn

T = TypeVar("T")

_GIB = 1 << 30


class LocalEngine:
    """An `Engine` for sequences of up to `context_length` tokens. `decode` serves to find stop strings.

    It shares the policy's weights with whoever else holds them, or is a `Receiver` if nobody does.
    """

    def __init__(
        self,
        policy: Policy,
        settings: GenerationSettings,
        *,
        context_length: int,
        end_ids: frozenset[int],
        decode: Callable[[list[int]], str],
    ) -> None:
        network = policy.network
        capacity = _cache_capacity(settings, bytes_per_token(network), context_length)
        self._new_decoder: Callable[[], Decoder] = (
            partial(TreeDecoder, network, capacity, settings.max_batch_tokens)
            if network.shares
            else partial(PlainDecoder, network, capacity)
        )
        self._decoder = self._new_decoder()
        self._packed = PackedWeights(network)
        self._policy = policy
        self._max_sequences = settings.max_batch_sequences
        self._context_length = context_length
        self._end_ids = end_ids
        self._decode = decode
        self.busy_seconds = 0.0
        self._version = 0
        self._weights = asyncio.Lock()
        self._pending: dict[Sequence, asyncio.Future[Turn]] = {}
        self._driver: asyncio.Task[None] | None = None

    @property
    def computed_tokens(self) -> int:
        """How many tokens have gone through the model."""
        return self._decoder.computed_tokens

    async def generate(self, request: Request) -> Turn:
        sequence = Sequence(request)
        if not 0 < len(request.prompt_ids) < sequence.max_length <= self._context_length:
            raise ValueError(
                f"a request needs a prompt and at least one new token, within {self._context_length} tokens; "
                f"this one has {len(request.prompt_ids)} and {request.max_new_tokens}"
            )
        self._pending[sequence] = asyncio.get_running_loop().create_future()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await self._pending[sequence]

    async def chances(self, prompts: abc.Sequence[tuple[int, ...]], token_ids: abc.Sequence[int]) -> list[list[float]]:
        sequences = [Sequence(Request(prompt, 1, Sampling(), seed=0)) for prompt in prompts]
        # A cache of its own, since what others have left in the shared one would change the rounding.
        decoder, found = self._new_decoder(), dict[Sequence, list[float]]()
        try:
            async with self._weights:
                while waiting := [sequence for sequence in sequences if sequence not in found]:
                    found |= await self._compute(self._weigh, decoder, waiting, list(token_ids))
        except Exception as error:
            raise RunError(f"reading probabilities failed: {describe(error)}") from error
        return [found[sequence] for sequence in sequences]

    @asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        async with self._weights:
            self._decoder.clear()
            await self._policy.compute(self._packed.clear)  # Behind a cancelled call that may still be packing.
            yield
            self._version = version

    async def load(self, version: int, weights: abc.Mapping[str, torch.Tensor] | None) -> int:
        async with self.updating(version):
            if weights is not None:
                await self._policy.compute(self._policy.load, weights)
            return await self._policy.compute(checksum, self._policy.weights())

    def close(self) -> None:
        self._policy.close()

    async def _drive(self) -> None:
        try:
            while True:
                async with self._weights:
                    if not (batch := self._batch()):
                        return
                    started = time.perf_counter()
                    await self._step(batch)
                    self.busy_seconds += time.perf_counter() - started
        except Exception as error:
            failure = RunError(f"sampling failed at weight version {self._version}: {describe(error)}")
            failure.__cause__ = error
            for result in self._pending.values():
                if not result.done():
                    result.set_exception(failure)
            self._pending.clear()
            self._decoder.clear()

    async def _step(self, batch: list[Sequence]) -> None:
        for sequence, token, logprob in await self._compute(self._sample, batch):
            if math.isnan(logprob):
                raise FloatingPointError("the model's output is not a number")
            sequence.append(token, logprob, self._version)
            reason = sequence.finish_reason(self._end_ids, self._decode)
            if reason and not self._pending[sequence].cancelled():
                self._pending[sequence].set_result(sequence.turn(reason))

    def _batch(self) -> list[Sequence]:
        """The oldest sequences, once those that are finished or cancelled have left."""
        for sequence in [sequence for sequence, result in self._pending.items() if result.done()]:
            del self._pending[sequence]
            self._decoder.release(sequence)
        return list(islice(self._pending, self._max_sequences))

    async def _compute(self, function: Callable[..., T], *arguments: object) -> T:
        def run() -> T:
            with torch.inference_mode(), self._packed.in_use():
                return function(*arguments)

        return await self._policy.compute(run)

    def _weigh(self, decoder: Decoder, batch: list[Sequence], token_ids: list[int]) -> dict[Sequence, list[float]]:
        hidden, ready = decoder.advance(batch)
        for sequence in ready:
            decoder.release(sequence)
        if not ready:
            return {}
        logits = self._policy.network.logits(hidden[list(ready.values())])
        return dict(zip(ready, logits.double().softmax(-1)[:, token_ids].tolist(), strict=True))

    def _sample(self, batch: list[Sequence]) -> list[tuple[Sequence, int, float]]:
        hidden, ready = self._decoder.advance(batch)
        alike: defaultdict[Sampling, list[Sequence]] = defaultdict(list)
        for sequence in ready:
            alike[sequence.request.sampling].append(sequence)
        network = self._policy.network
        drawn: list[tuple[Sequence, int, float]] = []
        for sampling, sequences in alike.items():
            nodes, rows = network.tensor([ready[sequence] for sequence in sequences]).unique(return_inverse=True)
            streams = [sequence.random for sequence in sequences]
            drawn += zip(sequences, *draw(network.logits(hidden[nodes]), rows, streams, sampling), strict=True)
        return drawn


def _cache_capacity(settings: GenerationSettings, token_bytes: int, context_length: int) -> int:
    capacity = int(settings.cache_gib * _GIB / token_bytes)
    if settings.kv_cache_gib and capacity < context_length:
        raise ConfigError(
            f"policy.generation.kv_cache_gib: {settings.kv_cache_gib} GiB holds {capacity} tokens, but one sequence "
            f"may have {context_length}. Raise it, or lower policy.max_total_sequence_length"
        )
    return max(capacity, context_length)

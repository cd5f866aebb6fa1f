"""The local engine's loop.

Requests join the batch between forward passes and leave it as they finish. No pass overlaps a weight update, and
none reads cached state from before one: both hold `_weights`, and an update clears the decoder. Only the driver task
touches the decoder otherwise, so the model's thread needs no locks.
"""

import asyncio
import gc
import logging
import math
import time
from collections import abc
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeVar

import torch

from ramet.engines.base import Request
from ramet.engines.local.decoders import Decoder, TreeDecoder
from ramet.engines.local.limits import Limits, limits_for
from ramet.engines.local.packing import PackedWeights
from ramet.engines.local.plain import PlainDecoder, find_caching
from ramet.engines.local.pools import CacheTooLarge
from ramet.engines.local.sampler import Sampler
from ramet.engines.local.sequence import Sequence
from ramet.engines.local.trial import fastest_draw, speed_up
from ramet.engines.settings import GenerationSettings
from ramet.errors import RunError, describe
from ramet.model.devices import is_out_of_memory
from ramet.model.footprint import Footprint
from ramet.model.layers import computing_with
from ramet.model.policy import Policy, checksum
from ramet.records import Sampling, Turn

logger = logging.getLogger(__name__)

T = TypeVar("T")


class LocalEngine:
    """An `Engine` for sequences of up to `context_length` tokens. `decode` serves to find stop strings.

    It shares the policy's weights with whoever else holds them, or is given them by `load` if nobody does. `memory` is
    the bytes of a GPU that it may take beside the weights, and gives back for the length of each update.
    """

    def __init__(
        self,
        policy: Policy,
        settings: GenerationSettings,
        *,
        context_length: int,
        end_ids: frozenset[int],
        decode: Callable[[list[int]], str],
        memory: int | None = None,
    ) -> None:
        network = self._network = policy.network
        self._policy = policy
        self._context_length = context_length
        self._end_ids = end_ids
        self._decode = decode
        self._packed = PackedWeights(network)
        self._shapes = network.attention_shapes() if network.runs_trees else []
        footprint = Footprint.of(network.module, network.module.dtype)
        if network.runs_trees:
            kv_bytes = sum(shape.bytes_per_token for shape in self._shapes)
            state_bytes = sum(each.nbytes for state in network.example_states().values() for each in state.values())
            footprint = replace(footprint, kv_bytes=kv_bytes, state_bytes=state_bytes)
        self._caching = None if network.runs_trees else find_caching(network)
        self.bytes_per_token = footprint.kv_bytes
        self._decoder = self._new_decoder(limits_for(settings, footprint, context_length, memory))
        self._sampler = Sampler(network, self._decoder)
        if network.fast.triton:
            policy.compute_now(self._in_pass, self._try_fast_paths)
        self.busy_seconds = 0.0
        self._version = 0
        self._weights = asyncio.Lock()
        self._pending: dict[Sequence, asyncio.Future[Turn]] = {}
        self._driver: asyncio.Task[None] | None = None

    @property
    def limits(self) -> Limits:
        return self._decoder.limits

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

    async def next_token_probs(
        self, prompts: abc.Sequence[tuple[int, ...]], token_ids: abc.Sequence[int]
    ) -> list[list[float]]:
        sequences = [Sequence(Request(prompt, 1, Sampling(), seed=0)) for prompt in prompts]
        compute = partial(self._probabilities_of_all, sequences, list(token_ids))
        try:
            async with self._weights:
                try:
                    return await compute()
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                await self._policy.compute(self._free_memory)
                return await compute()
        except Exception as error:
            raise RunError(f"reading probabilities failed: {describe(error)}") from error

    @asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        async with self._weights:
            await self._policy.compute(self._free_memory)  # Behind a cancelled call that may still be computing.
            yield
            self._version = version

    async def load(self, version: int, weights: abc.Mapping[str, torch.Tensor] | None) -> int:
        """Sample as `version` from now on, with these weights if any are given. Returns the checksum of all it has."""
        async with self.updating(version):
            if weights is not None:
                await self._policy.compute(self._policy.load, weights)
            return await self._policy.compute(checksum, self._policy.weights())

    def close(self) -> None:
        self._policy.close()

    def _new_decoder(self, limits: Limits) -> Decoder:
        if self._caching is None:
            return TreeDecoder(self._network, self._shapes, limits, self._context_length)
        return PlainDecoder(self._network, limits, self._caching)

    async def _drive(self) -> None:
        try:
            while True:
                async with self._weights:
                    batch = self._batch()
                    if not batch:
                        return
                    started = time.perf_counter()
                    await self._step(batch)
                    self.busy_seconds += time.perf_counter() - started
        except Exception as error:
            cause = str(error) if isinstance(error, RunError) else describe(error)
            failure = RunError(f"sampling failed at weight version {self._version}: {cause}")
            failure.__cause__ = error
            for result in self._pending.values():
                if not result.done():
                    result.set_exception(failure)
            self._pending.clear()
            self._sampler.clear()

    async def _step(self, batch: list[Sequence]) -> None:
        for sequence, token, logprob in await self._policy.compute(self._sample_within_memory, batch):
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
        return list(islice(self._pending, self.limits.sequences))

    async def _probabilities_of_all(self, sequences: list[Sequence], token_ids: list[int]) -> list[list[float]]:
        # With a cache of its own, since what others have left in the shared one would change the rounding.
        decoder = self._new_decoder(self.limits)
        found: dict[Sequence, list[float]] = {}
        while waiting := [sequence for sequence in sequences if sequence not in found]:
            found |= await self._policy.compute(self._in_pass, self._probabilities, decoder, waiting, token_ids)
        return [found[sequence] for sequence in sequences]

    # The rest runs on the policy's thread.

    def _in_pass(self, function: Callable[..., T], *arguments: object) -> T:
        with torch.inference_mode(), computing_with({**self._packed.forwards(), **self._network.fast.forwards}):
            return function(*arguments)

    def _try_fast_paths(self) -> None:
        self._sampler.draw = fastest_draw(self._network)
        if isinstance(self._decoder, TreeDecoder):
            speed_up(self._decoder, self._network, self._shapes)

    def _free_memory(self) -> None:
        self._sampler.clear()
        self._packed.clear()

    def _probabilities(
        self, decoder: Decoder, batch: list[Sequence], token_ids: list[int]
    ) -> dict[Sequence, list[float]]:
        hidden, ready = decoder.advance(batch)
        for sequence in ready:
            decoder.release(sequence)
        if not ready:
            return {}
        logits = self._network.logits(hidden[list(ready.values())])
        return dict(zip(ready, logits.double().softmax(-1)[:, token_ids].tolist(), strict=True))

    def _sample_within_memory(self, batch: list[Sequence]) -> list[tuple[Sequence, int, float]]:
        """If memory runs out, lower the limits for good and draw nothing. The sequences are then prefilled again."""
        limits = self.limits
        try:
            return self._in_pass(self._sampler.sample, batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if isinstance(error, CacheTooLarge):
                tokens = max(error.slots * 3 // 4, len(batch[0].tokens))
                smaller = replace(limits, cache_tokens=min(tokens, limits.cache_tokens))
            else:
                smaller = limits.with_smaller_batch()
            if smaller == limits:
                raise RunError(
                    f"the sampler ran out of memory on a single sequence of {len(batch[0].tokens):,} tokens. Lower "
                    f"policy.max_total_sequence_length ({describe(error):.200})"
                ) from error
        gc.collect()
        self._decoder.limits = smaller
        self._sampler.clear()
        logger.warning(
            "Sampling ran out of memory, and goes on with %d sequences and %d tokens a pass, and %d in the KV cache.",
            smaller.sequences,
            smaller.batch_tokens,
            smaller.cache_tokens,
        )
        return []

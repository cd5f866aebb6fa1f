"""Gives an engine on a GPU those of its fast paths that agree with the plain ones at start-up."""

import logging
from collections import abc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ramet.engines.base import Request
from ramet.engines.local.decoders import TreeDecoder, write_entries
from ramet.engines.local.gathered import GatheredAttention
from ramet.engines.local.graphs import bucket_for
from ramet.engines.local.pools import Pools, StatePools
from ramet.engines.local.sampler import Draw
from ramet.engines.local.scheduler import Decode, Scheduler
from ramet.engines.local.sequence import Sequence
from ramet.model import distribution
from ramet.model.devices import is_out_of_memory, return_cached_memory
from ramet.model.network import AttentionShape, Network
from ramet.model.trial import passes, random_tensor, row_error, trial_options
from ramet.records import Sampling

if TYPE_CHECKING:
    from ramet.engines.local.paged import PagedDecoding

logger = logging.getLogger(__name__)

_PROMPT_LENGTH = 300
"""Enough for the kernel to split a prefix."""


def fastest_draw(network: Network) -> Draw:
    if passes("The sampling kernel", partial(_draw_errors, network)):
        from ramet.model.kernels.draw import draw

        return draw
    return distribution.draw


def speed_up(decoder: TreeDecoder, network: Network, shapes: abc.Sequence[AttentionShape]) -> None:
    if not passes("The decoding kernel", partial(_attention_errors, network, shapes)):
        return
    if network.mixers and not passes("The kernel for recurrent states", partial(_state_errors, network)):
        return
    from ramet.engines.local.paged import PagedDecoding

    paged = decoder.paged = PagedDecoding(network, shapes, decoder.table, decoder.pools.addresses, decoder.states)
    if not passes("Decoding by CUDA graphs", partial(_graph_errors, decoder, paged)):
        paged.graphs = None
    decoder.clear()
    decoder.computed_tokens = 0


def _draw_errors(network: Network) -> Iterator[float]:
    from ramet.model.kernels.draw import draw

    logits = random_tensor((3, network.vocabulary), network.device, network.module.dtype, 0)
    rows, counters = network.tensor([[0, 0, 1, 2, 2, 2], np.arange(6) * 3**37])
    found, expected = (each(logits, 0.7, rows, counters) for each in (draw, distribution.draw))
    yield float((found - expected).abs().max())


def _sequences(prompts: abc.Iterable[abc.Sequence[int]]) -> list[Sequence]:
    return [Sequence(Request(tuple(prompt), 2, Sampling(), seed=0)) for prompt in prompts]


def _attention_errors(network: Network, shapes: abc.Sequence[AttentionShape]) -> Iterator[float]:
    """The kernel's errors on random values, for a group that shares a long prefix and for a sequence on its own."""
    from ramet.engines.local.paged import PagedAttention, describe

    prefix = [0] * _PROMPT_LENGTH
    sequences = _sequences([[*prefix, 1], [*prefix, *[2] * 70], [*prefix, 3, 3], [4] * 5])
    scheduler = Scheduler(2 * _PROMPT_LENGTH, 2 * _PROMPT_LENGTH, len(sequences))
    scheduler.plan(sequences)
    for sequence in sequences:
        sequence.append(0, 0.0, 0)
    plan = scheduler.plan(sequences)
    assert isinstance(plan, Decode)
    device = network.device
    size = scheduler.cache.size
    rows = len(sequences)
    bucket = bucket_for(rows)
    table = torch.zeros(rows, size, dtype=torch.int32, device=device)
    write_entries(table, plan)

    for shape in set(shapes):
        random = partial(random_tensor, device=device, dtype=shape.dtype)
        cached = (
            random((size, shape.kv_heads, shape.width), seed=0),
            random((size, shape.kv_heads, shape.value_width), seed=1),
        )
        fast_pools, plain_pools = Pools([shape], device), Pools([shape._replace(dtype=torch.float32)], device)
        for pools, contents in ((fast_pools, cached), (plain_pools, [each.float() for each in cached])):
            pools.reserve(size, size)
            pools.store_at(network.tensor(range(size)))(None, *contents)
        new = [random((bucket, shape.heads, shape.width), seed=2), *(each[:bucket] for each in cached)]
        inputs = network.tensor(describe(plan, bucket, shape.heads // shape.kv_heads))
        for options in trial_options(network, shape):
            query, key, value = new
            found = PagedAttention(inputs, table, fast_pools.addresses)(None, query, key, value, options)
            query, key, value = (each[:rows].float() for each in new)
            plain = GatheredAttention(plan, table, plain_pools.store_at(network.tensor(plan.slots)))
            yield row_error(found[:rows], plain(None, query, key, value, options))


def _state_errors(network: Network) -> Iterator[float]:
    mixer, example = next(iter(network.example_states().items()))
    pools, places = StatePools({mixer: example}, network.device), network.tensor([2, 1])
    pools.reserve(3, 3)
    state = {name: random_tensor((2, *each.shape[1:]), each.device, each.dtype, 0) for name, each in example.items()}
    pools.write_by_address(places, mixer, state)
    for read in (pools.read, pools.read_by_address):
        yield from (row_error(found, state[name]) for name, found in read(places, mixer).items())


def _graph_errors(decoder: TreeDecoder, paged: "PagedDecoding") -> Iterator[float]:
    _capture(decoder, paged)
    graphs = paged.graphs
    for first_token in (0, 1):  # The cache is freed in between, as it is after each step.
        paged.graphs = None
        expected = _decode_once(decoder, first_token)
        paged.graphs = graphs
        yield row_error(_decode_once(decoder, first_token), expected)


def _capture(decoder: TreeDecoder, paged: "PagedDecoding") -> None:
    while True:
        sequences = decoder.limits.sequences
        try:
            with decoder.recording_routes():
                paged.capture(sequences)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or bucket_for(sequences) == bucket_for(1):
                raise
        return_cached_memory(decoder.table.device)
        decoder.limits = replace(decoder.limits, sequences=sequences // 2)
        logger.warning(
            "Capturing CUDA graphs ran out of memory, and goes on with policy.generation.max_batch_sequences=%d.",
            decoder.limits.sequences,
        )


def _decode_once(decoder: TreeDecoder, first_token: int) -> Tensor:
    """The head's input after the first sampled token of a few sequences."""
    decoder.clear()
    length = min(40 + first_token, decoder.table.shape[1] - 1)
    sequences = _sequences([[first_token] * length] * min(3, decoder.limits.sequences))
    while True:
        hidden, ready = decoder.advance(sequences)
        if any(len(sequence.tokens) > length for sequence in ready):
            return hidden[: len(ready)].clone()
        for sequence in ready:
            sequence.append(3 + sequences.index(sequence), 0.0, 0)

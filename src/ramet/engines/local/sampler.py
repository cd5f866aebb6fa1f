"""Draws a pass's tokens on the device, and reads them back in one piece.

Where it can, a GPU is given the next pass before that read. It then computes while the host hands out the tokens.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ramet.engines.local.decoders import Decoder, TreeDecoder
from ramet.engines.local.sequence import Sequence
from ramet.model import distribution
from ramet.model.devices import Download
from ramet.model.network import Network
from ramet.records import Sampling

Draw: TypeAlias = Callable[[Tensor, float, Tensor, Tensor], Tensor]
"""As `distribution.draw`, at a temperature above 0."""


class _Draws(NamedTuple):
    places: dict[Sequence, int]
    on_device: Tensor  # [sequences, 2], the token and its log-probability
    on_host: Download


class Sampler:
    def __init__(self, network: Network, decoder: Decoder) -> None:
        self.draw: Draw = distribution.draw
        self._network = network
        self._decoder = decoder
        self._ahead: _Draws | None = None

    def clear(self) -> None:
        """Forget the decoder's cache, and the pass that is under way."""
        self._ahead = None
        self._decoder.clear()

    def sample(self, batch: list[Sequence]) -> list[tuple[Sequence, int, float]]:
        """The next pass's tokens, each with its log-probability under the distribution that it was drawn from.

        The caller must add them to their sequences.
        """
        decoder = self._decoder
        draws = self._ahead or self._draw_all(*decoder.advance(batch))
        if draws is None:
            return []
        if isinstance(decoder, TreeDecoder) and decoder.paged is not None:
            following = decoder.advance_ahead(batch, draws.places, draws.on_device[:, 0])
            self._ahead = None if following is None else self._draw_all(*following, unread=1)
        found, logprobs = draws.on_host.wait().T.tolist()
        tokens = list(map(int, found))
        if isinstance(decoder, TreeDecoder):
            decoder.settle(tokens)
            if decoder.routes:
                decoder.routes.hand_out(passes_ahead=int(self._ahead is not None))
        present = set(batch)  # Some may have ended since a pass was started ahead.
        return [each for each in zip(draws.places, tokens, logprobs, strict=True) if each[0] in present]

    def _draw_all(self, hidden: Tensor, ready: dict[Sequence, int], unread: int = 0) -> _Draws | None:
        """Each sequence has drawn `unread` tokens that it has not been given yet."""
        if not ready:
            return None
        alike: defaultdict[Sampling, list[Sequence]] = defaultdict(list)
        for sampling, neighbours in groupby(ready, attrgetter("request.sampling")):
            alike[sampling] += neighbours
        parts = []
        for sampling, sequences in alike.items():
            nodes, rows = np.unique([ready[sequence] for sequence in sequences], return_inverse=True)
            counters = np.array([sequence.counter for sequence in sequences]) + unread * distribution.COUNTERS_PER_DRAW
            indices = self._network.tensor(np.concatenate([nodes, rows, counters]))
            of_nodes, *of_sequences = indices.split([len(nodes), len(rows), len(rows)])
            logits = _truncated(self._network.logits(hidden.index_select(0, of_nodes)), sampling)
            draw = self.draw if sampling.temperature else distribution.draw
            parts.append(draw(logits, sampling.temperature, *of_sequences))
        drawn = torch.cat(parts) if parts[1:] else parts[0]
        in_order = (sequence for sequences in alike.values() for sequence in sequences)
        return _Draws({sequence: place for place, sequence in enumerate(in_order)}, drawn, Download(drawn))


def _truncated(logits: Tensor, sampling: Sampling) -> Tensor:
    if not sampling.truncates:
        return logits
    logprobs = distribution.logprobs(logits.float(), sampling.temperature)
    return logits.masked_fill(distribution.excluded(logprobs, sampling), -torch.inf)

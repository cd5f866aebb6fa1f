"""One forward pass for a batch of sequences on the prefix tree."""

from collections import abc
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ramet.engines.local.gathered import GatheredAttention
from ramet.engines.local.graphs import bucket_for
from ramet.engines.local.limits import Limits
from ramet.engines.local.plain import PlainDecoder
from ramet.engines.local.pools import Pools, StatePools
from ramet.engines.local.routes import RouteCache
from ramet.engines.local.scheduler import Decode, Prefill, Scheduler
from ramet.engines.local.sequence import Sequence
from ramet.model.devices import upload
from ramet.model.network import AttentionShape, Network
from ramet.model.recurrent.mixers import Mixing, along_chain
from ramet.model.recurrent.tree import Kept, StepMixing, TreeMixing
from ramet.model.routing import recording

if TYPE_CHECKING:
    from ramet.engines.local.paged import PagedDecoding


class TreeDecoder:
    """Computes each distinct token once. On every device it keeps the same pools and the same slot table."""

    def __init__(
        self, network: Network, shapes: abc.Sequence[AttentionShape], limits: Limits, context_length: int
    ) -> None:
        self.computed_tokens = 0
        self.limits = limits
        """A change takes effect with `clear`."""
        self.pools = Pools(shapes, network.device)
        self.states = StatePools(network.example_states(), network.device)
        self.paged: PagedDecoding | None = None
        """A GPU's way to run a decoding pass."""
        self.routes: RouteCache | None = None
        if network.routers:
            rows = max(limits.batch_tokens, bucket_for(limits.sequences))
            self.routes = RouteCache(network.routers.empty_routes(rows, network.device))
        self._network = network
        self._context_length = context_length
        self._scheduler = self._new_scheduler()

    @cached_property
    def table(self) -> Tensor:  # [sequences, context], the slot of each token of each sequence that decodes
        return torch.empty(self.limits.sequences, self._context_length, dtype=torch.int32, device=self._network.device)

    def clear(self) -> None:
        """Forget and free all cached state. Sequences in progress are computed again."""
        self._scheduler = self._new_scheduler()
        self.pools.free()
        self.states.free()
        if self.routes:
            self.routes.clear()

    def recording_routes(self) -> AbstractContextManager[None]:
        """Every pass runs within it, and so must the capture of a graph."""
        return recording(self.routes.recorded) if self.routes else nullcontext()

    def release(self, sequence: Sequence) -> None:
        self._scheduler.release(sequence)

    def advance(self, sequences: list[Sequence]) -> tuple[Tensor, dict[Sequence, int]]:
        """Return the head's input [rows, width], and the row of each sequence that can now draw a token."""
        return self._run(self._scheduler.plan(sequences))

    def advance_ahead(
        self, sequences: list[Sequence], places: abc.Mapping[Sequence, int], tokens: Tensor
    ) -> tuple[Tensor, dict[Sequence, int]] | None:
        """As `advance`, by `tokens` that are still on the device. None if the host must see them first."""
        plan = self._scheduler.plan_ahead(sequences, places)
        return None if plan is None else self._run(plan, tokens)

    def settle(self, tokens: list[int]) -> None:
        """Tell it the `tokens` of `advance_ahead`."""
        self._scheduler.settle(tokens)

    def _run(self, plan: Prefill | Decode, tokens: Tensor | None = None) -> tuple[Tensor, dict[Sequence, int]]:
        self.pools.reserve(self._scheduler.cache.size, self._scheduler.cache.capacity)
        if self._scheduler.states:
            self.states.reserve(self._scheduler.states.size, self.limits.states + 1)
        with self.recording_routes():
            hidden = self._prefill(plan) if isinstance(plan, Prefill) else self._decode(plan, tokens)
        if self.routes:
            self.routes.fetch(plan, self._scheduler.path_of)
        self.computed_tokens += len(plan.token_ids)
        return hidden, plan.ready

    def _new_scheduler(self) -> Scheduler:
        limits = self.limits
        return Scheduler(limits.cache_tokens, limits.batch_tokens, limits.sequences, limits.states)

    def _prefill(self, plan: Prefill) -> Tensor:
        token_ids, slots = self._network.tensor([plan.token_ids, list(plan.rows)])
        attention = self._network.path_attention(plan.runs, self.pools.store_at(slots))
        return self._network.on_tree(token_ids, attention, self._mixing(plan))

    def _mixing(self, plan: Prefill | Decode) -> Mixing:
        if not self._network.mixers:
            return along_chain
        if isinstance(plan, Decode):
            rows = self.states.line_up(*plan.states)
            return StepMixing(partial(self.states.view, rows), partial(self.states.overwrite, rows))
        sources, targets = self.states.rows_of(plan.sources), self.states.rows_of(list(plan.targets))
        kept = Kept(list(plan.targets.values()), partial(self.states.write, targets))
        return TreeMixing(np.array(plan.parents), self._network.device, partial(self.states.read, sources), kept)

    def _decode(self, plan: Decode, tokens: Tensor | None) -> Tensor:
        write_entries(self.table, plan)
        if self.paged is not None:
            return self.paged.run(plan, tokens)
        token_ids, slots = self._network.tensor([plan.token_ids, plan.slots])
        attention = GatheredAttention(plan, self.table, self.pools.store_at(slots))
        return self._network.on_tree(token_ids, attention, self._mixing(plan))


def write_entries(table: Tensor, plan: Decode) -> None:
    """Bring the slot table up to date. A whole path is uploaded once, and after that one entry for each token."""
    for table_row, path in plan.new_paths:
        table[table_row, : len(path)] = upload(path, table.device, table.dtype)
    table_rows, depths, slots = plan.new_entries
    places = upload(table_rows * table.shape[1] + depths, table.device)
    table.put_(places, upload(slots, table.device, table.dtype))


Decoder: TypeAlias = TreeDecoder | PlainDecoder

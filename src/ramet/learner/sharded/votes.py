"""Lets all ranks leave a pass that one of them cannot finish.

A collective that some ranks have entered cannot be called off: gloo has no way, and NCCL only one that destroys its
communicator. So here no rank enters a collective until all of its group have voted to. A rank that has run out of
memory votes against the next one in each of its groups, and so does every rank that hears of that. A last vote among
all ranks reaches those that had no collective left. Afterwards each group has seen the same calls from every member.

Votes go between the hosts by gloo, and never wait for a GPU. They are taken in torch's dispatcher, which every
collective passes, whether it is FSDP2's, a DTensor's, the model's or ours.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ramet.errors import RunError, describe
from ramet.model.devices import is_out_of_memory

_COLLECTIVES = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_",
    "allgather_coalesced_",
    "allgather_into_tensor_coalesced_",
    "allreduce_",
    "allreduce_coalesced_",
    "alltoall_",
    "alltoall_base_",
    "barrier",
    "broadcast_",
    "gather_",
    "reduce_",
    "reduce_scatter_",
    "reduce_scatter_tensor_coalesced_",
    "scatter_",
)
ON_ANOTHER_RANK = "on another rank"


class Votes:
    """Covers the process groups that exist when it is made."""

    def __init__(self) -> None:
        self._groups = list(dist.distributed_c10d._world.pg_map)
        self._lost_in: dist.ProcessGroup | None = None
        self._is_voting = False

    @contextmanager
    def before_collectives(self) -> Iterator[None]:
        """In the block, a collective raises `MemoryError` in place of starting if another rank has given up."""
        self._lost_in = None
        with torch.library._scoped_library("c10d", "IMPL") as library:
            for name in _COLLECTIVES:
                kernel = partial(self._collective, getattr(torch.ops.c10d, name).default)
                library.impl(name, kernel, "BackendSelect", with_keyset=True)
            yield

    def finish(self) -> None:
        """Return once all ranks have got through their passes, and raise `MemoryError` if one will not."""
        assert dist.group.WORLD is not None
        self._agree(dist.group.WORLD)

    def give_up(self) -> None:
        """Return once all ranks have left their passes. The votes are cast at once, as any of them may be awaited."""
        votes = [self._cast(group, go_on=False) for group in self._groups if group is not self._lost_in]
        for vote, _ in votes:
            vote.wait()

    def _collective(self, operator: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self._is_voting:
            boxed_group = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
            self._agree(dist.ProcessGroup.unbox(boxed_group))
        try:
            return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *arguments, **keywords)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):  # Too late for a vote, as the others have entered.
                raise RunError(f"the learner ran out of memory within a collective ({describe(error):.200})") from error
            raise

    def _agree(self, group: dist.ProcessGroup) -> None:
        if self._lost_in is None:
            vote, ballots = self._cast(group, go_on=True)
            vote.wait()
            if all(ballots.tolist()):
                return
            self._lost_in = group
        raise MemoryError(ON_ANOTHER_RANK)

    def _cast(self, group: dist.ProcessGroup, *, go_on: bool) -> tuple[Any, Tensor]:
        """An all-to-all takes one step, where gloo's all-reduce takes two for each rank."""
        own = torch.full([group.size()], go_on, dtype=torch.uint8, device="cpu")
        ballots = own.clone()
        self._is_voting = True
        try:
            return dist.all_to_all_single(ballots, own, group=group, async_op=True), ballots
        finally:
            self._is_voting = False

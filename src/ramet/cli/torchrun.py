"""Training under `torchrun`: its first process is the run, and starts rank 0. Every other one is a rank."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NoReturn

from ramet.web.server import LOOPBACK

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# The run may take long over its environments. If it fails there, torchrun ends the ranks that wait.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True, slots=True)
class Torchrun:
    world_size: int
    host: str
    """The first process's address, as the others reach it."""
    _store: Any
    _key: str

    def announce(self, ticket: str) -> None:
        self._store.set(self._key, ticket)


@contextmanager
def joined() -> Iterator[Torchrun | None]:
    """Only the first process enters the block. What it starts there must not take itself for one of torchrun's."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield None
        return
    from torch.distributed.rendezvous import rendezvous

    store, rank, world_size = next(rendezvous("env://", timeout=_PATIENCE))
    key = f"ramet/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    own = {name: os.environ.pop(name) for name in list(os.environ) if name in _VARIABLES or "TORCHELASTIC" in name}
    if rank:
        _be_rank(store.get(key), rank, int(own["LOCAL_RANK"]))
    host = LOOPBACK if int(own["LOCAL_WORLD_SIZE"]) == world_size else socket.gethostbyname(own["MASTER_ADDR"])
    try:
        yield Torchrun(world_size, host, store, key)
    finally:
        os.environ |= own


def _be_rank(ticket: bytes, rank: int, gpu: int) -> NoReturn:
    from ramet.learner.sharded.job import Ticket
    from ramet.learner.sharded.rank import main

    main(replace(Ticket.read(ticket), rank=rank, gpu=gpu))

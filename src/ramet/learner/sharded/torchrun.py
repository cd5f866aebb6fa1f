"""Training under `torchrun`: its first process is the run, and starts rank 0. Every other one is a rank."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NoReturn

from ramet.errors import ConfigError
from ramet.runtime.http.server import LOOPBACK

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# The run may take long over its environments. If it fails there, torchrun ends the ranks that wait.
_TIMEOUT = timedelta(days=1)
# Once a rank fails, torchrun ends the run, which should first have said why.
_LINGER_S = 15
_KEY = "ramet/ticket"


@dataclass(frozen=True, slots=True)
class Torchrun:
    world_size: int
    host: str
    """The first process's address, as the others reach it."""
    _store: Any

    def announce(self, ticket: str) -> None:
        self._store.set(_KEY, ticket)


@contextmanager
def joined() -> Iterator[Torchrun | None]:
    """Only the first process enters the block. What it starts there must not take itself for one of torchrun's."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield None
        return
    from torch.distributed.rendezvous import rendezvous

    store, rank, world_size = next(rendezvous("env://", timeout=_TIMEOUT))
    own = {name: os.environ.pop(name) for name in list(os.environ) if name in _VARIABLES or "TORCHELASTIC" in name}
    if rank:
        _be_rank(store, rank, int(own["LOCAL_RANK"]))
    host = LOOPBACK if int(own["LOCAL_WORLD_SIZE"]) == world_size else _address_of(own["MASTER_ADDR"])
    try:
        yield Torchrun(world_size, host, store)
    finally:
        os.environ |= own


def _address_of(master: str) -> str:
    address = socket.gethostbyname(master)
    if address.startswith("127.") and address != LOOPBACK:
        raise ConfigError(
            f"torchrun's first node calls itself {master}, which here is {address} and so out of the other nodes' "
            "reach. Give its address with --master-addr or --local-addr"
        )
    return address


def _be_rank(store: Any, rank: int, gpu: int) -> NoReturn:
    from ramet.learner.sharded.rank import main
    from ramet.learner.sharded.ticket import Ticket

    # After a restart, the store holds the ticket of a run that has gone until the new one replaces it.
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    ticket = Ticket.read(store.get(_KEY))
    while not _answers(ticket.host, ticket.port) and time.monotonic() < deadline:
        time.sleep(1)
        ticket = Ticket.read(store.get(_KEY))
    main(replace(ticket, rank=rank, gpu=gpu), _LINGER_S)


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError:
        return False
    return True

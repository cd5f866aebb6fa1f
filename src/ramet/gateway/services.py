"""What a run starts on behalf of the environments that reach beyond its process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from ramet.gateway.server import Gateway
from ramet.runtime.servers.launcher import Fleet
from ramet.runtime.servers.supervisor import ServerSpec

DEFAULT_CONCURRENCY = 256


@dataclass(frozen=True, slots=True)
class Services:
    gateway: Gateway
    gateway_url: str
    urls: Mapping[str, str]
    """The URL of each launched server."""
    ordered: bool
    """Whether batches wait for every open episode."""
    fleet: Fleet
    log_dir: Path
    token: str | None = None
    """The bearer token that `urls` and `gateway_url` require. Without one, they are on the loopback interface."""


@runtime_checkable
class Hosted(Protocol):
    def entries(self, gateway_url: str) -> Sequence[ServerSpec]:
        """The servers to launch."""

    async def connect(self, services: Services) -> None:
        """Called once they all answer, and before the first episode."""

"""What a run starts on behalf of the environments that reach beyond its process."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ramet.gateway.server import Gateway
from ramet.runtime.servers.launcher import Fleet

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

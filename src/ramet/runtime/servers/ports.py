"""Ports for servers that must be told theirs in advance.

A reserved port stays bound, but not listening, for as long as its server runs. The kernel then gives it to no outgoing
connection and to no other reservation, yet on Linux lets in a server that sets SO_REUSEADDR, as nearly all do.
"""

import random
import socket
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from ramet.errors import ConfigError
from ramet.runtime.http.server import LOOPBACK

_LISTENING = "0A"

RAY_PORTS = (
    range(6379, 6380),
    range(8265, 8266),
    range(10001, 20000),
    range(52365, 52367),
    range(53000, 53011),
    range(54000, 60001),
)


@dataclass(frozen=True, slots=True)
class PortRange:
    """By default it lies between the ports of Ray's workers and those that Linux hands to outgoing connections."""

    low: int = 20000
    high: int = 32767
    disallowed: Collection[int] = ()

    def candidates(self) -> list[int]:
        """The ports in random order. Ray's ports are left out, unless the range lies wholly among them."""
        ports = [port for port in range(self.low, self.high + 1) if port not in self.disallowed]
        random.Random().shuffle(ports)
        clear = [port for port in ports if not any(port in taken for taken in RAY_PORTS)]
        return clear or ports

    @contextmanager
    def reserving(self, wanted: Mapping[str, int | None]) -> Iterator[dict[str, int]]:
        """A port on loopback for each name: the one that it wants, or else one of the range."""
        ports: dict[str, int] = {}
        for name, port in wanted.items():
            if port is not None:
                if port in ports.values() or port in self.disallowed:
                    raise ConfigError(f"{name}: its port {port} is disallowed, or is another entry's too")
                _check_free(name, port)
                ports[name] = port
        candidates = (port for port in self.candidates() if port not in ports.values())
        with ExitStack() as stack:
            for name in [name for name in wanted if name not in ports]:
                ports[name] = stack.enter_context(reserved(name, candidates))
            yield ports


@contextmanager
def reserved(name: str, candidates: Iterator[int]) -> Iterator[int]:
    """The first free one of the candidates."""
    with socket.socket() as holder:
        port = next((port for port in candidates if _binds(holder, port)), None)
        if port is None:
            raise ConfigError(f"{name}: no port is free on {LOOPBACK} between port_range_low and port_range_high")
        # Only now: set before binding, it would let two reservations share a port.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform != "linux":
            holder.close()
        yield port


def is_exposed(port: int, tables: Path = Path("/proc/net")) -> bool:
    """Whether something listens on the port beyond the loopback interface. Only Linux tells."""
    lines = (line for table in tables.glob("tcp*") for line in table.read_text("ascii").splitlines()[1:])
    for line in lines:
        _, local, _, state, *_ = line.split()
        address, _, number = local.partition(":")
        if state == _LISTENING and int(number, 16) == port and not _is_loopback(address):
            return True
    return False


def _is_loopback(address: str) -> bool:
    """The kernel writes an address as 32-bit words in hex, each in the machine's byte order."""
    words = (int(address[start : start + 8], 16) for start in range(0, len(address), 8))
    parsed = ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _check_free(name: str, port: int) -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"{name}: its port {port} on {LOOPBACK} cannot be used ({error})") from error


def _binds(holder: socket.socket, port: int) -> bool:
    with suppress(OSError):
        holder.bind((LOOPBACK, port))
        return True
    return False

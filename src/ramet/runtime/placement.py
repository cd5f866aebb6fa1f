"""Where long-running commands run: on this machine, or in the bundles of a Ray placement group."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ramet.runtime.gpus import share_out
from ramet.runtime.http.server import LOCAL_NODE, LOOPBACK, NODE_VARIABLE
from ramet.runtime.processes.child import Command, Output, run

ADDRESS_VARIABLE = "RAMET_NODE_ADDRESS"
GRACE_S = 8
"""A placed command's grace period. It stops processes of its own, whose grace periods are shorter."""


@dataclass(frozen=True, slots=True)
class Slot:
    cpus: float
    gpus: int


class Placement(Protocol):
    address: str
    """The address at which the slots reach this machine."""

    async def run(self, slot: str, module: str, variables: Mapping[str, str], output: Output) -> str:
        """Run a Python module in the slot, and say how it has ended. Cancelling stops it, within a bound."""


def command_for(module: str, variables: Mapping[str, str], node: str, address: str) -> Command:
    where = {NODE_VARIABLE: node, ADDRESS_VARIABLE: address}
    return Command([sys.executable, "-P", "-m", module], {**variables, **where}, grace_s=GRACE_S)


class LocalPlacement:
    address = LOOPBACK

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self._gpus = share_out({name: slot.gpus for name, slot in slots.items()})

    async def run(self, slot: str, module: str, variables: Mapping[str, str], output: Output) -> str:
        code = await run(command_for(module, {**variables, **self._gpus[slot]}, LOCAL_NODE, LOOPBACK), output.write)
        return f"exited with code {code}. {output.tail()}"

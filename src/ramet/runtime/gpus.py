"""This machine's GPUs, shared out among processes without loading CUDA."""

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress

from ramet.errors import ConfigError

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> list[str]:
    if VISIBLE in os.environ:
        return [device for device in os.environ[VISIBLE].split(",") if device.strip()]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=30, check=True).stdout
        return [str(index) for index in range(sum(line.startswith(b"GPU ") for line in listing.splitlines()))]
    return []


def share_out(wanted: Mapping[str, int]) -> dict[str, dict[str, str]]:
    """The variables that give each name its GPUs, from the last ones, since the learner takes the first.

    On a machine without any, everything is left to run on the CPU.
    """
    free = visible_gpus() if any(wanted.values()) else []
    shares: dict[str, dict[str, str]] = {name: {} for name in wanted}
    if not free:
        return shares
    for name, count in wanted.items():
        if count > len(free):
            raise ConfigError(f"{count} GPUs are needed for {name}, and {len(free)} are left on this machine")
        if count:
            shares[name] = {VISIBLE: ",".join(free[-count:])}
            del free[-count:]
    return shares

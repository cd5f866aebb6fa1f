"""Gives the servers the learner's weights, and tells whether a server runs them.

vLLM answers an update with 200 whatever it has then loaded. So a server is asked how likely a fixed text is, and that
is compared with what the learner says. An update that is smaller than the rounding cannot be seen in this way; but the
comparison is with the last weights that could be, so updates that keep being lost add up until they are.
"""

import asyncio
import secrets
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean

from ramet.engines.vllm.broadcast import Broadcast
from ramet.engines.vllm.replica import Replica, Weights
from ramet.engines.vllm.tied_head import spell_out_head
from ramet.errors import RunError, describe
from ramet.model.source import Source

PROBE = "Question: Which is larger, 12 or 7? Answer: Twelve is, by five.\ndef add(a, b):\n    return a + b"

_ROUNDING, _CPU_ROUNDING, _OTHER_MODEL = 1e-3, 0.1, 0.25
"""Mean gaps in log-probability: of float32, beyond that of a small model in bfloat16, and of what is simply wrong."""


class Publisher:
    """With a `broadcast`, nothing is written, and a server gets whatever the learner holds at that moment."""

    def __init__(self, source: Source, folder: Path, probe: Sequence[int], broadcast: Broadcast | None) -> None:
        self.source = source
        self.broadcast = broadcast
        self._folder = folder
        self._probe = probe
        self._run = secrets.token_hex(4)
        self._written: list[Weights] = []
        self._expected: dict[int, list[float]] = {}
        self._seen: dict[Replica, list[float]] = {}

    async def publish(self, version: int) -> Weights:
        weights = Weights(version, self._folder / f"{self._run}-{version}", self.source.is_adapter)
        if self.broadcast is None:
            await self._write(weights.folder)
        self._expected[version] = await self.source.logprobs(self._probe)
        self._written.append(weights)
        return weights

    async def _write(self, folder: Path) -> None:
        """The folder is checked here, because a server does not survive being told to load a bad one."""
        try:
            await self.source.write(folder)
            if not self.source.gpus:
                await asyncio.to_thread(spell_out_head, folder)
        except Exception as error:
            raise RunError(f"cannot write the sampler's weights to {folder}: {describe(error)}") from error
        if not any(path.stat().st_size for path in folder.glob("*.safetensors")):
            raise RunError(f"{folder} holds no weights for the sampler")

    async def meet(self, replica: Replica, version: int) -> None:
        """For a server that may be a new process. What it holds is noted, if that clearly differs from the version."""
        if self.broadcast:
            await self.broadcast.disconnect(replica)
        if not replica.is_asleep:
            found, expected = await replica.logprobs(self._probe), self._expected[version]
            clearly = _OTHER_MODEL if self.source.gpus else _CPU_ROUNDING
            self._seen[replica] = found if _distance(found, expected) > clearly else expected

    async def give(self, replica: Replica, weights: Weights) -> None:
        await replica.load(weights, partial(self.broadcast.send, replica) if self.broadcast else None)
        await self._check(replica, weights.version)

    async def _check(self, replica: Replica, version: int) -> None:
        found, expected = await replica.logprobs(self._probe), self._expected[version]
        gap, from_old = _distance(found, expected), _distance(found, self._seen[replica])
        if gap > _OTHER_MODEL or gap > max(2 * from_old, _ROUNDING):
            cause = "its update was lost" if from_old < gap / 2 else "check that it serves the same model and tokenizer"
            raise RunError(
                f"{replica.name} does not run the learner's weights of version {version}: its log-probabilities are "
                f"off by {gap:.2g} on average, so {cause}"
            )
        if from_old > 2 * gap:
            self._seen[replica] = expected

    def clear(self) -> None:
        """Remove what this run, or one that was killed, has written."""
        for folder in self._folder.glob("[0-9a-f]" * 8 + "-[0-9]*"):
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            self._folder.rmdir()

    def remove_old(self, is_needed: Callable[[Weights], bool]) -> None:
        for weights in [each for each in self._written[:-1] if not is_needed(each)]:
            shutil.rmtree(weights.folder, ignore_errors=True)
            self._written.remove(weights)
            del self._expected[weights.version]


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))

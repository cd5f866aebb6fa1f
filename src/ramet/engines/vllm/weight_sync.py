"""Weight sync: sends the servers the learner's weights in the form that they take, and checks that each runs them."""

import asyncio
import secrets
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ramet.engines.vllm.adapter import AdapterFormat
from ramet.engines.vllm.adapter_trial import AdapterTrial
from ramet.engines.vllm.replica import Replica, Weights
from ramet.engines.vllm.sync_trial import try_sync
from ramet.engines.vllm.tied_head import spell_out_head
from ramet.engines.vllm.transfer import Transfer
from ramet.engines.vllm.weight_check import WeightCheck
from ramet.errors import RunError, describe
from ramet.model.source import WeightSource
from ramet.runtime.coroutines import all_of

_REPEATS = 3


class WeightSync:
    """With a `transfer`, nothing is written, and a server gets whatever the learner holds at that moment."""

    def __init__(self, source: WeightSource, folder: Path, probe: Sequence[int], transfer: Transfer | None) -> None:
        self.source = source
        self.transfer = transfer
        self.adapter: AdapterFormat | None = None
        self._folder = folder
        self._probe = probe
        self._run = secrets.token_hex(4)
        self._written: list[Weights] = []
        self._expected: dict[int, list[float]] = {}
        self._checks: dict[Replica, WeightCheck] = {}
        self._is_repeatable = True

    async def inspect_adapter(self, module: Any) -> None:
        """Must run before any server starts, since their flags depend on the adapter. `module` is the base model."""
        folder = self._weights(0, ".trial").folder
        await self._write(folder)
        self.adapter = AdapterFormat(module, folder)
        await asyncio.to_thread(self.adapter.convert, folder)

    async def try_adapter(self, replicas: Sequence[Replica]) -> None:
        """Check that every layer of the inspected adapter has an effect on the servers."""
        assert self.adapter is not None
        weights = self._weights(0, ".trial")
        await AdapterTrial(weights, self.adapter.flags(), self._probe).run(replicas)
        shutil.rmtree(weights.folder)

    async def try_model(self, replicas: Sequence[Replica]) -> None:
        """Check that a sync of the whole model reaches all of each server's tensors, and leaves the right values."""
        weights, expected = self._weights(0), await self.source.logprobs(self._probe)
        if self.transfer is None:
            await self._write(weights.folder)

        async def sync_all() -> None:
            if self.transfer:
                self.transfer.expect(replicas)
            await all_of(self._load(replica, weights) for replica in replicas)

        await try_sync(replicas, sync_all)
        shutil.rmtree(weights.folder, ignore_errors=True)
        for replica in replicas:
            check, found = WeightCheck(on_gpu=bool(self.source.gpus)), await self._ask(replica)
            check.set_baseline(expected)
            fault = check.fault(found, expected)
            if fault:
                raise RunError(f"{replica.name} does not run the weights that it was sent: {fault}")

    async def publish(self, version: int) -> Weights:
        weights = self._weights(version)
        if self.transfer is None:
            await self._write(weights.folder)
        self._expected[version] = await self.source.logprobs(self._probe)
        if any(check.unchanged_loads for check in self._checks.values()):
            # Some GPU kernels add in any order. A learner's answer then changes without its weights.
            repeats = [await self.source.logprobs(self._probe) for _ in range(_REPEATS)]
            self._is_repeatable &= all(each == self._expected[version] for each in repeats)
        self._written.append(weights)
        return weights

    def _weights(self, version: int, suffix: str = "") -> Weights:
        folder = self._folder / f"{self._run}-{version}{suffix}"
        return Weights(version, folder, self.source.is_adapter, bool(self.adapter and self.adapter.has_experts))

    async def _write(self, folder: Path) -> None:
        """The folder is checked here, because a server does not survive being told to load a bad one."""
        try:
            await self.source.write(folder)
            if self.adapter:
                await asyncio.to_thread(self.adapter.convert, folder)
            elif not self.source.gpus:
                await asyncio.to_thread(spell_out_head, folder)
        except Exception as error:
            raise RunError(f"cannot write the sampler's weights to {folder}: {describe(error)}") from error
        if not any(path.stat().st_size for path in folder.glob("*.safetensors")):
            raise RunError(f"{folder} holds no weights for the sampler")

    async def reconnect(self, replica: Replica) -> None:
        """Start afresh with a server that may be a new process."""
        if self.transfer and replica in self._checks:  # The trial's connection still holds for the first sync.
            await self.transfer.disconnect(replica)
        check = self._checks.setdefault(replica, WeightCheck(on_gpu=bool(self.source.gpus)))
        if not replica.is_asleep:
            check.set_baseline(await self._ask(replica))

    async def sync(self, replica: Replica, weights: Weights) -> None:
        await self._load(replica, weights)
        found, expected = await self._ask(replica), self._expected[weights.version]
        fault = self._checks[replica].fault(found, expected, repeatable=self._is_repeatable)
        if fault:
            raise RunError(f"{replica.name} does not run the learner's weights of version {weights.version}: {fault}")

    async def _load(self, replica: Replica, weights: Weights) -> None:
        await replica.load(weights, partial(self.transfer.send, replica) if self.transfer else None)

    async def _ask(self, replica: Replica) -> list[float]:
        if self.adapter and self.adapter.has_embeddings:
            return await replica.logprobs_by_sampling(self._probe)
        return await replica.logprobs(self._probe)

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

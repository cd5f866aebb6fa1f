"""Finds the layers whose adapter would have no effect on a server.

vLLM loads such an adapter without a complaint, and a new adapter changes nothing anyway, so the base model would sample
unnoticed. Each kind of layer is therefore tried at start-up, with random factors that must change the server's answer.
"""

import asyncio
import math
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ramet.engines.vllm.adapter import WEIGHTS_FILE, Key
from ramet.engines.vllm.replica import Replica, Weights
from ramet.engines.vllm.weight_check import distance
from ramet.errors import ConfigError, RunError, Unreachable
from ramet.model.lora import CONFIG_FILE
from ramet.runtime.coroutines import all_of

_NOISE_FACTOR = 4


class AdapterTrial:
    """`weights` are the adapter in vLLM's form, and `flags` what a server needs for it."""

    def __init__(self, weights: Weights, flags: Sequence[str], prompt: Sequence[int]) -> None:
        self._weights = weights
        self._flags = flags
        self._prompt = prompt
        self._tensors = {Key.of(name): each for name, each in load_file(weights.folder / WEIGHTS_FILE).items()}
        self._numbers = count()

    async def run(self, replicas: Sequence[Replica]) -> None:
        kinds = sorted({_kind(key) for key in self._tensors})
        plain = await self._answers(replicas, kinds[0], perturbed=False)
        again = await self._answers(replicas, kinds[0], perturbed=False)
        perturbed = {kind: await self._answers(replicas, kind, perturbed=True) for kind in kinds}
        for index, replica in enumerate(replicas):
            noise = _NOISE_FACTOR * distance(plain[index], again[index])
            ignored = [kind for kind in kinds if distance(perturbed[kind][index], plain[index]) <= noise]
            if ignored:
                raise ConfigError(self._complaint(replica, ignored, set(kinds).difference(ignored)))

    async def _answers(self, replicas: Sequence[Replica], kind: str, *, perturbed: bool) -> list[list[float]]:
        """Each trial adapter has a name of its own, since the prefix cache goes by that."""
        original = self._weights.folder
        trial = replace(self._weights, folder=original.with_name(f"{original.name}.{next(self._numbers)}"))
        try:
            await asyncio.to_thread(self._write, trial, kind, perturbed=perturbed)
            return await all_of(replica.try_adapter(trial, self._prompt) for replica in replicas)
        except (RunError, Unreachable) as error:
            raise ConfigError(
                f"policy.lora: vLLM did not take an adapter for {kind}: {error}. A server needs "
                f"{' '.join(self._flags)}, and policy.lora.target_modules can leave a layer out"
            ) from error
        finally:
            shutil.rmtree(trial.folder, ignore_errors=True)

    def _write(self, trial: Weights, kind: str, *, perturbed: bool) -> None:
        """The other layers of its block get zeros, as vLLM packs some of them into one."""
        random = torch.Generator().manual_seed(0)
        tensors = {}
        for key, tensor in self._tensors.items():
            if perturbed and _kind(key) == kind:
                tensors[str(key)] = _random_like(tensor, random)
            elif _block(_kind(key)) == _block(kind):
                tensors[str(key)] = torch.zeros_like(tensor)
        trial.folder.mkdir()
        save_file(tensors, trial.folder / WEIGHTS_FILE, {"format": "pt"})
        shutil.copy(self._weights.folder / CONFIG_FILE, trial.folder)

    def _complaint(self, replica: Replica, ignored: Sequence[str], working: Iterable[str]) -> str:
        fault = f"policy.lora: {replica.name} ignores an adapter for {', '.join(ignored)}, so it would not sample from"
        targets = sorted(_leaves(working) - _leaves(ignored) - {"experts"})
        remedy = f"Set policy.lora.target_modules to [{', '.join(targets)}]" if targets else "Train without policy.lora"
        return f"{fault} the model that is trained. {remedy}, or use the local engine"


def _kind(key: Key) -> str:
    return re.sub(r"\.\d+\.", ".*.", key.layer)


def _block(kind: str) -> str:
    """Experts are large, and packed with nothing else."""
    return kind if kind.endswith(".experts") else kind.rpartition(".")[0]


def _leaves(kinds: Iterable[str]) -> set[str]:
    return {kind.rpartition(".")[2] for kind in kinds}


def _random_like(factor: Tensor, random: torch.Generator) -> Tensor:
    """It keeps the size of its input."""
    return (torch.randn(factor.shape, generator=random) / math.sqrt(factor.shape[-1])).to(factor.dtype)

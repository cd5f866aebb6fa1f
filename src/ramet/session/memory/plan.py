"""Divides the GPUs' memory between the learner and the engine.

An engine that shares the learner's weights takes turns with it: its KV cache is gone while gradients and activations
exist. One with weights of its own on the learner's GPU gets half of what both leave.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from ramet.engines.local.limits import limits_for, table_bytes
from ramet.engines.settings import GenerationSettings
from ramet.errors import ConfigError
from ramet.learner.base import LearnerJob
from ramet.learner.memory import Activations, fit, footprint_on_gpu, state_of
from ramet.model.devices import GIB, free_bytes, less_margin
from ramet.model.footprint import Footprint

_SLEEPING_VLLM = 2 * GIB
_DRIVER_SHARE = 0.025
"""Of a GPU's nominal size, what the driver and CUDA's context leave no program."""


@dataclass(slots=True)
class MemoryPlan:
    """Nothing is planned for a CPU."""

    rollout_tokens: int
    """The length that must fit."""
    activations: Activations | None = None
    engine: int | None = None
    """The bytes beside its weights."""
    beside_learner: int = 0
    """The bytes that others take of a GPU of the learner's."""
    lines: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Gpus:
    """This machine's, or as many as are wanted that have `stated_free` bytes free."""

    stated_free: int | None
    taken: dict[torch.device, int] = field(default_factory=dict)

    @classmethod
    def here(cls) -> Self:
        return cls(None)

    @classmethod
    def of_size(cls, gib: float) -> Self:
        return cls(int(gib * GIB * (1 - _DRIVER_SHARE)))

    def find(self, name: str) -> torch.device | None:
        """The GPU that a `device` setting names, if it names one that is here."""
        device = torch.device("cuda" if name == "auto" else name)
        index = device.index or 0
        is_here = self.stated_free is not None or index < torch.cuda.device_count()
        return torch.device("cuda", index) if device.type == "cuda" and is_here else None

    def free(self, gpu: torch.device) -> int:
        return free_bytes(gpu) if self.stated_free is None else self.stated_free

    def left(self, gpu: torch.device) -> int:
        return less_margin(self.free(gpu)) - self.taken.get(gpu, 0)

    def without(self, gpu: torch.device, size: int) -> Self:
        return replace(self, taken=self.taken | {gpu: self.taken.get(gpu, 0) + size})


@dataclass(frozen=True, slots=True)
class Lengths:
    context: int
    required: int
    """The tokens of a rollout that must fit."""


@dataclass(frozen=True, slots=True)
class Demand:
    job: LearnerJob
    generation: GenerationSettings
    lengths: Lengths
    shares_weights: bool
    ranks_on_ray: bool = False
    """Their GPUs are then not this machine's."""
    samples: bool = True

    def vllm_bytes(self, gpus: Gpus) -> int:
        """What a launched server keeps of a learner's GPU during an update."""
        servers = self.generation.vllm_cfg
        if self.generation.colocated.enabled:
            return _SLEEPING_VLLM
        if servers.gpu_memory_utilization is None or self.ranks_on_ray or gpus.stated_free is not None:
            return 0
        # Servers take their GPUs from the last one down, and the learner from the first one up.
        first_server = torch.cuda.device_count() - servers.replicas * servers.tensor_parallel_size
        shared = [index for index in self._learner_indices(gpus) if first_server <= index < torch.cuda.device_count()]
        return int(servers.gpu_memory_utilization * torch.cuda.mem_get_info(shared[0])[1]) if shared else 0

    def gpus_among(self, gpus: Gpus) -> tuple[torch.device | None, torch.device | None]:
        """The learner's and the local engine's. Of several, the learner's is the one that it shares."""
        device, engine_gpu = self.job.model.device, None
        if self.samples and self.generation.backend == "local":
            engine_gpu = gpus.find(self.generation.device or device)
        if engine_gpu is not None and engine_gpu.index in self._learner_indices(gpus):
            return engine_gpu, engine_gpu
        return gpus.find(device), engine_gpu

    def _learner_indices(self, gpus: Gpus) -> range:
        first, mesh = gpus.find(self.job.model.device), self.job.learner.dtensor_v2_cfg
        if first is None:
            return range(0)
        return range(mesh.world_size) if mesh.enabled else range(first.index, first.index + 1)


def divide(demand: Demand, module: Any, gpus: Gpus) -> MemoryPlan:
    """Raises `ConfigError` if either does not fit. The ranks of a sharded learner fit themselves to their own GPUs."""
    generation, lengths = demand.generation, demand.lengths
    job = replace(demand.job, rollout_tokens=lengths.required)
    plan, model = MemoryPlan(lengths.required), footprint_on_gpu(module, job.model)
    learner_gpu, engine_gpu = demand.gpus_among(gpus)

    engine_memory = 0 if engine_gpu is None else gpus.left(engine_gpu) - model.weight_bytes
    if demand.ranks_on_ray:
        gpus = replace(gpus, taken={})
    elif engine_gpu is not None and engine_gpu == learner_gpu:
        state = state_of(model, job.learner, has_reference=job.needs_reference)
        if demand.shares_weights:
            engine_memory = gpus.left(engine_gpu) - state.weights - state.optimizer
            sequences = limits_for(generation, model, lengths.context, engine_memory).sequences
            gpus = gpus.without(engine_gpu, table_bytes(sequences, lengths.context))
        else:
            engine_memory = max(0, engine_memory - state.total) // 2
            gpus = gpus.without(engine_gpu, model.weight_bytes + engine_memory)
    if learner_gpu is not None:
        gpus = gpus.without(learner_gpu, demand.vllm_bytes(gpus))
        plan.beside_learner = gpus.taken[learner_gpu]
        if gpus.stated_free is not None or not job.learner.dtensor_v2_cfg.enabled:
            _plan_learner(plan, job, module, gpus.left(learner_gpu))
    if engine_gpu is not None:
        plan_engine(plan, model, generation, lengths, engine_memory)
    return plan


def _plan_learner(plan: MemoryPlan, job: LearnerJob, module: Any, memory: int) -> None:
    state, activations = fit(job, module, memory)
    tokens, layers = activations.micro_batch_tokens, activations.model.layers
    plan.activations = activations
    plan.lines += [
        f"Weights   {state.weights / GIB:.1f} GiB, and {state.optimizer / GIB:.1f} for the optimiser.",
        f"Learning  {state.gradients / GIB:.1f} GiB of gradients, and {activations.memory / GIB:.1f} for activations. "
        f"A rollout may have {activations.longest_rollout:,} tokens.",
        f"          A micro-batch has {tokens:,} tokens, with {activations.recomputed(tokens).layers} of {layers} "
        "layers checkpointed.",
    ]


def plan_engine(
    plan: MemoryPlan, model: Footprint, generation: GenerationSettings, lengths: Lengths, memory: int
) -> None:
    limits = limits_for(generation, model, lengths.context, memory)
    if memory <= 0 or limits.cache_tokens < lengths.required:
        raise ConfigError(
            f"the sampler does not fit its GPU: beside {model.weight_bytes / GIB:.1f} GiB of weights it has "
            f"{max(0, memory) / GIB:.1f} GiB for its passes and its KV cache, and a rollout of {lengths.required:,} "
            f"tokens takes {lengths.required * model.kv_bytes / GIB:.1f} of the latter"
        )
    plan.engine, cache_gib = memory, limits.cache_tokens * model.kv_bytes / GIB
    plan.lines += [
        f"Sampling  {cache_gib:.1f} GiB of KV cache, which is {limits.cache_tokens:,} tokens.",
        f"          A pass decodes {limits.sequences:,} sequences, or prefills {limits.batch_tokens:,} tokens.",
    ]

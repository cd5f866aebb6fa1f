"""The settings with which a run would fit. Each is found by planning the whole run with it."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ramet.errors import ConfigError
from ramet.learner.settings import ShardingSettings
from ramet.model.settings import LoraSettings
from ramet.session.memory.plan import Demand, Gpus, Lengths, divide

_RANKS = 2, 4, 8, 16, 32, 64, 128, 256
_SHORTEST, _LENGTH_STEP = 1024, 256


def remedies(demand: Demand, module: Any, gpus: Gpus) -> Iterator[str]:
    """Further GPUs are taken to be like the first."""
    first = next(filter(None, demand.gpus_among(gpus)))
    alike = replace(gpus, stated_free=gpus.free(first))

    def fits(changed: Demand) -> bool:
        try:
            divide(changed, module, alike)
        except ConfigError:
            return False
        return True

    lengths = range(_SHORTEST, demand.lengths.required, _LENGTH_STEP)
    fitting = bisect_left(lengths, True, key=lambda length: not fits(replace(demand, lengths=Lengths(length, length))))
    if fitting:
        yield f"policy.max_total_sequence_length={lengths[fitting - 1]}"
    for alternatives in _alternatives(demand):
        yield from [override for override, changed in alternatives.items() if fits(changed)][:1]


def _alternatives(demand: Demand) -> Iterator[dict[str, Demand]]:
    """For each kind of change its overrides, from the mildest on."""
    job = demand.job

    def with_model(**changes: object) -> Demand:
        return replace(demand, job=replace(job, model=job.model.model_copy(update=changes)))

    def with_learner(**changes: object) -> Demand:
        return replace(demand, job=replace(job, learner=job.learner.model_copy(update=changes)))

    def with_mesh(**changes: object) -> Demand:
        mesh = job.learner.dtensor_v2_cfg.model_copy(update={"enabled": True, **changes})
        return replace(with_learner(dtensor_v2_cfg=mesh), shares_weights=False)

    yield {"policy.activation_checkpointing=true": with_learner(activation_checkpointing=True)}
    yield {"policy.precision=bfloat16": with_model(precision="bfloat16")}
    yield {"policy.lora={}": with_model(lora=job.model.lora or LoraSettings())}
    if not demand.shares_weights and not job.learner.dtensor_v2_cfg.enabled:
        apart = demand.generation.model_copy(update={"device": "cuda:1"})
        yield {"policy.generation.device=cuda:1": replace(demand, generation=apart)}
    yield {
        f"policy.dtensor_v2_cfg={{enabled: true, data_parallel_size: {n}}}": with_mesh(data_parallel_size=n)
        for n in _RANKS
    }
    yield {
        f"policy.dtensor_v2_cfg={{enabled: true, data_parallel_size: {data}, context_parallel_size: {context}}}": (
            with_mesh(data_parallel_size=data, context_parallel_size=context)
        )
        for data, context in _more_context_ranks(job.learner.dtensor_v2_cfg)
    }
    yield {"policy.dtensor_v2_cfg={enabled: true, cpu_offload: true}": with_mesh(cpu_offload=True)}


def _more_context_ranks(mesh: ShardingSettings) -> Iterator[tuple[int, int]]:
    """Data and context parallel sizes: first on the GPUs that the mesh has, and then on more."""
    for factor in range(2, mesh.data_parallel_size + 1):
        if mesh.data_parallel_size % factor == 0:
            yield mesh.data_parallel_size // factor, mesh.context_parallel_size * factor
    for factor in _RANKS:
        if mesh.fsdp_size * factor <= _RANKS[-1]:
            yield 1, mesh.fsdp_size * factor

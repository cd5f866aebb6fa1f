"""Plans the GPUs' memory from a config, before any weight is loaded."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from ramet.config.schema import Config
from ramet.engines.local.build import ASSUMED_CONTEXT, JUDGE_MEMORY
from ramet.envs.route_settings import RouteSettings
from ramet.errors import ConfigError
from ramet.learner.base import LearnerJob
from ramet.learner.memory import footprint_on_gpu
from ramet.model.footprint import Footprint
from ramet.model.loading import load_context_length, load_skeleton, precision_of
from ramet.session.memory.plan import Demand, Gpus, Lengths, MemoryPlan, divide, plan_engine
from ramet.session.memory.remedies import remedies
from ramet.session.session import Session

_USUAL_ROLLOUT = 4096
"""What must fit if the config sets no length, since few rollouts come near a model's own."""


def plan_training(session: Session, weights: str, stated_gib: float | None = None) -> MemoryPlan:
    """On this machine's GPUs, or on ones of a stated size. Raises `ConfigError` for a model that cannot fit."""
    return plan_config(session.config, _routes(session), weights, stated_gib)


def plan_config(config: Config, routes: Sequence[RouteSettings], weights: str, stated_gib: float | None) -> MemoryPlan:
    """As `plan_training`, from the settings of the environments, which need not be open."""
    policy = config.policy
    job = LearnerJob(policy, policy, config.loss, policy.generation.training, None, 1, Path())
    ranks_on_ray = policy.dtensor_v2_cfg.enabled and bool(config.cluster.ray_address)
    lengths = _lengths(config, routes, weights)
    demand = Demand(job, policy.generation, lengths, config.shares_weights, ranks_on_ray, samples=not config.is_sft)
    gpus = _beside_frozen_models(config, routes, Gpus.here() if stated_gib is None else Gpus.of_size(stated_gib))
    if not any(demand.gpus_among(gpus)):
        return MemoryPlan(demand.lengths.required, beside_learner=demand.vllm_bytes(gpus))
    module = load_skeleton(weights)
    if policy.dtensor_v2_cfg.enabled:
        from ramet.learner.sharded.mesh import check_fit  # Only now, as FSDP2 takes a second to import.

        check_fit(module, policy.dtensor_v2_cfg)
    try:
        return divide(demand, module, gpus)
    except ConfigError as error:
        changes = "; ".join(remedies(demand, module, gpus))
        advice = f"It fits with any one of: {changes}" if changes else "No single setting makes it fit"
        raise ConfigError(f"{error}. {advice}") from None


def plan_sampling(session: Session, weights: str) -> MemoryPlan:
    """For an engine without a learner."""
    config, routes = session.config, _routes(session)
    policy, lengths = config.policy, _lengths(config, routes, weights)
    plan = MemoryPlan(lengths.required)
    if policy.generation.backend != "local":
        return plan
    settings = policy.model_copy(update={"device": policy.generation.device or policy.device, "lora": None})
    gpus = _beside_frozen_models(config, routes, Gpus.here())
    gpu = gpus.find(settings.device)
    if gpu is None:
        return plan
    model = footprint_on_gpu(load_skeleton(weights), settings)
    try:
        plan_engine(plan, model, policy.generation, lengths, gpus.left(gpu) - model.weight_bytes)
    except ConfigError as error:
        raise ConfigError(
            f"{error}. Lower policy.max_total_sequence_length, or spread the model over several GPUs with "
            "policy.generation.backend=vllm_http and policy.generation.vllm_cfg.tensor_parallel_size"
        ) from None
    return plan


def _routes(session: Session) -> list[RouteSettings]:
    return [each.settings for each in session.environments.values()]


def _lengths(config: Config, routes: Sequence[RouteSettings], weights: str) -> Lengths:
    policy, declared = config.policy, load_context_length(weights) or ASSUMED_CONTEXT
    stated = [each.max_total_sequence_length or policy.max_total_sequence_length for each in routes]
    usual = min(declared, max(_USUAL_ROLLOUT, policy.generation.max_new_tokens or 0))
    return Lengths(max(length or declared for length in stated), max(length or usual for length in stated))


def _beside_frozen_models(config: Config, routes: Sequence[RouteSettings], gpus: Gpus) -> Gpus:
    """The passes of a teacher or a reward model are about as large as a judge's."""
    for gpu, weight_bytes in _frozen_models(config, routes, gpus):
        gpus = gpus.without(gpu, weight_bytes + JUDGE_MEMORY)
    return gpus


def _frozen_models(config: Config, routes: Sequence[RouteSettings], gpus: Gpus) -> Iterator[tuple[torch.device, int]]:
    """Each local judge, teacher and reward model that is on a GPU, with the bytes of its weights."""
    judges = [each for each in config.judges.values() if each.calls_a_model and not each.is_policy]
    teachers = [each.teacher for each in routes]
    placed = [
        *{(str(judge.model), judge.device, "auto") for judge in judges if judge.base_url is None},
        *{each.placed(config.policy) for each in teachers if each and not each.base_url},
    ]
    for name, device, precision in placed:
        gpu = gpus.find(device)
        if gpu:
            dtype = torch.float32 if precision == "float32" else torch.bfloat16
            yield gpu, Footprint.of(load_skeleton(name), dtype).weight_bytes
    for model in {each.reward_model.unweighted for each in config.env.named.values() if each.reward_model}:
        gpu = gpus.find(model.device)
        if gpu:
            parameters = load_skeleton(model.model_name, AutoModelForSequenceClassification).num_parameters()
            yield gpu, parameters * getattr(torch, precision_of(model, gpu)).itemsize

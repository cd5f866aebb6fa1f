"""Shares the recipe's GPUs between the learner's ranks and vLLM's servers, as NeMo RL does."""

import math

from ramet.errors import ConfigError
from ramet.integrations.nemo_rl import learner
from ramet.integrations.nemo_rl.draft import Draft
from ramet.integrations.nemo_rl.table import RULES, Kind

_GENERATION = "policy.generation"
_VLLM = f"{_GENERATION}.vllm_cfg"
_COLOCATED = f"{_GENERATION}.colocated.enabled"
_RESOURCES = f"{_GENERATION}.colocated.resources"
_MESH = "policy.dtensor_v2_cfg"
_CLUSTER = ("cluster.num_nodes", "cluster.gpus_per_node")


def translate(draft: Draft) -> None:
    nodes, per_node = (draft.count(key, 1) for key in _CLUSTER)
    _limits(draft)
    for_learner = nodes * per_node - _sampler(draft, nodes, per_node)
    if for_learner < 1:
        raise ConfigError(f"{_RESOURCES}: leaves none of the cluster's {nodes * per_node} GPUs to the learner")
    _mesh(draft, for_learner)
    if nodes > 1:
        draft.derive("cluster.ray_address", "auto")


def _limits(draft: Draft) -> None:
    total, engine = "policy.max_total_sequence_length", f"{_VLLM}.max_model_len"
    lengths = [length for length in (draft.get(total), draft.get(engine)) if isinstance(length, int)]
    if len(lengths) == 2 or (lengths and draft.get(total) is None):
        draft.derive(total, min(lengths), total, engine)
    for key in (engine, f"{_GENERATION}.max_new_tokens", "data.max_input_seq_length"):
        value = draft.get(key)
        if value == draft.get(total) or (lengths and isinstance(value, int) and value >= min(lengths)):
            draft.needless(f"{total} is the limit", key)
    if draft.get(f"{_GENERATION}.top_k") in (0, -1):
        draft.switched_off(f"{_GENERATION}.top_k")
    for name in ("temperature", "top_p", "top_k"):
        if draft.get(f"{_GENERATION}.val_{name}") == draft.get(f"{_GENERATION}.{name}"):
            draft.needless("validation samples as training does", f"{_GENERATION}.val_{name}")
    draft.lose(f"{_GENERATION}.val_top_k", RULES[f"{_GENERATION}.val_top_k"].reason)


def _sampler(draft: Draft, nodes: int, per_node: int) -> int:
    """Returns the GPUs that the sampler keeps to itself."""
    key = f"{_GENERATION}.backend"
    backend = draft.get(key, "local")
    if backend in ("local", "hf"):
        draft.derive(key, "local", key)
        draft.needless("the engine is Ramet's own", _VLLM, f"{_GENERATION}.vllm_kwargs", f"{_GENERATION}.colocated")
        return 0
    if backend not in ("vllm", "vllm_http"):
        draft.lose(key, "vLLM samples in its place", Kind.MINOR)
    draft.derive(key, "vllm_http", key)
    colocated = bool(draft.get(_COLOCATED, backend != "vllm_http"))
    draft.derive(_COLOCATED, colocated, _COLOCATED)
    if colocated:
        draft.needless("the servers share the learner's GPUs", _RESOURCES)
        reason = "the learner stays on the GPUs that it shares, so the servers take half"
        draft.lose(f"{_VLLM}.gpu_memory_utilization", reason, Kind.MINOR)
        gpus = nodes * per_node
    else:
        each = draft.count(f"{_RESOURCES}.gpus_per_node", per_node if nodes > 1 else 1)
        gpus = draft.count(f"{_RESOURCES}.num_nodes", 1) * each
    width, experts = draft.count(f"{_VLLM}.tensor_parallel_size", 1), f"{_VLLM}.expert_parallel_size"
    draft.derive(f"{_VLLM}.replicas", max(1, gpus // width), _RESOURCES)
    if width > 1 and draft.get(experts) == width:
        draft.lose(experts, "a server splits each expert over the same GPUs", Kind.MINOR)
    draft.derive(f"{_VLLM}.ray_serve", nodes > 1)
    _flags(draft)
    return 0 if colocated else gpus


def _flags(draft: Draft) -> None:
    eager = f"{_VLLM}.enforce_eager"
    key = f"{_VLLM}.extra_cli_args"
    flags = draft.get(key, [])
    if draft.get(eager) and isinstance(flags, list):
        draft.derive(key, [*flags, "--enforce-eager"], key, eager)
    draft.switched_off(eager)


def _mesh(draft: Draft, gpus: int) -> None:
    section = learner.in_use(draft)
    infix = "_model" if section == learner.MEGATRON else ""
    tensor, expert = (f"{section}.{name}{infix}_parallel_size" for name in ("tensor", "expert"))
    context, offload, enabled = (f"{section}.{name}" for name in ("context_parallel_size", "cpu_offload", "enabled"))
    if gpus == 1 and not draft.get(offload):
        pipeline = f"{section}.pipeline{infix}_parallel_size"
        draft.needless("the learner has one GPU", tensor, expert, context, pipeline, offload, enabled, *_CLUSTER)
        return
    width = draft.count(tensor, 1)
    if gpus % width:
        raise ConfigError(f"{tensor}: is {width}, which does not divide the learner's {gpus} GPUs")
    asked = draft.count(context, 1)
    parts = math.gcd(asked, gpus // width)
    if parts != asked:
        draft.to_do.append(f"{context}: is {asked}, but the learner's {gpus} GPUs allow {parts}, which may not fit")
    draft.derive(f"{_MESH}.enabled", True, enabled)
    draft.derive(f"{_MESH}.data_parallel_size", gpus // width // parts, *_CLUSTER)
    draft.derive(f"{_MESH}.context_parallel_size", parts, context)
    draft.derive(f"{_MESH}.tensor_parallel_size", width, tensor)
    draft.derive(f"{_MESH}.expert_parallel_size", draft.count(expert, 1), expert)
    draft.derive(f"{_MESH}.cpu_offload", draft.get(offload, False), offload)

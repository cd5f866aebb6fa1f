"""Tiny mixtures of experts, and a plain reference for router replay that spells out each family's weights."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ramet.learner.routes import routes_between
from ramet.model.loading import set_up_replay
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.model.settings import ModelSettings
from ramet.records import RouteSpan
from support.models import ARCHITECTURES, END, SIZES, START, VOCABULARY, gradient, plain_logprobs

EXPERTS = 8

_COUNTS = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS)
_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_THREE_LAYERS = SIZES | {"num_hidden_layers": 3}
_GROUPED = _THREE_LAYERS | _GROUPS | {"first_k_dense_replace": 1}
_LATENT = _GROUPED | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


def _softmax(output, experts):
    return output[0], output[0].softmax(-1).gather(1, experts), experts


def _renormalised(output, experts):
    return output[0], output[0].gather(1, experts).softmax(-1), experts


def _sigmoid(output, experts):
    weights = output[0].gather(1, experts).sigmoid()
    return output[0], _GROUPS["routed_scaling_factor"] * weights / weights.sum(-1, keepdim=True), experts


def _dense_sigmoid(output, experts):
    return output[1].sigmoid() * torch.zeros_like(output[1]).scatter(1, experts, 1), output[1]


# The model's type, its sizes, and its router's output for given experts.
MIXTURES = {
    "qwen3-moe": ("qwen3_moe", _THREE_LAYERS | {"mlp_only_layers": [1]}, _softmax),
    "qwen3-next": (*ARCHITECTURES["qwen3-next"], _renormalised),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        ARCHITECTURES["qwen3.5"][1] | {"shared_expert_intermediate_size": 16},
        _renormalised,
    ),
    "mixtral": ("mixtral", SIZES, _renormalised),
    "gpt-oss": ("gpt_oss", SIZES | {"sliding_window": 5}, _renormalised),
    "nemotron-h": ("nemotron_h", ARCHITECTURES["nemotron-h"][1] | _GROUPS, _sigmoid),
    "deepseek-v3": ("deepseek_v3", _LATENT, _sigmoid),
    "glm": ("glm4_moe", _GROUPED | {"n_group": 1, "topk_group": 1}, _sigmoid),
    "llama4": ("llama4_text", SIZES | {"intermediate_size_mlp": 32, "num_experts_per_tok": 1}, _dense_sigmoid),
}
REFUSED = {
    "deepseek-v2": ("deepseek_v2", _LATENT | {"topk_method": "group_limited_greedy"}, None),
    "phi": ("phimoe", SIZES, None),
}


def tiny_mixture(family="qwen3-moe", **changes):
    model_type, sizes, _ = (MIXTURES | REFUSED)[family]
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END, "pad_token_id": END}
    common = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "initializer_range": 0.2}
    config = AutoConfig.for_model(model_type, **common | sizes | _COUNTS | tokens | changes)
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, buffer in module.named_buffers():
        if name.endswith("score_correction_bias"):
            buffer.normal_(std=0.3)
    return module


def replaying_policy(module, *, share=True, enabled=True, dtype=torch.float32, adapter=None):
    network = Network(module, share=share)
    set_up_replay(network, ModelSettings(model_name="tiny", router_replay={"enabled": enabled}))
    return Policy(network, dtype, adapter=adapter)


def inputs_of(turn):
    return (*turn.prompt_ids, *turn.token_ids)[:-1]


def routes_of(turn):
    return routes_between(turn, 0, len(inputs_of(turn)))


def with_random_routes(samples, routers):
    """Which depend only on a token's path, so that all agree on a shared node."""

    def at(path):
        scores = np.random.default_rng([len(path), *path]).random((len(routers.experts.layers), routers.experts.count))
        return scores.argsort()[:, : routers.top_k].astype(np.uint8)

    def routed(turn):
        tokens = inputs_of(turn)
        return replace(turn, routes=(RouteSpan(0, np.stack([at(tokens[: n + 1]) for n in range(len(tokens))])),))

    return [replace(sample, turns=tuple(map(routed, sample.turns))) for sample in samples]


def routers_in(module):
    return [layer for name, layer in module.named_modules() if name.endswith((".gate", ".router"))]


@contextmanager
def _hooked(module, hook):
    with ExitStack() as hooks:
        for number, router in enumerate(routers_in(module)):
            hooks.enter_context(router.register_forward_hook(lambda _, __, output, n=number: hook(n, output)))
        yield


def forced_logprobs(module, turn, family="qwen3-moe"):
    """One stock pass, in which each router's output is replaced. The last token's route does not matter."""
    routes = torch.from_numpy(routes_of(turn)).long()
    routes = torch.cat([routes, routes[-1:]])
    with _hooked(module, lambda number, output: MIXTURES[family][2](output, routes[:, number])):
        return plain_logprobs(module, turn.prompt_ids, turn.token_ids)


def forced_gradient(module, samples, family="qwen3-moe"):
    total = sum(sample.num_sampled for sample in samples)
    for sample in samples:
        for turn in sample.turns:
            (-sample.advantage * forced_logprobs(module, turn, family).sum() / total).backward()
    return gradient(module.parameters())


@torch.no_grad()
def stock_routes(module, turn):
    """Those of one stock pass, each sorted. The routers must return their experts last."""
    found = []
    with _hooked(module, lambda _, output: found.append(output[-1])):
        module(torch.tensor([inputs_of(turn)]))
    return np.sort(torch.stack(found, 1).numpy())

"""Adapters against vLLM's own argument parser, validator, name mapping and packing, on its models."""

import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
from peft.tuners.lora import LoraLayer
from transformers import AutoConfig, AutoModelForCausalLM

import support
from ramet import ConfigError
from ramet.engines.vllm.adapter import AdapterFormat
from ramet.model.loading import load_policy, load_skeleton, write_weights
from ramet.model.settings import LoraSettings, ModelSettings
from support.models import tiny_module
from support.vision import VISION, save_vision_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 260, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TEXT = {
    "llama": {},
    "qwen3_moe": EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4},
}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4], "partial_rotary_factor": 1.0}

USUAL = [("qwen3_moe", None), ("mixtral", None), ("qwen3_5", None), ("llama", ["q_proj", "lm_head", "embed_tokens"])]
OTHERS = [("qwen2_moe", None), ("qwen2_moe", ["down_proj"]), ("qwen2_moe", ["gate_proj", "up_proj"]), ("gpt_oss", None)]
OTHERS += [(name, None) for name in ("glm4_moe", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "mistral3", "gemma3")]


def save_model(model_type, folder):
    if model_type in VISION:
        changes = {"rope_parameters": ROTARY, "norm_topk_prob": True} if "qwen" in model_type else {}
        save_vision_model(model_type, folder, head_dim=32, **changes)
    else:
        config = AutoConfig.for_model(model_type, **SIZES, **TEXT[model_type])
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def written_adapter(model, targets, folder, dim=8):
    """As training leaves it, with what `peft` says that each layer adds to its weights."""
    settings = ModelSettings(model_name=str(model), device="cpu", lora=LoraSettings(dim=dim, target_modules=targets))
    policy = load_policy(settings, str(model), trainable=True)
    torch.manual_seed(0)
    for weight in policy.masters.values():
        weight.data.normal_()
    write_weights(policy, folder)
    policy.close()
    layers = {name: each for name, each in policy.network.module.named_modules() if isinstance(each, LoraLayer)}
    return {name: layer.get_delta_weight("default").detach() for name, layer in layers.items()}


def place(name):
    """A block of a layer, or the head, or the embedding, whatever the model calls those."""
    number = re.search(r"layers\.(\d+)\.", name)
    return (number[1], "attn" in name, ".experts" in name) if number else "embed_tokens" in name


def by_expert(deltas):
    """Layer after layer: every gate matrix, every up matrix, every down matrix."""
    experts = sorted((name for name in deltas if ".experts" in name), key=lambda name: (place(name), -len(name)))
    parts = [part for name in experts for part in deltas[name].chunk(2 if deltas[name].shape[-1] == 64 else 1, dim=1)]
    return [float(matrix.square().sum()) for part in parts for matrix in part]


@pytest.mark.slow
@pytest.mark.peer("RAMET_VLLM_VENV")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("cases", [USUAL, pytest.param(OTHERS, marks=pytest.mark.thorough)], ids=["usual", "others"])
def test_vllm_adds_to_each_layer_what_peft_does(tmp_path, cases):
    jobs, expected = [], []
    for number, (model_type, targets) in enumerate(cases):
        model, adapter = tmp_path / f"model{number}", tmp_path / f"adapter{number}"
        save_model(model_type, model)
        expected.append(written_adapter(model, targets, adapter))
        form = AdapterFormat(load_skeleton(str(model)), adapter)
        form.convert(adapter)
        jobs.append({"model": str(model), "adapter": str(adapter), "flags": form.flags(), "fused": form.has_experts})
    path = tmp_path / "jobs.json"
    path.write_text(json.dumps(jobs))
    python, script = (
        Path(os.environ["RAMET_VLLM_VENV"], "bin", "python"),
        Path(support.__file__).with_name("vllm_adapters.py"),
    )
    quiet = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([python, "-P", script, path], env=os.environ | quiet, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]

    for case, deltas, served in zip(cases, expected, json.loads(path.read_text()), strict=True):
        wanted, found = Counter(), Counter()
        for name, delta in deltas.items():
            wanted[place(name)] += float(delta.square().sum())
        for name, norms in served.items():
            found[place(name)] += sum(norms)
        assert +found == pytest.approx(wanted, rel=1e-4), case
        experts = [norm for name, norms in served.items() if ".experts" in name for norm in norms if norm]
        assert experts == pytest.approx(by_expert(deltas), rel=1e-4), case


def test_a_rank_that_vllm_cannot_serve_is_refused(tmp_path):
    tiny_module("qwen3-moe").save_pretrained(tmp_path / "model")
    written_adapter(tmp_path / "model", None, tmp_path / "adapter", dim=300)
    with pytest.raises(ConfigError, match=r"policy.lora.dim: .* rank of 600, .* at most 512 \(fused experts"):
        AdapterFormat(load_skeleton(str(tmp_path / "model")), tmp_path / "adapter")

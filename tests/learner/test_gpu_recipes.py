"""The GPU recipes, on models of the real shapes that have no weights."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

from ramet.commands.app import app
from ramet.config.load import RECIPES, read_config
from ramet.learner.sharded.mesh import check_fit
from ramet.model.loading import load_skeleton
from support.models import tiny_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.peer("RAMET_TRL_VENV")]


class Model(NamedTuple):
    billions: float
    """Of parameters, as its makers count them. That catches a mistyped size."""
    template: str
    config: dict
    gpu_gb: int = 80


def decoder(hidden, layers, heads, kv_heads, head_dim, vocabulary, **others):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary, "head_dim": head_dim}
    return (
        sizes
        | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 32768}
        | others
    )


def qwen3(*sizes, **others):
    return {"model_type": "qwen3"} | decoder(*sizes, 128, 151_936, **others)


QWEN3_5 = {
    "model_type": "qwen3_5",
    "text_config": decoder(4096, 32, 16, 4, 256, 248_320, intermediate_size=12288, linear_num_value_heads=32),
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096},
}
NEMOTRON = decoder(2688, 52, 32, 2, 128, 131_072, model_type="nemotron_h")
NEMOTRON |= {"hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME"}
NEMOTRON |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "chunk_size": 128}
NEMOTRON |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 3712}
GPT_OSS = decoder(2880, 24, 64, 8, 64, 201_088, model_type="gpt_oss", intermediate_size=2880, num_local_experts=32)
GPT_OSS |= {"num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 768}
MODELS = {
    "qwen3-0.6b": Model(0.6, "qwen3", qwen3(1024, 28, 16, 8, intermediate_size=3072, tie_word_embeddings=True), 40),
    "qwen3-4b": Model(4.0, "qwen3", qwen3(2560, 36, 32, 8, intermediate_size=9728, tie_word_embeddings=True)),
    "qwen3-30b-a3b": Model(30.5, "qwen3", qwen3(2048, 48, 32, 4, **EXPERTS)),
    "qwen3.5-9b": Model(9.4, "qwen3_5_think", QWEN3_5),
    "nemotron-3-nano": Model(31.6, "nemotron_3_nano", NEMOTRON),
    "gpt-oss-20b": Model(20.9, "gptoss", GPT_OSS),
}
GPU_RECIPES = [path.parent.name for path in sorted(RECIPES.glob("*/config.yaml")) if "GPU" in path.read_text()]


@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_a_recipe_suits_its_model_and_fits_its_gpus(recipe, tmp_path, monkeypatch):
    model, (config, problems) = MODELS[recipe], read_config(recipe, [], "train")
    AutoConfig.for_model(**model.config).save_pretrained(tmp_path)
    module = load_skeleton(str(tmp_path))
    check_fit(module, config.policy.dtensor_v2_cfg)
    assert not problems and round(module.num_parameters() / 1e9, 1) == model.billions

    (template,) = Path(os.environ["RAMET_TRL_VENV"]).glob(f"lib/*/*/trl/chat_templates/{model.template}.jinja")
    tokenizer = tiny_tokenizer(template.read_text())
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>", tokenizer.chat_template))), special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr("ramet.commands.app.keep_freed_memory", lambda: None)
    options = ["--static", "--gpu-memory", str(model.gpu_gb), f"policy.model_name={tmp_path}"]
    result = CliRunner().invoke(app, ["check", recipe, *options])
    assert result.exit_code == 0, result.output
    (longest,) = re.findall(r"A rollout may have ([\d,]+) tokens", " ".join(result.output.split()))
    assert int(longest.replace(",", "")) >= config.policy.max_total_sequence_length

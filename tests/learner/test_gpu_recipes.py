"""The GPU recipes, on models of the real shapes that have no weights."""

import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from ramet.config.load import read_config
from ramet.learner.sharded.mesh import check_fit
from ramet.model.loading import load_skeleton

MANUAL = Path(__file__).parents[2] / "docs" / "sharding.md"
NAMES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
SHAPES = {
    "qwen3-0.6b": ("qwen3", (1024, 28, 16, 8, True), {"intermediate_size": 3072}),
    "qwen3-4b": ("qwen3", (2560, 36, 32, 8, True), {"intermediate_size": 9728}),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 48, 32, 4, False), {"num_experts": 128, "moe_intermediate_size": 768}),
}


@pytest.mark.parametrize("recipe", SHAPES)
def test_the_mesh_fits_the_model_and_the_manual_has_its_state(recipe, tmp_path):
    config, problems = read_config(recipe, [], "train")
    kind, sizes, others = SHAPES[recipe]
    shape = dict(zip(NAMES, sizes, strict=True)) | others
    AutoConfig.for_model(kind, vocab_size=151936, head_dim=128, **shape).save_pretrained(tmp_path)
    module, mesh = load_skeleton(str(tmp_path)), config.policy.dtensor_v2_cfg
    check_fit(module, mesh)
    assert not problems and all(weight.is_meta for weight in module.parameters())

    state_gib = module.num_parameters() * (16 if mesh.enabled else 18) / mesh.world_size / 2**30
    (row,) = re.findall(rf"^\| `{recipe}` \|[^|]*\|(.*)\|$", MANUAL.read_text(), re.M)
    state, *rest, total = map(float, row.split("|"))
    assert state == round(state_gib, 1) and total == round(state + sum(rest))

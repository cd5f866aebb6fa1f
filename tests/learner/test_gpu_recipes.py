"""The GPU recipes, on models of the real shapes that have no weights."""

import re
from pathlib import Path

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

from ramet.commands.app import app
from ramet.config.load import read_config
from ramet.learner.sharded.mesh import check_fit
from ramet.model.loading import load_skeleton
from support.models import tiny_tokenizer

MANUAL = Path(__file__).parents[2] / "docs" / "distributed-learner.md"
NAMES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
SHAPES = {
    "qwen3-0.6b": ("qwen3", (1024, 28, 16, 8, True), {"intermediate_size": 3072}),
    "qwen3-4b": ("qwen3", (2560, 36, 32, 8, True), {"intermediate_size": 9728}),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 48, 32, 4, False), {"num_experts": 128, "moe_intermediate_size": 768}),
}


@pytest.mark.parametrize("recipe", SHAPES)
def test_the_mesh_fits_the_model_and_the_manual_has_its_plan(recipe, tmp_path, monkeypatch):
    config, problems = read_config(recipe, [], "train")
    kind, sizes, others = SHAPES[recipe]
    shape = dict(zip(NAMES, sizes, strict=True)) | others
    AutoConfig.for_model(kind, vocab_size=151936, head_dim=128, **shape).save_pretrained(tmp_path)
    module, mesh = load_skeleton(str(tmp_path)), config.policy.dtensor_v2_cfg
    check_fit(module, mesh)
    assert not problems and all(weight.is_meta for weight in module.parameters())

    tiny_tokenizer().save_pretrained(tmp_path)
    (row,) = re.findall(rf"^\| `{recipe}` \| \d+ of (\d+) GB[^|]*\|(.*)\|$", MANUAL.read_text(), re.M)
    arguments = ["check", recipe, "--static", "--gpu-memory", row[0], f"policy.model_name={tmp_path}"]
    monkeypatch.setattr("ramet.commands.app.keep_freed_memory", lambda: None)
    plan = CliRunner().invoke(app, arguments).output.partition("On a GPU")[2]
    assert re.findall(r"\d+\.\d", plan)[:4] == row[1].replace("|", " ").split()

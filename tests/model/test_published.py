"""Checkpoints in the forms in which their makers publish them, at toy size."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ramet import ConfigError
from ramet.model import buckets, layout, lora, mxfp4
from ramet.model.loading import load_module, load_skeleton, save_configs, save_module
from ramet.model.settings import LoraSettings
from ramet.model.stored import Stored
from support.models import tiny_module
from support.published import PUBLISHED


def in_shards(folder):
    """A skeleton that is filled as two ranks would, each with half of every tensor."""
    module = load_skeleton(str(folder))
    reader = layout.CheckpointReader(module, mxfp4.Unpacked(Stored(folder, "model")), "model")
    halves = slice(0, 1), slice(1, None)
    state = {name: torch.cat([reader.read(name, (half,)) for half in halves]).float() for name in module.state_dict()}
    module.load_state_dict(state, assign=True)
    return module


@pytest.mark.slow
@pytest.mark.parametrize("family", PUBLISHED)
def test_a_checkpoint_loads_alike_whole_and_in_shards_and_is_sent_as_it_is_saved(family, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 9000)
    source = PUBLISHED[family](tmp_path / "published")
    whole, sharded = load_module(str(tmp_path / "published"), torch.float32), in_shards(tmp_path / "published")
    torch.testing.assert_close(whole.state_dict(), source.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(sharded.state_dict(), source.state_dict(), rtol=0, atol=0)

    save_module(whole, tmp_path / "whole")
    save_configs(sharded, tmp_path / "sharded", torch.float32)
    saved = load_file(tmp_path / "whole" / "model.safetensors")
    for name, module in {"whole": whole, "sharded": sharded}.items():
        assert "quantization_config" not in json.loads((tmp_path / name / "config.json").read_text())
        sent = {}
        for bucket in buckets.cut(module, torch.bfloat16):
            weights = [(each, module.state_dict()[each]) for each in bucket.weights]
            pieces = buckets.pack(module, bucket, weights, "cpu").split([each.nbytes for each in bucket.tensors])
            for (key, dtype, shape), piece in zip(bucket.tensors, pieces, strict=True):
                sent[key] = piece.view(getattr(torch, dtype)).view(shape)
        # A router's bias is no parameter, and rounding it would change the routes.
        expected = {key: each if key.endswith("correction_bias") else each.bfloat16() for key, each in saved.items()}
        torch.testing.assert_close(sent, expected, rtol=0, atol=0)


def test_a_packed_tensor_without_its_scales_is_an_error(tmp_path):
    PUBLISHED["gpt-oss"](tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"lacks 1 weights, such as model.layers.1.mlp.experts.down_proj"):
        in_shards(tmp_path)


def test_a_default_adapter_leaves_out_the_layer_that_mambas_kernel_reads_itself():
    adapter = lora.new_adapter(tiny_module("nemotron-h"), LoraSettings(), "base")
    adapted = {name.rpartition(".")[2] for name in adapter.base_model.targeted_module_names}
    assert {"in_proj", "q_proj", "o_proj"} <= adapted and "out_proj" not in adapted

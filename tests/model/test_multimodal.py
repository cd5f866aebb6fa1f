"""Vision-language checkpoints, in the forms that they are published in."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import ramet
from ramet import ConfigError
from ramet.model import layout
from ramet.model.footprint import Footprint
from ramet.model.loading import load_module, load_skeleton, load_tokenizer
from ramet.model.settings import LoraSettings
from support.exports import class_of
from support.models import TEMPLATE
from support.vision import save_vision_model


def test_ranks_read_and_write_the_names_that_the_checkpoint_has(tmp_path):
    save_vision_model("gemma3", tmp_path)
    # Gemma 3 was published when its tower had one more level.
    stored = {
        name.replace("vision_tower.", "vision_tower.vision_model."): weight
        for name, weight in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    skeleton, whole = load_skeleton(str(tmp_path)), load_module(str(tmp_path), torch.float32)
    reader = layout.CheckpointReader(skeleton, stored, "gemma")
    assert all(torch.equal(reader.read(name, ()), weight) for name, weight in whole.state_dict().items())
    for module in (skeleton, whole):
        assert dict(layout.published(module, whole.named_parameters())).keys() == stored.keys()


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    save_vision_model("mistral3", tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert load_tokenizer(str(tmp_path)).chat_template == TEMPLATE


def test_a_text_model_that_was_saved_alone_stays_one(project):
    save_vision_model("qwen3_5", project.path / "model")
    text_model = AutoModelForCausalLM.from_pretrained("model")
    config = json.loads((project.path / "model/config.json").read_text())
    text_model.save_pretrained("model")
    (project.path / "model/config.json").write_text(json.dumps(config | {"architectures": ["Qwen3_5ForCausalLM"]}))
    ramet.export(project.train("policy.model_name=model", "grpo.max_num_steps=1").path, "out")
    assert class_of(project.path / "out") is type(text_model)


def test_a_tower_takes_no_activations_and_no_adapter(project):
    save_vision_model("qwen3_5", project.path / "model")
    whole, text = (
        Footprint.of(module, torch.bfloat16, LoraSettings())
        for module in (load_skeleton("model"), AutoModelForCausalLM.from_pretrained("model"))
    )
    assert (whole.layer_bytes, whole.trained_parameters) == (text.layer_bytes, text.trained_parameters)
    assert whole.parameters > text.parameters
    with pytest.raises(ConfigError, match="no layer called 'linear_fc1'"):
        project.train("policy.model_name=model", "policy.lora.target_modules=[q_proj, linear_fc1]")

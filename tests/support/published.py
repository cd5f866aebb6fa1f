"""Tiny checkpoints with the files of real ones. Each function writes one, and returns the module that it holds."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from support.models import shaken, tiny_module, tiny_tokenizer
from support.vision import save_vision_model

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _write(folder, module, tensors, **config):
    """A value of None takes a key out of the config."""
    module.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    merged = json.loads((folder / "config.json").read_text()) | config
    kept = {key: value for key, value in merged.items() if key not in config or value is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return module


def gpt_oss(folder, **changes):
    """Its experts are in MXFP4: four bits for a value, and a power of two for each 32 inputs."""
    module = shaken(tiny_module("gpt-oss", **{"hidden_size": 64, "intermediate_size": 32} | changes))
    tensors = module.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = tensors.pop(name)
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        values = _FP4[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** exponents[..., None]
        weight.copy_(values.flatten(2).mT)
        tensors[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{name}_scales"] = (exponents + 127).byte()
    whole = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _write(
        folder, module, tensors, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": whole}
    )


def nemotron_h(folder, pattern="ME*M-", **changes):
    """Its body is `backbone`, each expert has its own tensors, and the layers are a pattern of letters."""
    kinds = [{"M": "linear_attention", "E": "moe", "*": "full_attention", "-": "mlp"}[letter] for letter in pattern]
    module, tensors = shaken(tiny_module("nemotron-h", layers_block_type=kinds, **changes)), {}
    for key, weight in module.state_dict().items():
        name = key.replace("model.", "backbone.")
        if name.endswith("correction_bias"):
            weight.uniform_(-0.1, 0.1)
        if ".experts." in name:
            block, _, matrix = name.rpartition(".")
            tensors |= {f"{block}.{number}.{matrix}.weight": each.clone() for number, each in enumerate(weight)}
        else:
            tensors[name] = weight
    remote_code = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
    layers = {"layers_block_type": None, "hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    return _write(folder, module, tensors, auto_map=remote_code, **layers)


def qwen3_5(folder, model_type="qwen3_5", **changes):
    """It has a vision tower, and an MTP layer. Its experts are stacked, but not that layer's."""
    save_vision_model(model_type, folder, **changes)
    module = AutoModelForImageTextToText.from_pretrained(folder)
    tensors = {
        name: each.clone() for name, each in module.state_dict().items() if name not in module.all_tied_weights_keys
    }
    extra = {"mtp.fc.weight": torch.ones(32, 64), "mtp.layers.0.mlp.experts.0.down_proj.weight": torch.ones(32, 12)}
    return _write(folder, module, tensors | extra)


PUBLISHED = {
    "gpt-oss": gpt_oss,
    "nemotron-h": nemotron_h,
    "qwen3.5": qwen3_5,
    "qwen3.5-moe": lambda folder: qwen3_5(folder, "qwen3_5_moe"),
}

"""A `long-prompt` step of hybrids and of a dense model, each of about 100M random parameters. See docs/speed.md."""

import argparse
import tempfile
from pathlib import Path

import torch
from runs import MODEL, train, workload
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

# Published models' proportions and sizes of heads and states, at a width of 512.
_COMMON = {"hidden_size": 512, "vocab_size": 49152, "max_position_embeddings": 4096, "tie_word_embeddings": True}
SHAPES = {
    "qwen3": {"num_hidden_layers": 19, "intermediate_size": 1536}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128},
    "qwen3_5_text": {"num_hidden_layers": 15, "intermediate_size": 1792}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
    | {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "nemotron_h": {"hybrid_override_pattern": "M-M-M-M*-" * 2 + "M-M-M-M*-M-", "intermediate_size": 2688}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128}
    | {"mamba_num_heads": 16, "mamba_head_dim": 64, "n_groups": 1},
    "lfm2": {"num_hidden_layers": 18, "intermediate_size": 2304, "block_auto_adjust_ff_dim": False}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "layer_types": ["conv", "conv", "full_attention"] * 6},
}


def write_model(kind: str, folder: Path) -> int:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_COMMON | SHAPES[kind] | tokens))
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return module.num_parameters()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES), help="the first is the peer")
    parser.add_argument("overrides", nargs="*", help="such as policy.share_prefixes=false")
    options = parser.parse_args()
    print("| Model | Parameters | Step | Time, over the first's |", "|---" * 4 + "|", sep="\n")
    seconds = []
    for kind in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch, "model")
            parameters = write_model(kind, model)
            run = train(Path(scratch, kind), *workload("long-prompt"), f"policy.model_name={model}", *options.overrides)
            seconds.append(run.median("seconds"))
            print(f"| `{kind}` | {parameters / 1e6:.0f}M | {run} | {seconds[-1] / seconds[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()

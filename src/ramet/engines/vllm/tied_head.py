"""vLLM's CPU build computes with a packed copy of the output head, which a reload renews only if it is given a head."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

_FILE = "head.safetensors"
_HEADS = {
    "model.embed_tokens.weight": "lm_head.weight",
    "model.language_model.embed_tokens.weight": "lm_head.weight",
    "language_model.model.embed_tokens.weight": "language_model.lm_head.weight",
}
"""The head's name by the embedding's: in a text model, and in the two layouts of a vision-language model."""


def spell_out_head(folder: Path) -> None:
    """Add the head to a model that was saved without one, because it is tied to the embedding."""
    homes: dict[str, Path] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            homes |= dict.fromkeys(file.keys(), path)
    embedding = next((name for name in _HEADS if name in homes), None)
    if embedding is None or _HEADS[embedding] in homes:
        return
    with safe_open(homes[embedding], "pt") as file:
        save_file({_HEADS[embedding]: file.get_tensor(embedding)}, folder / _FILE, {"format": "pt"})
    path = folder / "model.safetensors.index.json"
    if path.exists():
        index = json.loads(path.read_text(encoding="utf-8"))
        index["weight_map"][_HEADS[embedding]] = _FILE
        path.write_text(json.dumps(index), encoding="utf-8")

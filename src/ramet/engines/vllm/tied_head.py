"""vLLM's CPU build computes with a packed copy of the output head, which a reload renews only if it is given a head."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

_HEAD, _EMBEDDING, _FILE = "lm_head.weight", "model.embed_tokens.weight", "head.safetensors"


def spell_out_head(folder: Path) -> None:
    """Add the head to a model that was saved without one, because it is tied to the embedding."""
    homes: dict[str, Path] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            homes |= dict.fromkeys(file.keys(), path)
    if _HEAD in homes or _EMBEDDING not in homes:
        return
    with safe_open(homes[_EMBEDDING], "pt") as file:
        save_file({_HEAD: file.get_tensor(_EMBEDDING)}, folder / _FILE, {"format": "pt"})
    if (path := folder / "model.safetensors.index.json").exists():
        index = json.loads(path.read_text(encoding="utf-8"))
        index["weight_map"][_HEAD] = _FILE
        path.write_text(json.dumps(index), encoding="utf-8")

"""A conversion's config as YAML, with a comment on each value that only keeps NeMo RL's behaviour."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ramet.integrations.nemo_rl.conversion import Conversion
from ramet.integrations.nemo_rl.draft import Key
from ramet.settings import map_leaves

_FIRST = ("run_dir", "seed", "policy", "data", "env", "shaping", "grpo", "loss_fn")
_SHORT_LIST = 70


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.Node:
        # OmegaConf reads 1e5 as a number, though YAML does not.
        is_quoted = "\n" in text or re.match(r"[-+.]?\d", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if is_quoted else None)

    def represent_items(self, items: list[Any]) -> yaml.Node:
        is_short = len(str(items)) < _SHORT_LIST and not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def as_yaml(conversion: Conversion, folder: Path | None) -> str:
    """Paths within the folder of the new file are written relative to it."""
    config = map_leaves(conversion.config, lambda leaf: _written(leaf, folder) if isinstance(leaf, Path) else leaf)
    names = dict.fromkeys(name for name in (*_FIRST, *config) if name in config)
    text = "\n".join(
        yaml.dump({name: config[name]}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
        for name in names
    )
    lines = text.split("\n")
    for key, number in _lines_of(yaml.compose(text), ()):
        if key in conversion.pins:
            lines[number] += f"  # {conversion.pins[key]}"
    return "\n".join(lines)


def _written(path: Path, folder: Path | None) -> str:
    path = Path(os.path.normpath(path))
    return str(path.relative_to(folder) if folder and path.is_relative_to(folder) else path)


def _lines_of(node: yaml.Node | None, key: Key) -> Iterator[tuple[Key, int]]:
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield (*key, name.value), name.start_mark.line
            yield from _lines_of(value, (*key, name.value))

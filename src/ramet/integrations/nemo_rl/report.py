"""A conversion's account in words: first what may change what is learned, and last what has stayed as it was."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator

from ramet.integrations.nemo_rl.conversion import Conversion
from ramet.integrations.nemo_rl.draft import Fate, Key, dotted, is_within
from ramet.integrations.nemo_rl.table import Kind
from ramet.redaction import is_secret

_WIDTH = 120


def report(conversion: Conversion) -> str:
    same = [key for key in conversion.given if conversion.fates[key].target == key]
    sections = {
        "Not carried over, which may change what is learned": _by_reason(conversion, Kind.LOST),
        "Left to do before training": conversion.to_do,
        "Different from NeMo RL, whatever the settings": conversion.differences,
        "Not carried over, which should bear only on speed, memory or logs": _by_reason(conversion, Kind.MINOR),
        "Moved": _moves(conversion),
        "Not needed": _by_reason(conversion, Kind.NEEDLESS),
        "Carried over, and written unless it is the default": _by_section(same),
    }
    parts = ["\n".join([f"{title}:", *map(_item, lines)]) for title, lines in sections.items() if lines]
    return "\n\n".join([*parts, _summary(conversion)])


def _item(line: str) -> str:
    return textwrap.fill(
        line, _WIDTH, initial_indent="  - ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def _summary(conversion: Conversion) -> str:
    carried = sum(bool(fate.target) for fate in conversion.fates.values())
    kinds = [fate.kind for fate in conversion.fates.values()]
    lost = kinds.count(Kind.LOST)
    dropped = lost + kinds.count(Kind.LACKING) + kinds.count(Kind.MINOR)
    return (
        f"Of {len(kinds)} keys, {carried} are carried over, {kinds.count(Kind.NEEDLESS)} are not needed, and "
        f"{dropped} are not carried over, of which {lost} may change what is learned. "
        f"Left to do: {len(conversion.to_do) or 'nothing'}."
    )


def _grouped(conversion: Conversion, label: Callable[[Key, Fate], str]) -> dict[str, list[Key]]:
    groups = defaultdict(list)
    for key in conversion.given:
        groups[label(key, conversion.fates[key])].append(key)
    return {name: keys for name, keys in groups.items() if name}


def _by_reason(conversion: Conversion, kind: Kind) -> list[str]:
    groups = _grouped(conversion, lambda _, fate: fate.reason if fate.kind is kind else "")
    names = _names if kind is Kind.NEEDLESS else _with_values
    return [f"{', '.join(names(conversion, keys))}: {reason}" for reason, keys in groups.items()]


def _by_section(keys: list[Key]) -> list[str]:
    sections = defaultdict(list)
    for section, *rest in keys:
        sections[section].append(dotted(tuple(rest)))
    return [f"{section}: {', '.join(names)}" if any(names) else section for section, names in sections.items()]


def _moves(conversion: Conversion) -> list[str]:
    groups = _grouped(conversion, _destination)
    return [f"{', '.join(_names(conversion, keys))} -> {target}" for target, keys in groups.items()]


def _destination(key: Key, fate: Fate) -> str:
    """The section, for a key that keeps its name."""
    if fate.target in ((), key):
        return ""
    section = fate.target[:-1]
    return f"{dotted(section)}.*" if section and fate.target[-1] == key[-1] else dotted(fate.target)


def _names(conversion: Conversion, keys: list[Key]) -> Iterator[str]:
    """`section.*` stands for a section whose leaves are all among the keys."""
    others = conversion.given.keys() - keys
    shared = {key[:depth] for key in others for depth in range(len(key) + 1)}
    tops = dict.fromkeys(next(key[: n + 1] for n in range(len(key)) if key[: n + 1] not in shared) for key in keys)
    for top in tops:
        within = [key for key in keys if is_within(key, top)]
        yield f"{dotted(top)}.*" if len(within) > 1 else dotted(within[0])


def _with_values(conversion: Conversion, keys: list[Key]) -> Iterator[str]:
    """Any text could be a secret, so only switches and numbers are shown."""
    for key in keys:
        value = conversion.given[key]
        is_shown = isinstance(value, int | float) and not any(map(is_secret, key))
        yield f"{dotted(key)}={json.dumps(value)}" if is_shown else dotted(key)

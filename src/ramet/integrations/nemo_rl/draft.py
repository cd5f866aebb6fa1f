"""The config being built, with a record of what has become of each leaf of the recipe."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from pydantic.fields import FieldInfo

from ramet.errors import ConfigError, Problem
from ramet.integrations.nemo_rl.recipe import LOOPS, is_open
from ramet.integrations.nemo_rl.table import Kind

Key: TypeAlias = tuple[Any, ...]
"""A path, since the names in Gym's config may hold dots."""

_SOURCE_LISTS = (("data", "train"), ("data", "validation"))


@dataclass(frozen=True, slots=True)
class Schema:
    """What the converter is told about Ramet's config, which lies above it and cannot be imported."""

    fields: Mapping[str, FieldInfo]
    """Every dotted key, in the order of the config reference."""
    sections: Collection[str]
    """The keys that hold further keys."""
    problems: Callable[[dict[str, Any]], list[Problem]]
    """What `ramet train` would find wrong with a config."""


@dataclass(frozen=True, slots=True)
class Fate:
    """A key that is carried over has a target, and any other a reason."""

    kind: Kind
    target: Key = ()
    reason: str = ""


def as_key(key: str | Key) -> Key:
    return tuple(key.split(".")) if isinstance(key, str) else key


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def is_within(key: Key, section: str | Key) -> bool:
    return key[: len(as_key(section))] == as_key(section)


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """A list is one leaf, unless it holds data sources."""
    if isinstance(value, list) and key in _SOURCE_LISTS:
        value = dict(enumerate(value)) or value
    if value and isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, (*key, name))
    else:
        yield key, value


class Draft:
    """A leaf's first fate stands. `pins` are the keys that are set only because NeMo RL's default differs.

    `loop` is the section with the recipe's steps, and `template` the text that belongs in `template_file`.
    """

    def __init__(self, recipe: dict[str, Any], path: Path, schema: Schema, template_file: Path | None) -> None:
        self.loop = next(filter(recipe.get, LOOPS), "grpo")
        self.template_file = template_file
        self.template: str | None = None
        self.schema = schema
        self.given = dict(leaves(recipe))
        self.fates: dict[Key, Fate] = {}
        self.values: dict[Key, Any] = {}
        self.pins: dict[Key, str] = {}
        self.differences: list[str] = []
        self.to_do: list[str] = []
        self.holds_out = False
        self._recipe = recipe
        self._roots = [Path.cwd(), *path.resolve().parents]

    @property
    def validates(self) -> bool:
        return self.holds_out or self.has("data.validation")

    @property
    def uses_gym(self) -> bool:
        return bool(self.get("env.should_use_nemo_gym", self.get("env.nemo_gym")))

    @property
    def has_teacher(self) -> bool:
        return self.loop == "distillation" or self.get("grpo.adv_estimator.name") == "opd"

    @property
    def validation_repeats(self) -> Any:
        return self.get("grpo.val_num_generations_per_prompt", self.get("grpo.num_val_generations_per_prompt", 1))

    def get(self, key: str | Key, default: Any = None) -> Any:
        """The recipe's value, or the default where that is absent or null."""
        node: Any = self._recipe
        for part in as_key(key):
            if isinstance(node, list) and isinstance(part, int):
                node = node[part]
            else:
                node = node.get(part) if isinstance(node, dict) else None
        return default if node is None else node

    def number(self, key: str, default: float) -> float:
        """A value that the conversion computes with."""
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ConfigError(f"{key}: the conversion needs a number here; give one as {key}=...")
        return value

    def count(self, key: str, default: int) -> int:
        value = self.number(key, default)
        if not isinstance(value, int) or value < 1:
            raise ConfigError(f"{key}: should be a whole number from 1, not {value}")
        return value

    def pending(self, section: str | Key = ()) -> list[Key]:
        return [key for key in self.given if key not in self.fates and is_within(key, section)]

    def settle(self, section: str | Key, fate: Fate) -> None:
        self.fates |= dict.fromkeys(self.pending(section), fate)

    def needless(self, reason: str, *sections: str | Key) -> None:
        for section in sections:
            self.settle(section, Fate(Kind.NEEDLESS, reason=reason))

    def switched_off(self, *sections: str | Key) -> None:
        self.needless("it is switched off", *sections)

    def lose(self, section: str | Key, reason: str, kind: Kind = Kind.LOST) -> None:
        self.settle(section, Fate(kind, reason=reason))

    def derive(self, target: str | Key, value: Any, *sources: str | Key) -> None:
        self.values[as_key(target)] = value
        for source in sources:
            self.settle(source, Fate(Kind.DERIVED, as_key(target)))

    def pin(self, target: str, value: Any, reason: str) -> None:
        if as_key(target) not in self.values:
            self.values[as_key(target)] = value
            self.pins[as_key(target)] = reason

    def value(self, target: str, default: Any = None) -> Any:
        return self.values.get(as_key(target), default)

    def has(self, section: str) -> bool:
        return any(is_within(key, section) for key in self.values)

    def withdraw(self, section: str, fate: Fate) -> bool:
        """Take a target out of the config again, and say whether it was there."""
        gone = [key for key in self.values if f"{dotted(key)}.".startswith(f"{section}.")]
        for key in gone:
            del self.values[key]
            self.pins.pop(key, None)
        self.fates |= {key: fate for key, old in self.fates.items() if old.target in gone}
        return bool(gone)

    def found(self, name: Any) -> Path | None:
        """NeMo RL's paths are relative to where it is started, which is usually a folder above the recipe."""
        if not isinstance(name, str) or not name or is_open(name):
            return None
        try:
            candidates = [root / Path(name).expanduser() for root in self._roots]
            return next(filter(Path.exists, candidates), None)
        except (OSError, RuntimeError):
            return None

    def path(self, name: Any) -> Any:
        if not isinstance(name, str) or not name or name.startswith(("${", "???", "~")):
            return name
        return self.found(name) or Path.cwd() / name


def nested(values: dict[Key, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*sections, name), value in values.items():
        node = tree
        for section in sections:
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[name] = value
    return tree

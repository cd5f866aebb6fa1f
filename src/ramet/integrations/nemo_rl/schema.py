"""What the converter is told about Ramet's config, which lies above it and cannot be imported."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic.fields import FieldInfo

_CODES = {"unknown key": "unknown_key", "has no effect": "no_effect", "should": "wrong_value"}


class Problem(NamedTuple):
    key: str
    reason: str
    code: str

    @classmethod
    def parse(cls, problem: object) -> Self:
        """The only place in the converter that reads the text of a problem."""
        key, _, reason = str(problem).partition(": ")
        code = next((code for opening, code in _CODES.items() if reason.startswith(opening)), "")
        return cls(key, reason, code)

    def __str__(self) -> str:
        return f"{self.key}: {self.reason}" if self.reason else self.key


@dataclass(frozen=True, slots=True)
class Schema:
    fields: Mapping[str, FieldInfo]
    """Every dotted key, in the order of the config reference."""
    sections: Collection[str]
    """The keys that hold further keys."""
    validate: Callable[[dict[str, Any]], Iterable[object]]
    """Returns the problems that `ramet train` would find in a config."""

    def problems(self, config: dict[str, Any]) -> list[Problem]:
        return [Problem.parse(problem) for problem in self.validate(config)]

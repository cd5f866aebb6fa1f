"""The user's code that runs inside the loop. Whatever goes wrong in it ends the run, and names the hook and the row."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ramet.errors import ConfigError, RunError, describe
from ramet.runtime.references import Finder, blaming


class Hook:
    """`key` is the setting that names it. A class is built with `args`, and a function gets them in every call."""

    def __init__(self, key: str, reference: str, args: dict[str, Any]) -> None:
        self.key = key
        self.name = reference.rpartition(":")[2]
        with blaming(key, reference):
            found = Finder().find(reference)
            self.target = found(**args) if inspect.isclass(found) else found
            self._args = {} if inspect.isclass(found) else args

    def check_signature(self, parameter: str) -> None:
        try:
            inspect.signature(self.target).bind(None, **self._args)
        except TypeError as error:
            given = f" and the args {list(self._args)}" if self._args else ""
            raise ConfigError.at(
                self.key, f"{self.name} cannot be called with ({parameter}){given}: {error}"
            ) from error

    def __call__(self, argument: Any, place: str) -> Any:
        with self.calling(place):
            return self.target(argument, **self._args)

    @contextmanager
    def calling(self, place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.failure(place, f"raised {describe(error)}") from error

    def failure(self, place: str, what: str) -> RunError:
        """`place` is the row, as in `Task.place`."""
        return RunError(f"{place}: the hook {self.name} of {self.key} {what}")

"""The user's code that runs inside the loop. A fault in it ends the run, and names the hook and the row."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from ramet.errors import ConfigError, RunError, describe
from ramet.runtime.references import Finder, blaming
from ramet.settings import map_leaves


def as_plain(value: Any) -> Any:
    """With lists and Python's numbers in place of tuples, arrays and tensors."""
    return map_leaves(value, lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf)


class Hook:
    """`key` is the setting that names it. A class is built with `args`, and a function gets them in every call."""

    def __init__(self, key: str, reference: str, args: dict[str, Any]) -> None:
        self.key = key
        self.name = reference.rpartition(":")[2]
        with blaming(key, reference):
            found = Finder().find(reference)
            self.target: Any = found(**args) if inspect.isclass(found) else found
            self.args = {} if inspect.isclass(found) else args

    @classmethod
    def taking(cls, parameter: str, key: str, reference: str, args: dict[str, Any]) -> Self:
        """A hook that is called with one argument, which `parameter` names."""
        hook = cls(key, reference, args)
        if inspect.iscoroutinefunction(hook.target):
            raise ConfigError.at(key, f"{hook.name} is async, and a hook must be a plain function")
        try:
            inspect.signature(hook.target).bind(None, **hook.args)
        except TypeError as error:
            given = f" and the args {list(hook.args)}" if hook.args else ""
            raise ConfigError.at(key, f"{hook.name} cannot be called with ({parameter}){given}: {error}") from error
        return hook

    def __call__(self, argument: Any, place: str) -> Any:
        with self.calling(place):
            return self.target(argument, **self.args)

    @contextmanager
    def calling(self, place: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self.failure(place, f"raised {describe(error)}") from error

    def failure(self, place: str, what: str) -> RunError:
        """`place` is the row, as in `Task.place`."""
        return RunError(f"{place}: the hook {self.name} of {self.key} {what}")

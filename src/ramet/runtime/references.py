"""Finds the code that a config names, and says what is wrong with it."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ramet.errors import ConfigError, describe
from ramet.runtime.objects import held

BUILT_ALREADY = "is an instance, so args have no effect; give its class, or leave them out"


class LoadError(ConfigError):
    """Its message already names the setting and the code that failed to load."""


class Finder:
    """Runs each file once, however many names are taken from it."""

    def __init__(self) -> None:
        self._files: dict[str, ModuleType] = {}

    def find(self, reference: str) -> Any:
        given = held(reference)
        if given:
            return given.value
        source, _, name = reference.rpartition(":")
        if source.endswith(".py") and source not in self._files:
            self._files[source] = _run_file(Path(source))
        module = self._files.get(source) or importlib.import_module(source)
        if not hasattr(module, name):
            nearest = get_close_matches(name, [key for key in vars(module) if not key.startswith("_")], 1, 0)
            raise ConfigError("does not exist" + "".join(f"; the nearest name is {key}" for key in nearest))
        return getattr(module, name)

    def find_all(self, key: str, references: Iterable[str]) -> Iterator[Any]:
        for reference in references:
            with blaming(key, reference):
                found = self.find(reference)
            yield found

    def function(self, reference: str, expected: str, arguments: dict[str, Any]) -> Callable[..., Any]:
        """The function with its `args` bound. `expected` names the two parameters that it must take before them."""
        target = self.find(reference)
        if not callable(target):
            raise ConfigError(f"cannot be called, and should be a function of {expected}")
        try:
            inspect.signature(target).bind(None, None, **arguments)
        except TypeError as error:
            given = f" and the args {list(arguments)}" if arguments else ""
            raise ConfigError(f"cannot be called with {expected}{given}: {error}") from error
        return partial(target, **arguments)

    def strategy(self, reference: str, arguments: dict[str, Any]) -> Any:
        strategy = self.find(reference)
        if inspect.isclass(strategy) or not hasattr(strategy, "compare"):
            strategy = strategy(**arguments)
        elif arguments:
            raise ConfigError(BUILT_ALREADY)
        if not inspect.iscoroutinefunction(getattr(strategy, "compare", None)):
            raise ConfigError("should define `async def compare`")
        inspect.signature(strategy.compare).bind("conversation", "responses", "principle", "reference")
        return strategy


@contextmanager
def blaming(key: str, reference: str) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except ConfigError as error:
        raise LoadError(f"{key}: {reference} {error}") from error
    except (Exception, SystemExit) as error:
        source = reference.rpartition(":")[0]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        place = f" on line {lines[-1]}" if lines else ""
        raise LoadError(f"{key}: loading {reference} failed{place}: {describe(error)}") from error


def _run_file(path: Path) -> ModuleType:
    # Like a script, the file can import its neighbours. Unlike one, it cannot shadow an installed package.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem != "__main__" else None
    # Its own name, if that leads to it, lets the file's functions be pickled for a process pool.
    name = path.stem if found and found.origin == str(path) else f"_ramet_{abs(hash(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode would hide an edit that keeps the file's size and the second it was saved in.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module

"""`data.sampler`: the user's class that chooses the training rows.

Its state is copied after every call that succeeds, so there is a whole one to save however the run ends.
"""

import json
import logging
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from ramet.errors import ConfigError, RunError
from ramet.records import Row
from ramet.rewards.group import Group
from ramet.runtime.encoding import dumps, loads_reply
from ramet.runtime.hooks import Hook, as_plain

logger = logging.getLogger(__name__)

_METHODS = ("start", "next_rows", "observe", "state_dict", "load_state_dict")
_TRIAL_ROWS = 8


class Sampler:
    def __init__(self, hook: Hook, rows: Sequence[Row], seed: int) -> None:
        """Tries the class out, so that one which could not resume is refused before the run starts."""
        self._hook = hook
        self._size = len(rows)
        missing = [name for name in _METHODS if not callable(getattr(hook.target, name, None))]
        if missing:
            raise ConfigError.at(hook.key, f"{hook.name} should be a class that also has the methods {missing}")
        if hook.args:
            raise ConfigError.at("data.args", f"has no effect, as {hook.name} is built already; give its class")
        place, count = "At start-up", min(_TRIAL_ROWS, self._size)
        try:
            self._call(place, "start", rows, seed)
            self._keep_state(place)
            start, draws = self._state, []
            for _ in range(2):
                draws.append(self.choose(count, place))
                self._load(start, place)
            if draws[0] != draws[1]:
                raise hook.failure(place, "chose other rows from the same state, so state_dict leaves something out")
        except RunError as error:
            raise ConfigError(str(error)) from error

    def choose(self, count: int, place: str) -> list[int]:
        chosen = self._call(place, "next_rows", count)
        indices = list(chosen) if isinstance(chosen, range) else as_plain(chosen)
        is_whole = isinstance(indices, list) and len(indices) == count
        if not is_whole or not all(type(index) is int and 0 <= index < self._size for index in indices):
            expected = f"a list of {count} indices from 0 to {self._size - 1}"
            raise self._hook.failure(place, f"returned {reprlib.repr(indices)} from next_rows, not {expected}")
        self._keep_state(place)
        return list(indices)

    def observe(self, groups: Iterable[tuple[int, Group]]) -> None:
        place = "After a step"
        for index, group in groups:
            place = group.task.place
            self._call(place, "observe", index, group)
        self._keep_state(place)

    def state(self) -> dict[str, Any]:
        return {"name": self._hook.name, "state": json.loads(self._state)}

    def restore(self, saved: dict[str, Any] | None) -> None:
        if saved and saved["name"] == self._hook.name:
            self._load(dumps(saved["state"]), "On resuming")
        else:
            logger.warning("The checkpoint has no state of the sampler %s, which starts afresh.", self._hook.name)

    def _call(self, place: str, method: str, *arguments: Any) -> Any:
        with self._hook.calling(place):
            return getattr(self._hook.target, method)(*arguments)

    def _load(self, state: bytes, place: str) -> None:
        self._call(place, "load_state_dict", json.loads(state))
        self._state = state

    def _keep_state(self, place: str) -> None:
        state = self._call(place, "state_dict")
        with suppress(Exception):  # Such as from comparing with an array.
            encoded = dumps(state)
            if loads_reply(encoded) == state:
                self._state = encoded
                return
        raise self._hook.failure(
            place,
            f"has a state that JSON would not give back unchanged: {reprlib.repr(state)}. state_dict may return only "
            "dicts with text keys, lists, text, finite numbers, booleans and None",
        )

"""What travels between the run and its code host. None of it is of a user's class, which only the host has loaded."""

import io
import json
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, TypeAlias

from ramet.envs.scores import checked, one_each
from ramet.errors import RETRY_AFTER, NotScored, Relayed, causes, is_outage, own_traceback, retry_after_of, status_of
from ramet.records import Score

OWN_PYTHONPATH = "RAMET_OWN_PYTHONPATH"
"""The host starts with the run's whole `sys.path`, and then takes the run's `PYTHONPATH` back from this variable."""

Order: TypeAlias = Literal["call", "cancel", "reply", "forget"]
"""The kinds of message that the run sends."""
Kind: TypeAlias = Literal["running", "waiting", "ask", "withdraw", "done", "lost", "print", "log", "beat"]
"""The kinds of message that the run receives."""
Event: TypeAlias = tuple[Kind, Any]


@dataclass(frozen=True, slots=True)
class Limit:
    """The timeout of a call into the user's code."""

    name: str
    """The reference to that code in the config."""
    seconds: float
    setting: str = "timeout_s"

    @property
    def complaint(self) -> str:
        return f"{self.name} gave no result within its {self.setting} ({self.seconds:g} s)"


class Portable:
    """An error that is unpickled as itself if it is Ramet's own, and else as a `Relayed` that is judged alike."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Callable[..., BaseException], tuple[Any, ...], dict[str, str] | None]:
        error = self._error
        retry_after = retry_after_of(error)
        state = None if retry_after is None else {RETRY_AFTER: retry_after}
        if type(error).__module__.startswith("ramet.") and not isinstance(error, Relayed):
            with suppress(Exception):
                data = pickle.dumps(error)
                pickle.loads(data)  # A class whose `__init__` takes more than the message fails here.
                return pickle.loads, (data,), state
        status = next(filter(None, map(status_of, causes(error))), None)
        return _relayed, (type(error).__name__, str(error), is_outage(error), status, own_traceback(error)), state


def _relayed(name: str, message: str, is_lost: bool, status: int | None, traceback: str) -> Relayed:
    error = _class_named(name, is_lost)(message)
    error.status = status
    error.traceback = traceback
    error.add_note(f"It was raised at:\n{traceback}")
    return error


@cache
def _class_named(name: str, is_lost: bool) -> type[Relayed]:
    return type(name, (Relayed, ConnectionError) if is_lost else (Relayed,), {"__module__": "builtins"})


def unpacked(data: bytes) -> Any:
    """The result of a pickled pair of a result and an error, or else that error is raised."""
    result, error = pickle.loads(data)
    if error is not None:
        raise error
    return result


def plain(value: Any) -> Any:
    """A copy of built-in types alone. An object of another class becomes what would be saved of it."""
    data = io.BytesIO()
    _PlainPickler(data).dump(value)
    return pickle.loads(data.getvalue())


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Is not called for the built-in types, which therefore cost next to nothing."""
        if value is _itself:
            return NotImplemented
        if isinstance(value, Mapping):
            return _itself, (dict(value),)
        if isinstance(value, str):
            return _itself, (str.__str__(value),)
        return _itself, (_as_saved(value),)


def _as_saved(value: Any) -> Any:
    from ramet.runtime.encoding import dumps  # Imported late, as most runs never get here, and the host starts sooner.

    return json.loads(dumps(value))


def _itself(value: Any) -> Any:
    return value


@dataclass(frozen=True, slots=True)
class _Unusable:
    """Stands for a value that is not a reward. The run's own check then refuses it, for the same reason."""

    reason: str

    def __float__(self) -> float:
        raise NotScored(self.reason)


def portable_reward(result: Any) -> Score | Portable | _Unusable:
    if isinstance(result, BaseException):
        return Portable(result)
    try:
        score = checked(result)
    except NotScored as reason:
        return _Unusable(str(reason))
    return replace(score, details=_as_saved(score.details)) if score.details else score


def portable_rewards(results: Any, count: int) -> list[Any]:
    return list(map(portable_reward, one_each(results, count)))

"""Whose fault a failed tool call is, by one rule for every family of tools."""

import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from ramet.errors import UNAUTHORISED, Outage, causes, is_outage, is_transient, status_of

_REMEMBERED = 4096


@dataclass(slots=True)
class SuspectCalls:
    """The tool errors that the model was shown in one episode, and that may not have been its fault."""

    began: float = field(default_factory=time.monotonic)
    in_host: Outage | None = None
    """The verdict on the calls whose record is in the code host."""
    _outages: list[str] = field(default_factory=list)
    _pending: list[tuple[str, Callable[[], bool]]] = field(default_factory=list)

    def add_500(self, tool: str, is_models: Callable[[], bool]) -> None:
        """Whose fault it was is settled after the episode."""
        self._pending.append((tool, is_models))

    def add_outage(self, message: str) -> None:
        """For a library that shows the model every error."""
        self._outages.append(message)

    def outage(self) -> Outage | None:
        if self._outages:
            return Outage(self._outages[0])
        for tool, is_models in self._pending:
            if not is_models():
                return Outage(f"the tool {tool} met the status 500, and nothing shows that the call was at fault")
        return self.in_host


class ToolFaults:
    """Tells a bad call from an outage, for the tools of one environment.

    Bad arguments cause a 500, and so does a server in trouble. It is the model's fault only if the same call got it in
    an earlier episode, and another call of that tool has succeeded since that episode began.
    """

    def __init__(self) -> None:
        self._last_success: dict[str, float] = {}
        self._first_failures: dict[int, tuple[float, float]] = {}
        """For each call that has met a 500: when its episode began, and when it failed."""

    def succeeded(self, tool: str) -> None:
        self._last_success[tool] = time.monotonic()

    def shows_status(self, status: int, tool: str, arguments: Any, suspect_calls: SuspectCalls) -> bool:
        """Whether the model is shown this error. If not, the episode has met an outage."""
        if status != 500:
            return status not in UNAUTHORISED and not is_transient(status)
        key = hash((tool, repr(arguments)))
        earlier_began, failed = self._first_failures.setdefault(key, (suspect_calls.began, time.monotonic()))
        if len(self._first_failures) > _REMEMBERED:
            del self._first_failures[next(iter(self._first_failures))]
        suspect_calls.add_500(
            tool, lambda: failed < suspect_calls.began and self._last_success.get(tool, 0) > earlier_began
        )
        return True

    def shows_error(self, error: BaseException, tool: str, arguments: Any, suspect_calls: SuspectCalls) -> bool:
        return self.shows_status(status_for(error), tool, arguments, suspect_calls)


def status_for(error: BaseException) -> int:
    """The status that the tool has met, or the one that a server would answer this error with."""
    for cause in causes(error):
        if _is_own_bug(cause):
            return HTTPStatus.SERVICE_UNAVAILABLE
        status = status_of(cause)
        if status is not None:
            return status
    return HTTPStatus.SERVICE_UNAVAILABLE if is_outage(error) else HTTPStatus.BAD_REQUEST


def _is_own_bug(error: BaseException) -> bool:
    """An undefined name in a module's source, and not in code that a tool runs for the model."""
    is_undefined = isinstance(error, UnboundLocalError) or (isinstance(error, NameError) and error.name is not None)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not is_undefined or not frames:
        return False
    module = sys.modules.get(frames[-1].f_globals.get("__name__", ""))
    return getattr(module, "__file__", None) == frames[-1].f_code.co_filename

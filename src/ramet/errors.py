"""The errors that Ramet reports in words, without a traceback."""

import errno
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from ramet.redaction import hiding, masked_error

TRACEBACK = "traceback"
"""A key in the details of a rollout whose reward raised, hung or crashed, unless `on_error` says what to do."""
MISSED = "missed_request"
"""A key in the details of a rollout that `Missed` ended, which says how."""
REWARD_RAISED = "ramet_reward_raised"
"""How Ramet's own servers mark such a rollout. The traceback stays in their log."""

UNAUTHORISED = 401, 402, 403
"""Such a status says that a key or a quota has run out, and nothing about the call."""

_EXHAUSTED = errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE
ASKING_TO_WAIT = 429, 503
RETRY_AFTER = "ramet_retry_after"
"""The attribute that keeps the `Retry-After` header with an error from another process."""

# How `socket`, `http.client`, aiohttp and httpx say that a call was lost. By name, so that none has to be imported.
_LOST = {
    "gaierror",
    "IncompleteRead",
    "ClientConnectionError",
    "ClientPayloadError",
    "NetworkError",
    "RemoteProtocolError",
    "TimeoutException",
}


class RametError(Exception):
    """Base of the errors that Ramet raises on purpose."""


class Problem(str):
    """One thing that is wrong. Users get its text, and Ramet's own code reads only its fields."""

    key: str
    """The setting that it concerns, if that is known."""
    reason: str
    code: str | None
    """The name of the rule that is broken, for the rules on shards."""

    def __new__(cls, key: str, reason: str, code: str | None = None) -> Self:
        text = f"{key}: {reason}" if key else reason
        problem = super().__new__(cls, f"{text} [{code}]" if code else text)
        problem.key, problem.reason, problem.code = key, reason, code
        return problem

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.key, self.reason, self.code

    @classmethod
    def of(cls, value: object) -> "Problem":
        return value if isinstance(value, Problem) else cls("", str(value))

    def masked(self) -> "Problem":
        return Problem(masked_error(self.key), masked_error(self.reason), self.code)


class ConfigError(RametError):
    """The config, or a file that it names, is wrong. `problems` lists everything that was found."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*map(Problem.of, problems))

    @classmethod
    def at(cls, key: str, reason: str) -> Self:
        return cls(Problem(key, reason))

    @property
    def problems(self) -> tuple[Problem, ...]:
        return self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return str(self.problems[0])
        return "\n  - ".join([f"{len(self.problems)} problems:", *self.problems])


class Problems(list[Problem]):
    """Gathers problems, so that they are reported together."""

    def concern(self, key: str) -> bool:
        """Whether the section is wrong. Building it would then only cause further errors."""
        return any(f"{problem.key}.".startswith(f"{key}.") for problem in self)

    @contextmanager
    def collected(self, key: str = "") -> Iterator[None]:
        """Takes the problems of a `ConfigError` in the block. Those that have no key get this one."""
        try:
            yield
        except ConfigError as error:
            found = [Problem(each.key or key, each.reason, each.code) for each in error.problems]
            self.extend([problem for problem in found if problem not in self])


class RunError(RametError):
    """A run started and could not go on."""


class LearnerLost(RunError):
    """A rank of the learner is gone, and the weights in memory with it."""


class ShardConfigError(ConfigError, ValueError):
    """A sharded config is wrong. This is found before anything starts."""

    @property
    def codes(self) -> list[str]:
        """Of the rules that are broken, as the problems name them."""
        return [problem.code for problem in self.problems if problem.code]


class ShardSetupError(RunError, RuntimeError):
    """The instances of shards could not be placed or started."""

    @property
    def code(self) -> str | None:
        return Problem.of(self.args[0]).code


class BadInput(Exception):
    """A row or a request is wrong. Says how, but not where it is."""


class RequestFailed(Exception):
    """An HTTP request has failed. `status` is the reply's, if that is the reason."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unreachable(RequestFailed):
    """The request brought no usable reply, and may succeed later."""


class EpisodeOver(Exception):
    """A limit allows no further model call. That is the model's doing, so the episode is still scored."""


class OutOfContext(EpisodeOver):
    """The conversation leaves no room for another token."""


class NotScored(Exception):
    """A fault that is not the model's leaves a rollout without a reward. The message says all, without a traceback."""


class Outage(NotScored):
    """A fault of the infrastructure, which may pass. Any other is taken for a fault of the data."""


class Overdue(Outage):
    """An environment has run past its timeout."""


class Bystander(Outage):
    """Another rollout's code has ended the process that this one needed. That rollout is not played again."""


class Declined(NotScored):
    """The environment has decided not to score the rollout, so it is not asked again."""


class Runaway(Declined):
    """The user's code has computed past its deadline, or has crashed its process, and would only do so again."""


class Missed(Exception):
    """An agent has failed after a reply that was not what its request asked for. That is the model's fault."""


class RewardRaised(NotScored):
    """The code that scores an answer has raised. Only its author knows what that answer should earn."""

    def __init__(self, message: str, traceback: str) -> None:
        super().__init__(message)
        self.traceback = traceback


@contextmanager
def masking_errors(secrets: Iterable[str]) -> Iterator[None]:
    """Hide the secrets in the block, and in an error that leaves it, which is shown once they are forgotten."""
    with hiding(secrets):
        try:
            yield
        except RametError as error:
            error.args = tuple(Problem.of(each).masked() for each in error.args)
            raise


class Relayed(Exception):
    """Stands for an error of another process, whose class may not exist in this one. Its subclass has that name."""

    traceback = ""
    status: int | None = None


def error_of(fault: object, message: str, traceback: str | None = None) -> NotScored:
    """A rollout's failure in another process, from the class that it was given there."""
    if traceback:
        return RewardRaised(message, traceback)
    return {"infrastructure": Outage, "data": NotScored}.get(str(fault), Declined)(message)


def as_not_scored(error: RequestFailed) -> NotScored:
    """The fault of a rollout that needed one of Ramet's own requests."""
    return Outage(str(error)) if isinstance(error, Unreachable) else NotScored(str(error))


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and what led to it, up to one of Ramet's own. `raise ... from None` ends the chain."""
    cause: BaseException | None = error
    for _ in range(8):
        if cause is None:
            return
        yield cause
        if isinstance(cause, NotScored | BadInput | EpisodeOver):
            return
        cause = cause.__cause__ if cause.__suppress_context__ else cause.__context__


def status_of(error: BaseException) -> int | None:
    """The HTTP status, from where the common clients keep it."""
    for owner in (error, getattr(error, "response", None)):
        status = getattr(owner, "status_code", None) or getattr(owner, "status", None)
        if type(status) is int:
            return status
    return None


def retry_after_of(error: BaseException) -> str | None:
    """The `Retry-After` header, if the error or one of its causes holds a 429 or 503 reply."""
    # A tool's error comes wrapped in one of Ramet's own, at which `causes` ends.
    for cause in (*causes(error), *causes(error.__cause__ or error)):
        if RETRY_AFTER in vars(cause):
            return str(vars(cause)[RETRY_AFTER])
        if status_of(cause) in ASKING_TO_WAIT:
            headers = getattr(cause, "headers", None) or getattr(getattr(cause, "response", None), "headers", None)
            return str(headers.get("Retry-After", "")) if headers else ""
    return None


def is_outage(error: BaseException) -> bool:
    """Whether the infrastructure is at fault. The first cause that shows either way decides."""
    for cause in causes(error):
        is_lost = any(kind.__name__ in _LOST for kind in type(cause).__mro__)
        if is_lost or isinstance(cause, Outage | Unreachable | ConnectionError | TimeoutError):
            return True
        if isinstance(cause, OSError) and cause.errno in _EXHAUSTED:
            return True
        status = status_of(cause)
        if status is not None:
            return is_transient(status) or status in UNAUTHORISED
    return False


def own_traceback(error: BaseException) -> str:
    """Without the frames of Ramet's that lead to the user's code."""
    if isinstance(error, Relayed):
        return masked_error(error.traceback)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parent)]
    return masked_error("".join(traceback.format_list(own or frames))) + describe(error)


def is_transient(status: int) -> bool:
    """Whether the same HTTP request may succeed later."""
    return status >= 500 or status in (408, 429)


class Terminated(SystemExit):
    """SIGTERM or SIGHUP, raised once the run has wound up."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number
        super().__init__(self.status)


def describe(error: BaseException) -> str:
    """The error's type and message. Its secrets are masked now, as the text may be cut short later."""
    return f"{type(error).__name__}: {masked_error(str(error))}" if str(error) else type(error).__name__


def complaint(error: BaseException) -> str:
    """What is wrong with an input. `BadInput` says so in words, and any other error needs its type."""
    return masked_error(str(error)) if isinstance(error, BadInput) else describe(error)

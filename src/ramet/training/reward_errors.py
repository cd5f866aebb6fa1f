"""Stops a run whose reward function raises, hangs or crashes on too many answers.

Such rollouts are left out of the loss and of every figure, so a model could learn to make the function fail.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from ramet.errors import TRACEBACK, Runaway, RunError
from ramet.records import Completion, PromptGroupRecord, Task
from ramet.redaction import masked_error
from ramet.rollout.episode import Route

_WINDOW = 500
_MOST_SHARE, _FEWEST = 0.02, 3


class RewardErrors:
    def __init__(self) -> None:
        self._recent: defaultdict[str, deque[str | None]] = defaultdict(lambda: deque(maxlen=_WINDOW))
        """For each of an environment's latest rollouts, what went wrong with its reward."""
        self._suspects: set[str] = set()

    def observe(self, record: PromptGroupRecord) -> None:
        for completion in record.completions:
            report = _report(completion, record.task.place)
            self._recent[record.task.env].append(report)
            if report:
                self._suspects.add(record.task.env)

    def check(self) -> None:
        suspects, self._suspects = self._suspects, set()
        for name in sorted(suspects):
            recent = self._recent[name]
            reports = list(filter(None, recent))
            if len(reports) >= _FEWEST and len(reports) > _MOST_SHARE * len(recent):
                raise _stop(
                    name, f"hung, crashed or raised on {len(reports)} of its last {len(recent)} rollouts", reports[0]
                )


class Runaways:
    """Stops without waiting for the step's end where the case is clear, as each call costs a deadline or a restart."""

    def __init__(self, routes: Mapping[str, Route]) -> None:
        self._routes = routes
        self._calls: Counter[str] = Counter()
        self._runaways: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def observe(self, task: Task, answer: str, runaway: Runaway | None) -> None:
        name = task.env
        self._calls[name] += 1
        if runaway is None or self._routes[name].on_error is not None:
            return
        self._runaways[name] += 1
        first = self._first.setdefault(name, _described(task.place, masked_error(answer), str(runaway)))
        runaways, calls = self._runaways[name], self._calls[name]
        if runaways == calls >= _FEWEST or runaways > _MOST_SHARE * max(calls, _WINDOW):
            raise _stop(name, f"hung or crashed in {runaways} of its {calls} calls", first)


def _stop(name: str, finding: str, first: str) -> RunError:
    return RunError(
        f"the reward of the environment {name!r} {finding}. Mend it, or set that environment's on_error to the reward "
        f"for such answers, or to 'unscored'. The first was {first}"
    )


def _report(completion: Completion, place: str) -> str | None:
    if completion.error is None or TRACEBACK not in completion.score.details:
        return None
    return _described(place, completion.answer, completion.score.details[TRACEBACK])


def _described(place: str, answer: str, cause: str) -> str:
    return f"{place}, with the answer {answer[-300:]!r}:\n{cause}"

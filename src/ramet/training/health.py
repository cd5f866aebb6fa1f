"""Counts the outcomes of prompts, reports the first loss of each kind, and ends a run that is failing."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from ramet.errors import TRACEBACK, Runaway, RunError
from ramet.records import Outcome, PromptGroupRecord, Task
from ramet.redaction import masked_error
from ramet.rollout.episode import Route
from ramet.training.batch import BatchGroup

logger = logging.getLogger(__name__)

PROMPT_WINDOW = 50
_ROLLOUT_WINDOW = 500
_MAX_ERROR_SHARE = 0.02
_MIN_ERRORS = 3


class Health:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self._recent_failures = RecentFailures()
        self._first_loss: str | None = None
        self._reward_errors = RewardErrors()
        self._said: set[str] = set()

    def state(self) -> dict[str, Any]:
        return {"outcomes": dict(self.outcomes)}

    def restore(self, state: dict[str, Any]) -> None:
        # The recent failures are left behind, or a run that they stopped would stop again once their cause is fixed.
        self.outcomes = Counter(state["outcomes"])

    def observe(self, groups: Sequence[BatchGroup]) -> None:
        for group in groups:
            self.outcomes[group.outcome] += 1
            self._recent_failures.reasons.append(group.reason if group.outcome is Outcome.FAILED else None)
            self._reward_errors.observe(group.record)
            place = group.record.task.place
            error = group.record.first_error
            if group.outcome in (Outcome.FAILED, Outcome.SKIPPED):
                self._first_loss = self._first_loss or group.reason
                self.say_once(group.outcome, f"{place} ended as {group.outcome}: {group.reason}. See the ledger.")
            elif error:
                self.say_once("unscored", f"{place} has a rollout that was not scored, and is left out: {error}.")

    def check(self) -> None:
        """Raise if more than half of the last 50 prompts failed, or a reward function raises too often."""
        self._reward_errors.check()
        self._recent_failures.check()

    def check_at_end(self) -> None:
        """Raise if the whole run had nothing that it could have learned from."""
        if self._first_loss and not self.outcomes[Outcome.TRAINED] + self.outcomes[Outcome.NO_SIGNAL]:
            lost = self.outcomes[Outcome.FAILED] + self.outcomes[Outcome.SKIPPED]
            raise RunError(f"all {lost} prompts failed or were skipped. The first: {self._first_loss}")
        if self.outcomes[Outcome.NO_SIGNAL] and not self.outcomes[Outcome.TRAINED]:
            logger.warning("No prompt gave any signal, so the rewards taught the model nothing. The ledger says why.")

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", message)


class RecentFailures:
    def __init__(self) -> None:
        self.reasons: deque[str | None] = deque(maxlen=PROMPT_WINDOW)
        """For each of the latest prompts, why it failed, or None."""

    def check(self) -> None:
        failures = list(filter(None, self.reasons))
        if len(failures) > PROMPT_WINDOW // 2:
            raise RunError(f"{len(failures)} of the last {len(self.reasons)} prompts failed. The first: {failures[0]}")


class RewardErrors:
    """Stops a run whose reward function raises, hangs or crashes on too many answers.

    Such rollouts are left out of the loss and of every metric, so a model could learn to make the function fail.
    """

    def __init__(self) -> None:
        self._recent: defaultdict[str, deque[str | None]] = defaultdict(lambda: deque(maxlen=_ROLLOUT_WINDOW))
        """For each of an environment's latest rollouts, what went wrong with its reward."""
        self._suspects: set[str] = set()

    def observe(self, record: PromptGroupRecord) -> None:
        for completion in record.completions:
            report = None
            if completion.error is not None and TRACEBACK in completion.score.details:
                report = _described(record.task.place, completion.answer, completion.score.details[TRACEBACK])
                self._suspects.add(record.task.env)
            self._recent[record.task.env].append(report)

    def check(self) -> None:
        suspects, self._suspects = self._suspects, set()
        for name in sorted(suspects):
            recent = self._recent[name]
            reports = list(filter(None, recent))
            if len(reports) >= _MIN_ERRORS and len(reports) > _MAX_ERROR_SHARE * len(recent):
                finding = f"hung, crashed or raised on {len(reports)} of its last {len(recent)} rollouts"
                raise _stop(name, finding, reports[0])


class Runaways:
    """Stops in the middle of a step where the case is clear, as each such call costs a timeout or a restart."""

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
        if runaways == calls >= _MIN_ERRORS or runaways > _MAX_ERROR_SHARE * max(calls, _ROLLOUT_WINDOW):
            raise _stop(name, f"hung or crashed in {runaways} of its {calls} calls", first)


def _stop(name: str, finding: str, first: str) -> RunError:
    return RunError(
        f"the reward of the environment {name!r} {finding}. Fix it, or set that environment's on_error to the reward "
        f"for such answers, or to 'unscored'. The first was {first}"
    )


def _described(place: str, answer: str, cause: str) -> str:
    return f"{place}, with the answer {answer[-300:]!r}:\n{cause}"

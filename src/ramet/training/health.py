"""Counts the outcomes of prompts, names the first loss of each kind, and ends a run that is failing."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from ramet.errors import RunError
from ramet.records import Outcome
from ramet.training.batch import BatchGroup
from ramet.training.reward_errors import RewardErrors

logger = logging.getLogger(__name__)

_WINDOW = 50


class Health:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self._recent_failures: deque[str | None] = deque(maxlen=_WINDOW)
        self._first_loss: str | None = None
        self._reward_errors = RewardErrors()
        self._said: set[str] = set()

    def state(self) -> dict[str, Any]:
        return {"outcomes": dict(self.outcomes)}

    def restore(self, state: dict[str, Any]) -> None:
        # The recent failures are left behind, or a run that they stopped would stop again once its cause is mended.
        self.outcomes = Counter(state["outcomes"])

    def observe(self, entries: Sequence[BatchGroup]) -> None:
        for entry in entries:
            self.outcomes[entry.outcome] += 1
            self._recent_failures.append(entry.reason if entry.outcome is Outcome.FAILED else None)
            self._reward_errors.observe(entry.record)
            place = entry.record.task.place
            if entry.outcome in (Outcome.FAILED, Outcome.SKIPPED):
                self._first_loss = self._first_loss or entry.reason
                self.say_once(entry.outcome, f"{place} ended as {entry.outcome}: {entry.reason}. See the ledger.")
            elif error := entry.record.first_error:
                self.say_once("unscored", f"{place} has a rollout that was not scored, and is left out: {error}.")

    def check(self) -> None:
        """Raise if more than half of the last 50 prompts failed, or a reward function raises too often."""
        self._reward_errors.check()
        failures = [reason for reason in self._recent_failures if reason]
        if len(failures) > _WINDOW // 2:
            raise RunError(
                f"{len(failures)} of the last {len(self._recent_failures)} prompts failed. The first: {failures[0]}"
            )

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

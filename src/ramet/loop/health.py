"""Watches the outcomes of prompts, and says in words when a run is failing or not learning."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from ramet.errors import RunError
from ramet.loop.batch import Entry
from ramet.records import Metrics, Outcome

logger = logging.getLogger(__name__)

_WINDOW = 50
_QUIET_STEPS = 5
_MISMATCH = 1.05
_MISMATCH_WITH_LAG = 2.0
_LASTING_STEPS = 3


class Health:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self._recent_failures: deque[str | None] = deque(maxlen=_WINDOW)
        self._first_loss: str | None = None
        self._quiet_steps = self._wide_steps = 0
        self._said: set[str] = set()

    def state(self) -> dict[str, Any]:
        return {"outcomes": dict(self.outcomes)}

    def restore(self, state: dict[str, Any]) -> None:
        # The recent failures are left behind, or a run that they stopped would stop again once its cause is mended.
        self.outcomes = Counter(state["outcomes"])

    def observe(self, entries: Sequence[Entry], metrics: Metrics) -> None:
        for entry in entries:
            self.outcomes[entry.outcome] += 1
            self._recent_failures.append(entry.reason if entry.outcome is Outcome.FAILED else None)
            place = entry.record.task.place
            if entry.outcome in (Outcome.FAILED, Outcome.SKIPPED):
                self._first_loss = self._first_loss or entry.reason
                self.say_once(entry.outcome, f"{place} ended as {entry.outcome}: {entry.reason}. See the ledger.")
            elif error := entry.record.first_error:
                self.say_once("unscored", f"{place} has a rollout that was not scored, and is left out: {error}.")
        self._watch_gap(metrics["token_mult_prob_error"] or 1, lagging=bool(metrics["max_trajectory_age"]))
        self._watch_signal(entries)

    def check(self) -> None:
        """Raise if more than half of the last 50 prompts failed."""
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

    def _watch_gap(self, gap: float, *, lagging: bool) -> None:
        """With a lag, one rare token can dominate a step's mean, so only a gap that lasts is reported."""
        self._wide_steps = self._wide_steps + 1 if gap > _MISMATCH_WITH_LAG else 0
        if self._wide_steps >= _LASTING_STEPS if lagging else gap > _MISMATCH:
            hint = " The weights move far within the lag, so lower it or the learning rate." if lagging else ""
            self.say_once("mismatch", f"Sampler and learner disagree: token_mult_prob_error is {gap:.3f}.{hint}")

    def _watch_signal(self, entries: Sequence[Entry]) -> None:
        quiet = [entry for entry in entries if entry.outcome is Outcome.NO_SIGNAL]
        if any(entry.outcome is Outcome.TRAINED for entry in entries):
            self._quiet_steps = 0
        elif quiet:
            self._quiet_steps += 1
            if self._quiet_steps in (_QUIET_STEPS * 10**power for power in range(4)):
                reason, _ = Counter(entry.reason for entry in quiet).most_common(1)[0]
                logger.warning(
                    "No group has given a signal for %d steps (mostly: %s). The model learns only where rollouts of "
                    "one prompt score differently. If it always succeeds, use harder prompts; if never, use easier "
                    "ones, partial credit, more rollouts for each prompt or a higher max_new_tokens.",
                    self._quiet_steps,
                    reason,
                )

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", message)

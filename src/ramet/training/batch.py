"""A step's groups on their way to the learner: who takes part, with what advantage, and how each prompt ends."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from ramet.learner.base import Learner
from ramet.learner.settings import LossSettings
from ramet.records import Metrics, Outcome, PromptGroupRecord, Sample
from ramet.rewards.advantages import finish, rollout_advantages, varies
from ramet.rewards.shaping.pipeline import OVERLONG
from ramet.rollout.metrics import labelled, mean, summarize
from ramet.runs.saved_rollouts import rollout_lines
from ramet.training.settings import GrpoSettings


@dataclass
class BatchGroup:
    """One drawn prompt. `samples` and `masked` are keyed by the rollout's index; the latter says why it is left out."""

    record: PromptGroupRecord
    outcome: Outcome = Outcome.TRAINED
    reason: str | None = None
    samples: dict[int, Sample] = field(default_factory=dict)
    masked: dict[int, str] = field(default_factory=dict)

    def end(self, outcome: Outcome, reason: str) -> None:
        self.outcome, self.reason = outcome, reason

    def lines(self) -> Iterator[dict[str, Any]]:
        def extras(index: int) -> dict[str, Any]:
            advantage = self.samples[index].advantage if index in self.samples else None
            return {"outcome": self.outcome, "advantage": advantage, "masked": self.masked.get(index)}

        return rollout_lines(self.record, extras)


def admit(record: PromptGroupRecord, settings: GrpoSettings) -> BatchGroup:
    """The group's entry, whose outcome is still `trained` if it may join a batch."""
    entry = BatchGroup(record)
    if record.skipped:
        entry.end(Outcome.SKIPPED, record.skipped)
    elif (scored := len(record.rewards)) < settings.adv_estimator.min_group_size:
        entry.end(Outcome.FAILED, f"{scored} of {len(record.completions)} rollouts were scored: {record.first_error}")
    elif settings.use_dynamic_sampling and not varies([s.reward - s.changes.get(OVERLONG, 0) for s in record.shaped]):
        entry.end(Outcome.NO_SIGNAL, "all rewards are equal, so dynamic sampling replaced it")
    return entry


class Batch:
    """All the prompts that a step drew. Those that `admit` let in become samples."""

    def __init__(self, entries: Sequence[BatchGroup], settings: GrpoSettings, loss: LossSettings) -> None:
        self.entries = entries
        self._members = [entry for entry in entries if entry.outcome is Outcome.TRAINED]
        self._settings = settings
        self._loss = loss

    async def train(self, learner: Learner, step: int) -> Metrics:
        self._estimate()
        if self._settings.seq_logprob_error_threshold is not None or self._loss.use_kl_in_reward:
            self._replace(await learner.measure(self._samples()))
            self._mask_mismatched()
        self._replace(finish(self._settings, self._samples(), self._loss.reference_policy_kl_penalty))
        update = await learner.train(self._samples(), step)

        places = self._places()
        for entry in self._members:
            if not any(sample.has_signal for sample in entry.samples.values()):
                entry.end(Outcome.NO_SIGNAL, _why_no_signal(entry))
        for entry, _ in (places[position] for position in update.discarded):
            if entry.outcome is Outcome.TRAINED:
                entry.end(Outcome.FAILED, "the gradient of its update was not finite")
        return self._metrics() | self._ages(step - 1) | update.metrics

    def _estimate(self) -> None:
        advantages = rollout_advantages(self._settings.adv_estimator, [entry.record.shaped for entry in self._members])
        for entry, values in zip(self._members, advantages, strict=True):
            scored = [(index, each, each.shaped) for index, each in enumerate(entry.record.completions) if each.shaped]
            for (index, completion, shaped), value in zip(scored, values, strict=True):
                if self._settings.overlong_filtering and completion.truncated:
                    entry.masked[index] = "overlong"
                else:
                    entry.samples[index] = Sample(
                        completion.turns, shaped.reward, float(value), turn_advantages=shaped.advantages
                    )

    def _mask_mismatched(self) -> None:
        threshold = self._settings.seq_logprob_error_threshold or math.inf
        for entry, index in self._places():
            sample = entry.samples[index]
            if np.exp(np.abs(np.array(sample.prev_logprobs) - sample.logprobs)).mean() > threshold:
                entry.masked[index] = "logprob_error"
                del entry.samples[index]

    def _places(self) -> list[tuple[BatchGroup, int]]:
        return [(entry, index) for entry in self._members for index in entry.samples]

    def _samples(self) -> list[Sample]:
        return [entry.samples[index] for entry, index in self._places()]

    def _replace(self, samples: Sequence[Sample]) -> None:
        for (entry, index), sample in zip(self._places(), samples, strict=True):
            entry.samples[index] = sample

    def _ages(self, version: int) -> Metrics:
        """Of the tokens in the loss, in steps."""
        ages = [version - each for sample in self._samples() for turn in sample.turns for each in turn.versions]
        return {"avg_trajectory_age": mean(ages), "max_trajectory_age": max(ages, default=None)}

    def _metrics(self) -> Metrics:
        masks = Counter(reason for entry in self.entries for reason in entry.masked.values())
        advantages = [fmean(np.atleast_1d(sample.advantage)) for sample in self._samples()]
        scored = [entry for entry in self.entries if entry.outcome not in (Outcome.FAILED, Outcome.SKIPPED)]
        metrics = summarize_entries(self.entries) | {
            "no_signal_rate": mean(entry.outcome is Outcome.NO_SIGNAL for entry in scored),
            "num_masked_seqs_overlong": masks["overlong"],
            "num_masked_seqs_by_logprob_error": masks["logprob_error"],
            "advantages/mean": mean(advantages),
            "advantages/min": min(advantages, default=None),
            "advantages/max": max(advantages, default=None),
            "token_mult_prob_error": None,
            "on_policy_mult_prob_error": None,
            "num_on_policy_tokens": 0,
        }
        if self._settings.use_dynamic_sampling:
            metrics["filtered_reward"] = mean(reward for entry in self._members for reward in entry.record.rewards)
        return metrics | by_environment(self.entries)


def summarize_entries(entries: Sequence[BatchGroup]) -> Metrics:
    outcomes = Counter(entry.outcome for entry in entries)
    counts = {f"prompts/{outcome}": outcomes[outcome] for outcome in Outcome if outcome is not Outcome.UNUSED}
    return summarize(entry.record for entry in entries) | counts


def by_environment(entries: Sequence[BatchGroup]) -> Metrics:
    names = {entry.record.task.env for entry in entries}
    parts = {name: [entry for entry in entries if entry.record.task.env == name] for name in names}
    return labelled("env", {name: summarize_entries(part) for name, part in parts.items()})


def _why_no_signal(entry: BatchGroup) -> str:
    if not varies(rewards := [shaped.reward for shaped in entry.record.shaped]):
        return f"all rewards are {rewards[0]:g}" + (" after shaping" if rewards != entry.record.rewards else "")
    if entry.masked:
        return f"the rollouts with an advantage were masked ({', '.join(sorted(set(entry.masked.values())))})"
    return "all advantages are 0"

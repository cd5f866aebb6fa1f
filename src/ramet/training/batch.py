"""A step's groups on their way to the learner: which take part, with what advantages, and how each prompt ends."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ramet.learner.base import Learner
from ramet.learner.routes import unify_routes
from ramet.learner.settings import LossSettings
from ramet.records import Completion, Metrics, Objective, Outcome, PromptGroupRecord, Sample
from ramet.rewards.advantages import finish, rollout_advantages
from ramet.rewards.group import Group, by_role, varies
from ramet.rollout.metrics import labelled, mean, summarize
from ramet.runs.saved_rollouts import rollout_lines
from ramet.training.settings import GrpoSettings

_SAMPLED: tuple[Objective, ...] = ("reward", "teacher")


@dataclass
class BatchGroup:
    """One drawn prompt. `samples` and `masked` are keyed by the rollout's index; the latter says why it is left out."""

    record: PromptGroupRecord
    outcome: Outcome = Outcome.TRAINED
    reason: str | None = None
    samples: dict[int, Sample] = field(default_factory=dict)
    masked: dict[int, str] = field(default_factory=dict)

    def end(self, outcome: Outcome, reason: str) -> None:
        self.outcome = outcome
        self.reason = reason

    def lines(self) -> Iterator[dict[str, Any]]:
        def extras(index: int) -> dict[str, Any]:
            advantage = self.samples[index].advantage if index in self.samples else None
            fields = {"outcome": self.outcome, "advantage": advantage, "masked": self.masked.get(index)}
            teacher = self.record.completions[index].teacher
            return fields | ({"teacher_logprobs": teacher.logprobs.tolist()} if teacher else {})

        return rollout_lines(self.record, extras)


def admit(record: PromptGroupRecord, settings: GrpoSettings) -> BatchGroup:
    """The group's outcome is still `trained` if it may join a batch."""
    group = BatchGroup(record)
    is_rewarded = record.objective == "reward"
    compared = [Group.of(record, role) for role in _trained_roles(record, settings)]
    if record.skipped:
        group.end(Outcome.SKIPPED, record.skipped)
    elif not (compared if is_rewarded else record.usable):
        group.end(Outcome.FAILED, _why_failed(record))
    elif is_rewarded and settings.use_dynamic_sampling and not any(map(_varies_before_overlong, compared)):
        whose = "each role's" if _has_roles(record) else "all"
        group.end(Outcome.NO_SIGNAL, f"{whose} rewards are equal, so dynamic sampling replaced it")
    return group


def _trained_roles(record: PromptGroupRecord, settings: GrpoSettings) -> list[list[int]]:
    """Those sets of `by_role` that have a baseline, and something to train."""
    roles = by_role(record.completions) if record.objective == "reward" else []
    usable = record.usable.keys()
    return [role for role in roles if len(role) >= settings.adv_estimator.min_group_size and usable & role]


def _has_roles(record: PromptGroupRecord) -> bool:
    return len(by_role(record.completions)) > 1


def _varies_before_overlong(group: Group) -> bool:
    return varies([each.reward - each.shaped.changes.get("reward_shaping", 0) for each in group.rollouts])


class Batch:
    """All the prompts that a step drew. Those that `admit` let in become samples."""

    def __init__(self, groups: Sequence[BatchGroup], settings: GrpoSettings, loss: LossSettings) -> None:
        self.groups = groups
        self._members = [group for group in groups if group.outcome is Outcome.TRAINED]
        self._settings = settings
        self._loss = loss
        self._estimate()

    async def train(self, learner: Learner, step: int) -> Metrics:
        unified, route_metrics = unify_routes(self._samples(*_SAMPLED))
        self._replace(unified, *_SAMPLED)
        if self._settings.seq_logprob_error_threshold is not None or self._loss.use_kl_in_reward:
            self._replace(await learner.measure(self._samples(*_SAMPLED)), *_SAMPLED)
            self._mask_mismatched()
        finished = finish(self._settings, self._samples("reward"), self._loss.reference_policy_kl_penalty)
        self._replace(finished, "reward")
        update = await learner.train(self._samples(), step)

        places = self._places()
        for group in self._members:
            if not any(sample.has_signal for sample in group.samples.values()):
                group.end(Outcome.NO_SIGNAL, _why_no_signal(group))
        for position in update.discarded:
            group, _ = places[position]
            if group.outcome is Outcome.TRAINED:
                group.end(Outcome.FAILED, "the gradient of its update was not finite")
        return self._metrics() | self._staleness(step - 1) | route_metrics | update.metrics

    def _estimate(self) -> None:
        advantages = self._advantages()
        for place, group in enumerate(self._members):
            record = group.record
            group.masked |= {index: "idle" for index, each in enumerate(record.completions) if each.is_idle}
            for index, completion in record.usable.items():
                if self._settings.overlong_filtering and completion.truncated:
                    group.masked[index] = "overlong"
                elif record.objective == "reward" and (place, index) not in advantages:
                    group.masked[index] = "no_baseline"
                else:
                    group.samples[index] = _sample(record, completion, advantages.get((place, index), 0.0))

    def _advantages(self) -> dict[tuple[int, int], ArrayLike]:
        """By the group's place and the rollout's index. To an estimator, each role of a game is a group."""
        records = [group.record for group in self._members]
        roles = [(place, role) for place, each in enumerate(records) for role in _trained_roles(each, self._settings)]
        groups = [Group.of(records[place], role) for place, role in roles]
        estimates = rollout_advantages(self._settings.adv_estimator, groups)
        return {
            (place, index): advantage
            for (place, role), advantages in zip(roles, estimates, strict=True)
            for index, advantage in zip(role, advantages, strict=True)
        }

    def _mask_mismatched(self) -> None:
        threshold = self._settings.seq_logprob_error_threshold or math.inf
        for group, index in self._places(*_SAMPLED):
            sample = group.samples[index]
            if np.exp(np.abs(np.array(sample.prev_logprobs) - sample.logprobs)).mean() > threshold:
                group.masked[index] = "logprob_error"
                del group.samples[index]

    def _places(self, *objectives: Objective) -> list[tuple[BatchGroup, int]]:
        """Of the samples with one of the objectives, or of all."""
        groups = [group for group in self._members if not objectives or group.record.objective in objectives]
        return [(group, index) for group in groups for index in group.samples]

    def _samples(self, *objectives: Objective) -> list[Sample]:
        return [group.samples[index] for group, index in self._places(*objectives)]

    def _replace(self, samples: Sequence[Sample], *objectives: Objective) -> None:
        for (group, index), sample in zip(self._places(*objectives), samples, strict=True):
            group.samples[index] = sample

    def _staleness(self, version: int) -> Metrics:
        """How many steps off-policy the tokens in the loss are."""
        counts = Counter(chain.from_iterable(turn.versions for sample in self._samples() for turn in sample.turns))
        if not counts:
            return {"avg_trajectory_age": None, "max_trajectory_age": None}
        total_age = sum((version - each) * count for each, count in counts.items())
        return {"avg_trajectory_age": total_age / counts.total(), "max_trajectory_age": version - min(counts)}

    def _metrics(self) -> Metrics:
        masks = Counter(reason for group in self.groups for reason in group.masked.values())
        advantages = [fmean(np.atleast_1d(sample.advantage)) for sample in self._samples("reward")]
        scored = [group for group in self.groups if group.outcome not in (Outcome.FAILED, Outcome.SKIPPED)]
        metrics = summarize_groups(self.groups) | {
            "no_signal_rate": mean(group.outcome is Outcome.NO_SIGNAL for group in scored),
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
            metrics["filtered_reward"] = mean(reward for group in self._members for reward in group.record.rewards)
        return metrics | by_environment(self.groups)


def _sample(record: PromptGroupRecord, completion: Completion, advantage: ArrayLike) -> Sample:
    sample = Sample(completion.turns, reward=0.0, teacher=completion.teacher, place=record.task.place)
    shaped = completion.shaped
    if record.objective == "sft":
        return replace(sample, advantage=1.0, supervised=True)
    if record.objective == "teacher" or shaped is None:
        return sample
    values = np.asarray(advantage, dtype=np.float64)
    own = tuple(values.tolist()) if values.ndim else float(values)
    return replace(sample, reward=shaped.reward, advantage=own, turn_advantages=shaped.advantages)


def summarize_groups(groups: Sequence[BatchGroup]) -> Metrics:
    outcomes = Counter(group.outcome for group in groups)
    counts = {f"prompts/{outcome}": outcomes[outcome] for outcome in Outcome if outcome is not Outcome.UNUSED}
    return summarize(group.record for group in groups) | counts


def by_environment(groups: Sequence[BatchGroup]) -> Metrics:
    names = {group.record.task.env for group in groups}
    parts = {name: [group for group in groups if group.record.task.env == name] for name in names}
    return labelled("env", {name: summarize_groups(part) for name, part in parts.items()})


def _why_failed(record: PromptGroupRecord) -> str:
    if record.first_error is None:
        return "no role has acted and has two rollouts to compare; raise grpo.num_generations_per_prompt to two games"
    return f"{len(record.usable)} of {len(record.completions)} rollouts were scored: {record.first_error}"


def _why_no_signal(group: BatchGroup) -> str:
    record = group.record
    rewards = [shaped.reward for shaped in record.shaped]
    if record.objective == "reward" and not varies(rewards):
        return f"all rewards are {rewards[0]:g}" + (" after shaping" if rewards != record.rewards else "")
    if _has_roles(record) and not any(varies(Group.of(record, role).rewards) for role in by_role(record.completions)):
        return "each role's rewards are equal"
    if group.masked:
        return f"the rollouts with an advantage were masked ({', '.join(sorted(set(group.masked.values())))})"
    return "all advantages are 0"

"""Group length penalties: among a prompt's correct rollouts, the shorter ones get more."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median, stdev
from typing import Any

from pydantic import ValidationError

from ramet.chat.messages import mapping_of, unquoted
from ramet.errors import BadInput, NotScored
from ramet.records import Completion, Row, Task
from ramet.rewards.ranking import lowness, top_scorers
from ramet.rewards.shaping.length_settings import CHANNELS, Band, Channel, LengthPenaltySettings, LengthRules
from ramet.rewards.shaping.settings import EffortSettings
from ramet.rewards.shaping.stages import Change, Rollout, asks_for_low_effort, generated_tokens

_BINARY_TOLERANCE = 1e-6
_MAD_TO_Z = 0.6745
_LEAST_RELATIVE_MAD = 0.015


@dataclass(frozen=True, slots=True)
class Profile:
    """What a row says about the lengths that it needs."""

    passing_lengths: Sequence[float]
    bands: Mapping[Channel, Band]


class LengthPenalty:
    """A `Stage`."""

    def __init__(self, settings: LengthPenaltySettings, effort: EffortSettings | None, tokenizer: Any) -> None:
        self._rules_for = cache(settings.rules_for)
        self._bands = settings.profile_band.defaults
        self._effort = effort
        self._tokenizer = tokenizer

    def profile(self, environment: str, row: Row) -> Profile:
        """Raises `BadInput` if the row's is wrong."""
        rules, bands = self._rules_for(environment), dict(self._bands)
        if rules.group_length_penalty_profile_gate or any(getattr(rules, f"profile_band_{c}") for c in CHANNELS):
            own = mapping_of(row.get("profile_band"), "profile_band")
            bands |= {channel: _band(own[channel], channel) for channel in CHANNELS if own.get(channel)}
        return Profile(_passing_lengths(row, rules) if rules.uses_profile else (), bands)

    def __call__(self, task: Task, group: Sequence[Rollout]) -> list[Change]:
        rules, rewards = self._rules_for(task.env), [shaped.reward for _, shaped in group]
        has_components = any(shaped.components for _, shaped in group)
        if rules.enabled and has_components and rules.profiled_length_penalty_type == "zero_over_max":
            raise NotScored("zero_over_max cannot be applied to a reward that has components")
        binary = all(min(abs(reward), abs(reward - 1)) <= _BINARY_TOLERANCE for reward in rewards)
        non_binary = not binary and rules.correct_reward_threshold is None
        low_effort = self._effort is not None and asks_for_low_effort(self._effort, task)
        new = rewards
        if rules.enabled and not (has_components or non_binary or low_effort):

            @cache
            def lengths(channel: Channel) -> list[int]:
                return [self._length(completion, rules, channel) for completion, _ in group]

            new = _Group(rules, self.profile(task.env, task.row), rewards, lengths).rewards()
        return [_change(before, after, non_binary) for before, after in zip(rewards, new, strict=True)]

    def _length(self, completion: Completion, rules: LengthRules, channel: Channel) -> int:
        if channel == "total" and rules.length_type == "all_generated_tokens":
            return generated_tokens(completion)
        if channel == "total":
            return self._length(completion, rules, "reasoning") + self._length(completion, rules, "answer")
        key = "content" if channel == "answer" else "reasoning_content"
        text = "".join(reply.message.get(key, "") for reply in completion.replies)
        if rules.length_type == "chars":
            return len(text)
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _change(before: float, after: float, non_binary: bool) -> Change:
    metrics = {
        "env_reward_mean": before,
        "reward_delta_mean": after - before,
        "wiped_correct_frac": before > 0 >= after,
        "adjusted_frac": after != before,
        "skipped_non_binary_frac": non_binary,
    }
    return Change(offset=after - before, metrics={f"length_penalty/{name}": value for name, value in metrics.items()})


class _Group:
    """`lengths` is asked only for the channels that a rule uses, since measuring one may need the tokenizer."""

    def __init__(
        self, rules: LengthRules, profile: Profile, rewards: Sequence[float], lengths: Callable[[Channel], list[int]]
    ) -> None:
        self._rules, self._profile, self._rewards, self._lengths = rules, profile, rewards, lengths
        threshold = 0.5 if rules.correct_reward_threshold is None else rules.correct_reward_threshold
        self._correct = [index for index, reward in enumerate(rewards) if reward > threshold]

    def rewards(self) -> list[float]:
        relative = dict.fromkeys(self._correct, 0.0)
        for channel in CHANNELS if len(self._correct) > 1 else ():
            for index, term in (*self._extremes(channel), *self._graded(channel), *self._outliers(channel)):
                relative[index] += term
        new = list(self._rewards)
        for index, terms in relative.items():
            reward = new[index] + terms - self._pass_rate_cost(index) - self._profile_cost(index, waived=terms < 0)
            reward = max(reward, 0.0) if new[index] >= 0 else reward
            new[index] = reward * self._kept_share(index) if reward > 0 else reward
        return new

    def _extremes(self, channel: Channel) -> Iterator[tuple[int, float]]:
        bonus, penalty = (self._rules.amount(key, channel) for key in ("{}_bonus", "longest_{}_penalty"))
        if bonus or penalty:
            lengths = self._lengths(channel)
            top = top_scorers([self._rewards[index] for index in self._correct], self._rules.top_percentile)
            candidates = [self._correct[place] for place in top if lengths[self._correct[place]]]
            if candidates:
                yield min(candidates, key=lengths.__getitem__), bonus
            if len(candidates) > 1:
                yield max(candidates, key=lengths.__getitem__), -penalty

    def _graded(self, channel: Channel) -> Iterator[tuple[int, float]]:
        if (coefficient := self._rules.amount("group_{}_length_penalty_coeff", channel)) and self._gate_is_open():
            weights = lowness([self._lengths(channel)[index] for index in self._correct])
            yield from ((index, coefficient * weight) for index, weight in zip(self._correct, weights, strict=True))

    def _gate_is_open(self) -> bool:
        rules = self._rules
        if not rules.group_length_penalty_profile_gate:
            return True
        if (band := self._profile.bands.get(channel := rules.group_length_penalty_profile_gate_channel)) is None:
            return False
        lengths = self._lengths(channel)
        members = self._correct if rules.group_length_penalty_profile_gate_positive_only else range(len(lengths))
        limit = band.a if rules.group_length_penalty_profile_gate_field == "a" else band.b
        return fmean(lengths[index] for index in members) > limit

    def _outliers(self, channel: Channel) -> Iterator[tuple[int, float]]:
        if threshold := self._rules.amount("{}_zmad_threshold", channel):
            lengths = {index: self._lengths(channel)[index] for index in self._correct}
            middle = median(lengths.values())
            deviation = median(abs(length - middle) for length in lengths.values())
            if deviation and deviation >= _LEAST_RELATIVE_MAD * middle:
                penalty = self._rules.amount("{}_zmad_penalty", channel)
                yield from (
                    (i, -penalty) for i, n in lengths.items() if _MAD_TO_Z * (n - middle) / deviation > threshold
                )

    def _pass_rate_cost(self, index: int) -> float:
        if not (weight := self._rules.pass_rate_length_penalty_weight):
            return 0.0
        lengths = self._lengths("total")
        longest = max(lengths[each] for each in self._correct)
        return weight * len(self._correct) / len(lengths) * lengths[index] / max(longest, 1)

    def _profile_cost(self, index: int, *, waived: bool) -> float:
        rules, passing = self._rules, self._profile.passing_lengths
        if not rules.profiled_length_penalty or not passing or waived:
            return 0.0
        limit = fmean(passing) + rules.profiled_length_n_std * (stdev(passing) if len(passing) > 1 else 0)
        return rules.profiled_length_penalty * (self._lengths("total")[index] >= limit)

    def _kept_share(self, index: int) -> float:
        passing, share = self._profile.passing_lengths, 1.0
        if self._rules.profiled_length_penalty_type == "zero_over_max" and passing:
            share = float(self._lengths("total")[index] <= max(passing))
        for channel, band in self._profile.bands.items():
            if getattr(self._rules, f"profile_band_{channel}"):
                share *= 1 - (1 - band.f) * min(1, max(0, (self._lengths(channel)[index] - band.a) / (band.b - band.a)))
        return share


def _passing_lengths(row: Row, rules: LengthRules) -> list[float]:
    names = ("profiled_rewards", "profiled_output_lengths")
    rewards, lengths = lists = [unquoted(row.get(name), name) or [] for name in names]
    numbers = all(isinstance(each, list) and all(isinstance(n, int | float) for n in each) for each in lists)
    if not numbers or len(rewards) != len(lengths):
        raise BadInput("profiled_rewards and profiled_output_lengths should be lists of numbers, equally long")
    passing = [
        n for reward, n in zip(rewards, lengths, strict=True) if reward > rules.profiled_reward_correct_threshold
    ]
    return passing if len(passing) >= rules.profiled_length_min_samples else []


def _band(value: Any, channel: Channel) -> Band:
    try:
        band = Band.model_validate({key: value.get(key) for key in Band.model_fields})
    except (ValidationError, AttributeError):
        band = None
    if band is None or any(band.conflicts()):
        raise BadInput(f"profile_band.{channel} should have a < b and 0 <= f <= 1, not {value!r:.60}")
    return band

"""`shaping.length_penalty`: among a prompt's correct rollouts, the shorter ones get more reward."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean, median, stdev
from typing import Annotated, Any, Literal, TypeAlias, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationInfo, field_serializer, field_validator

from ramet.chat.messages import mapping_of, unquoted
from ramet.errors import BadInput, NotScored
from ramet.records import Completion, Row
from ramet.rewards.group import Group, lowness, top_scorers
from ramet.rewards.shaping.effort import EffortSettings
from ramet.rewards.shaping.stage import Change, Stage, StageContext, StageSettings, generated_tokens
from ramet.settings import Conflicts, Settings

Channel: TypeAlias = Literal["reasoning", "answer", "total"]
CHANNELS: tuple[Channel, ...] = get_args(Channel)

_BINARY_TOLERANCE = 1e-6
_MAD_TO_Z = 0.6745
_LEAST_RELATIVE_MAD = 0.015


class LengthRules(Settings):
    enabled: bool = True
    """False leaves the rewards alone."""
    length_type: Literal["all_generated_tokens", "tokens", "chars"] = "all_generated_tokens"
    """`tokens` encodes the reasoning and the answer again, and `chars` counts their characters. The default is as
    `tokens`, but the total is every token that was sampled, tool calls included."""
    correct_reward_threshold: float | None = None
    """A rollout is correct above this reward. Null takes only groups whose rewards are all 0 or 1."""
    total_bonus: NonNegativeFloat = 0.0
    """Added to the shortest correct rollout."""
    reasoning_bonus: NonNegativeFloat = 0.0
    """The same for the reasoning."""
    answer_bonus: NonNegativeFloat = 0.0
    """The same for the answer."""
    longest_total_penalty: NonNegativeFloat = 0.0
    """Taken from the longest correct rollout."""
    longest_reasoning_penalty: NonNegativeFloat = 0.0
    """The same for the reasoning."""
    longest_answer_penalty: NonNegativeFloat = 0.0
    """The same for the answer."""
    top_percentile: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The keys above look only at this share of the correct rollouts, the best by reward."""
    group_total_length_penalty_coeff: NonNegativeFloat = 0.0
    """The gap between the shortest and the longest correct rollout. These terms sum to 0."""
    group_reasoning_length_penalty_coeff: NonNegativeFloat = 0.0
    """The same for the reasoning."""
    group_answer_length_penalty_coeff: NonNegativeFloat = 0.0
    """The same for the answer."""
    total_zmad_threshold: NonNegativeFloat = 0.0
    """A correct rollout whose robust z-score of length is above this is an outlier."""
    reasoning_zmad_threshold: NonNegativeFloat = 0.0
    """The same for the reasoning."""
    answer_zmad_threshold: NonNegativeFloat = 0.0
    """The same for the answer."""
    total_zmad_penalty: NonNegativeFloat = 0.0
    """Taken from an outlier."""
    reasoning_zmad_penalty: NonNegativeFloat = 0.0
    """The same for the reasoning."""
    answer_zmad_penalty: NonNegativeFloat = 0.0
    """The same for the answer."""
    profile_band_total: bool | None = None
    """Scale a correct rollout's reward by its band. Null is true if `profile_band` has a default for it."""
    profile_band_reasoning: bool | None = None
    """The same for the reasoning."""
    profile_band_answer: bool | None = None
    """The same for the answer."""
    group_length_penalty_profile_gate: bool = False
    """Apply the `group_..._coeff` keys only if the group's mean length is above a value of its band."""
    group_length_penalty_profile_gate_channel: Channel = "total"
    """The length and the band that the gate looks at."""
    group_length_penalty_profile_gate_field: Literal["a", "b"] = "a"
    """The value of that band."""
    group_length_penalty_profile_gate_positive_only: bool = True
    """Take the mean over the correct rollouts alone."""
    pass_rate_length_penalty_weight: NonNegativeFloat = 0.0
    """What the longest correct rollout loses if all are correct. It falls with the length and the pass rate."""
    profiled_length_penalty: NonNegativeFloat = 0.0
    """Taken from a correct rollout that is long beside the row's `profiled_output_lengths`."""
    profiled_length_penalty_type: Literal["constant_over_n_std", "zero_over_max"] = "constant_over_n_std"
    """`zero_over_max` takes the whole reward from a rollout that is longer than every passing one of the profile."""
    profiled_length_n_std: NonNegativeFloat = 1.0
    """Long is this many standard deviations above the mean of the profile's passing lengths."""
    profiled_length_min_samples: PositiveInt = 2
    """A profile with fewer passing rollouts is ignored."""
    profiled_reward_correct_threshold: float = 0.0
    """A rollout of the profile passes above this value of `profiled_rewards`."""

    def amount(self, key: str, channel: Channel) -> float:
        """The setting whose name is `key` with the channel in its braces."""
        return float(getattr(self, key.format(channel)))

    @property
    def needs_tokenizer(self) -> bool:
        by_part = [name for name in self.changed(*type(self).model_fields) if "reasoning" in name or "answer" in name]
        parts = bool(by_part) or self.group_length_penalty_profile_gate_channel != "total"
        return self.enabled and (self.length_type == "tokens" or (parts and self.length_type != "chars"))

    @property
    def adds_bonus(self) -> bool:
        keys = ("{}_bonus", "group_{}_length_penalty_coeff")
        return self.enabled and any(self.amount(key, channel) for key in keys for channel in CHANNELS)

    @property
    def uses_profile(self) -> bool:
        return bool(self.profiled_length_penalty) or self.profiled_length_penalty_type == "zero_over_max"

    def conflicts(self) -> Conflicts:
        for channel in CHANNELS:
            if bool(self.amount("{}_zmad_threshold", channel)) != bool(self.amount("{}_zmad_penalty", channel)):
                yield f"{channel}_zmad_threshold", f"and {channel}_zmad_penalty must be set together"
        if self.profiled_length_penalty_type == "zero_over_max":
            yield from self.without_effect("with zero_over_max", "profiled_length_penalty", "profiled_length_n_std")


class Band(Settings):
    a: NonNegativeFloat
    """Up to this length the whole reward is kept."""
    b: NonNegativeFloat
    """From `a` to this length the share that is kept falls to `f`."""
    f: Annotated[float, Field(ge=0, le=1)]
    """The share that is kept beyond `b`."""

    def conflicts(self) -> Conflicts:
        if self.b <= self.a:
            yield "b", "must be above a"


class BandSettings(Settings):
    enabled: bool = True
    """False switches the defaults off. A row's own bands still hold where a `profile_band_` key asks for them."""
    defaults: dict[Channel, Band] = Field(default_factory=dict)
    """The band of `reasoning`, `answer` or `total`, for the rows whose `profile_band` has none."""


class LengthPenaltySettings(StageSettings):
    default: LengthRules = LengthRules()
    agent_overrides: dict[str, LengthRules | None] = Field(default_factory=dict)
    """For an environment or a Gym agent, the keys of `default` that differ."""
    profile_band: BandSettings = BandSettings()

    @field_validator("agent_overrides")
    @classmethod
    def _complete(cls, overrides: dict[str, LengthRules | None], info: ValidationInfo) -> dict[str, LengthRules]:
        default: LengthRules = info.data.get("default", LengthRules())
        return {
            name: default.model_copy(update=rules.model_dump(exclude_unset=True)) if rules else default
            for name, rules in overrides.items()
        }

    @field_serializer("agent_overrides")
    def _differences(self, overrides: dict[str, LengthRules]) -> dict[str, dict[str, object]]:
        """So that in a saved config too, a change of `default` reaches the other keys."""
        return {
            name: {key: value for key, value in rules if value != getattr(self.default, key)}
            for name, rules in overrides.items()
        }

    @field_validator("profile_band")
    @classmethod
    def _switched(cls, bands: BandSettings) -> BandSettings:
        return bands if bands.enabled else BandSettings(enabled=False)

    def rules_for(self, environment: str | None) -> LengthRules:
        """The environment's rules, in which each band that has a default is switched on unless they say otherwise."""
        rules = self.agent_overrides.get(environment or "") or self.default
        flags = (f"profile_band_{channel}" for channel in self.profile_band.defaults)
        return rules.model_copy(update={flag: True for flag in flags if getattr(rules, flag) is None})

    def _all_rules(self) -> list[LengthRules]:
        return [self.rules_for(name) for name in (None, *self.agent_overrides)]

    @property
    def needs_tokenizer(self) -> bool:
        return any(rules.needs_tokenizer for rules in self._all_rules())

    @property
    def adds_bonus(self) -> bool:
        return any(rules.adds_bonus for rules in self._all_rules())

    def build(self, context: StageContext) -> Stage:
        effort = next((stage for stage in context.earlier if isinstance(stage, EffortSettings)), None)
        return LengthPenalty(self, effort, context.tokenizer)


@dataclass(frozen=True, slots=True)
class Profile:
    """What a row says about the lengths that it needs."""

    passing_lengths: Sequence[float]
    bands: Mapping[Channel, Band]


class LengthPenalty:
    def __init__(self, settings: LengthPenaltySettings, effort: EffortSettings | None, tokenizer: Any) -> None:
        self._rules_for = cache(settings.rules_for)
        self._bands = settings.profile_band.defaults
        self._effort = effort
        self._tokenizer = tokenizer

    def profile(self, environment: str, row: Row) -> Profile:
        """Raises `BadInput` if the row's is wrong."""
        rules = self._rules_for(environment)
        bands = dict(self._bands)
        if rules.group_length_penalty_profile_gate or any(getattr(rules, f"profile_band_{c}") for c in CHANNELS):
            own = mapping_of(row.get("profile_band"), "profile_band")
            bands |= {channel: _band(own[channel], channel) for channel in CHANNELS if own.get(channel)}
        return Profile(_passing_lengths(row, rules) if rules.uses_profile else (), bands)

    def __call__(self, group: Group) -> list[Change]:
        rules = self._rules_for(group.task.env)
        rewards = group.rewards
        has_components = any(rollout.shaped.components for rollout in group.rollouts)
        if rules.enabled and has_components and rules.profiled_length_penalty_type == "zero_over_max":
            raise NotScored("zero_over_max cannot be applied to a reward that has components")
        binary = all(min(abs(reward), abs(reward - 1)) <= _BINARY_TOLERANCE for reward in rewards)
        non_binary = not binary and rules.correct_reward_threshold is None
        low_effort = self._effort is not None and self._effort.applies_to(group.task)
        new = rewards
        if rules.enabled and not (has_components or non_binary or low_effort):
            profile = self.profile(group.task.env, group.task.row)
            new = _LengthTerms(rules, profile, rewards, cache(partial(self._lengths, group, rules))).rewards()
        return [_change(before, after, non_binary) for before, after in zip(rewards, new, strict=True)]

    def _lengths(self, group: Group, rules: LengthRules, channel: Channel) -> list[int]:
        return [self._length(rollout.completion, rules, channel) for rollout in group.rollouts]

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


class _LengthTerms:
    """`lengths` is asked only for the channels that a rule uses, since measuring one may need the tokenizer."""

    def __init__(
        self, rules: LengthRules, profile: Profile, rewards: Sequence[float], lengths: Callable[[Channel], list[int]]
    ) -> None:
        self._rules = rules
        self._profile = profile
        self._rewards = rewards
        self._lengths = lengths
        threshold = 0.5 if rules.correct_reward_threshold is None else rules.correct_reward_threshold
        self._correct = [index for index, reward in enumerate(rewards) if reward > threshold]

    def rewards(self) -> list[float]:
        relative = dict.fromkeys(self._correct, 0.0)
        if len(self._correct) > 1:
            for channel in CHANNELS:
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
        coefficient = self._rules.amount("group_{}_length_penalty_coeff", channel)
        if coefficient and self._gate_is_open():
            weights = lowness([self._lengths(channel)[index] for index in self._correct])
            yield from ((index, coefficient * weight) for index, weight in zip(self._correct, weights, strict=True))

    def _gate_is_open(self) -> bool:
        rules = self._rules
        if not rules.group_length_penalty_profile_gate:
            return True
        band = self._profile.bands.get(rules.group_length_penalty_profile_gate_channel)
        if band is None:
            return False
        lengths = self._lengths(rules.group_length_penalty_profile_gate_channel)
        members = self._correct if rules.group_length_penalty_profile_gate_positive_only else range(len(lengths))
        limit = band.a if rules.group_length_penalty_profile_gate_field == "a" else band.b
        return fmean(lengths[index] for index in members) > limit

    def _outliers(self, channel: Channel) -> Iterator[tuple[int, float]]:
        threshold = self._rules.amount("{}_zmad_threshold", channel)
        if not threshold:
            return
        lengths = {index: self._lengths(channel)[index] for index in self._correct}
        middle = median(lengths.values())
        deviation = median(abs(length - middle) for length in lengths.values())
        if deviation and deviation >= _LEAST_RELATIVE_MAD * middle:
            for index, length in lengths.items():
                if _MAD_TO_Z * (length - middle) / deviation > threshold:
                    yield index, -self._rules.amount("{}_zmad_penalty", channel)

    def _pass_rate_cost(self, index: int) -> float:
        weight = self._rules.pass_rate_length_penalty_weight
        if not weight:
            return 0.0
        lengths = self._lengths("total")
        longest = max(lengths[each] for each in self._correct)
        return weight * len(self._correct) / len(lengths) * lengths[index] / max(longest, 1)

    def _profile_cost(self, index: int, *, waived: bool) -> float:
        rules = self._rules
        passing = self._profile.passing_lengths
        if not rules.profiled_length_penalty or not passing or waived:
            return 0.0
        limit = fmean(passing) + rules.profiled_length_n_std * (stdev(passing) if len(passing) > 1 else 0)
        return rules.profiled_length_penalty * (self._lengths("total")[index] >= limit)

    def _kept_share(self, index: int) -> float:
        passing = self._profile.passing_lengths
        share = 1.0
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
    threshold = rules.profiled_reward_correct_threshold
    passing = [length for reward, length in zip(rewards, lengths, strict=True) if reward > threshold]
    return passing if len(passing) >= rules.profiled_length_min_samples else []


def _band(value: Any, channel: Channel) -> Band:
    try:
        band = Band.model_validate({key: value.get(key) for key in Band.model_fields})
    except (pydantic.ValidationError, AttributeError):
        band = None
    if band is None or any(band.conflicts()):
        raise BadInput(f"profile_band.{channel} should have a < b and 0 <= f <= 1, not {value!r:.60}")
    return band

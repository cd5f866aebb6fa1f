from typing import Annotated, Literal, TypeAlias, get_args

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationInfo, field_serializer, field_validator

from ramet.settings import Conflicts, Settings

Channel: TypeAlias = Literal["reasoning", "answer", "total"]
CHANNELS: tuple[Channel, ...] = get_args(Channel)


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
    def encodes(self) -> bool:
        """Whether a length has to be measured with the tokenizer."""
        by_part = [name for name in self.changed(*type(self).model_fields) if "reasoning" in name or "answer" in name]
        parts = bool(by_part) or self.group_length_penalty_profile_gate_channel != "total"
        return self.enabled and (self.length_type == "tokens" or (parts and self.length_type != "chars"))

    @property
    def can_raise(self) -> bool:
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


class LengthPenaltySettings(Settings):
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
        """With the flag of each band that has a default decided."""
        rules = self.agent_overrides.get(environment or "") or self.default
        flags = (f"profile_band_{channel}" for channel in self.profile_band.defaults)
        return rules.model_copy(update={flag: True for flag in flags if getattr(rules, flag) is None})

    @property
    def all_rules(self) -> list[LengthRules]:
        return [self.rules_for(name) for name in (None, *self.agent_overrides)]

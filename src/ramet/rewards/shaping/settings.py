from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from ramet.rewards.shaping.length_settings import LengthPenaltySettings
from ramet.settings import Conflicts, Settings

Text = Annotated[str, Field(min_length=1)]


class EffortSettings(Settings):
    low_string: str = ""
    """A prompt asks for low effort if its last user message holds this text. Empty switches the stage off."""
    low_weight: NonNegativeFloat = 0.0
    """The share by which an answer of no length would gain, up to 1. 0 switches the stage off."""
    low_penalty: NonNegativeFloat = 1.0
    """The weight of the cost beyond `low_ub`."""
    low_ub: PositiveInt = 64000
    """The generated tokens at which the gain turns into a cost."""

    @property
    def enabled(self) -> bool:
        return bool(self.low_string and self.low_weight)


class TokenIdSettings(Settings):
    unwanted: list[NonNegativeInt] | None = None
    """The ids that `penalize_unwanted_tokens` looks for."""
    think_open: NonNegativeInt | None = None
    """The id of the opening think tag. Null takes the tokenizer's, if the tag is one token."""
    think_close: NonNegativeInt | None = None
    """The same for the closing tag."""


class PenaltySettings(Settings):
    penalize_duplicated_reasoning: bool = False
    """Take the reward away if a reply's text repeats its reasoning."""
    penalize_empty_final_answer: bool = False
    """Take it away if the last text is blank, unless the rollout ends with a tool call as its answer."""
    penalize_unwanted_tokens: bool = False
    """Take it away if one of `token_ids.unwanted` was sampled."""
    penalize_malformed_think_tag: bool = False
    """Take it away if the think tags of a reply do not fit its prompt."""
    model_opens_thinking: bool = True
    """After a prompt without think tags, a reply may start with the opening tag, as Qwen3's do. False is NeMo RL's
    rule, under which only a prompt may open it."""
    token_ids: TokenIdSettings = TokenIdSettings()

    def conflicts(self) -> Conflicts:
        if self.penalize_unwanted_tokens and not self.token_ids.unwanted:
            yield "token_ids.unwanted", "is required by penalize_unwanted_tokens"
        if not self.penalize_unwanted_tokens and self.token_ids.unwanted:
            yield "token_ids.unwanted", "has no effect without penalize_unwanted_tokens"
        if not self.penalize_malformed_think_tag:
            condition = "without penalize_malformed_think_tag"
            yield from self.without_effect(condition, "model_opens_thinking")
            for name, reason in self.token_ids.without_effect(condition, "think_open", "think_close"):
                yield f"token_ids.{name}", reason


class ScalingSettings(Settings):
    enabled: bool = True
    """False switches the stage off, and keeps its settings."""
    source_min: float = 0.0
    """A lower reward is raised to this."""
    source_max: float = 1.0
    """A higher reward is lowered to this."""
    target_min: float = 0.0
    """What `source_min` becomes."""
    target_max: float = 1.0
    """What `source_max` becomes."""

    def conflicts(self) -> Conflicts:
        for interval in ("source", "target"):
            if getattr(self, f"{interval}_max") <= getattr(self, f"{interval}_min"):
                yield f"{interval}_max", f"must be above {interval}_min"


class OverlongSettings(Settings):
    enabled: bool = True
    """False switches the stage off, and keeps its settings."""
    stop_properly_penalty_coef: Annotated[float, Field(ge=0, le=1)] | None = None
    """A truncated rollout keeps this share of a positive reward. It cannot be combined with the keys below."""
    max_response_length: PositiveInt | None = None
    """DAPO: the generated tokens at which the whole penalty is due."""
    overlong_buffer_length: PositiveInt | None = None
    """DAPO: the penalty grows from 0 over this many tokens before that."""
    overlong_buffer_penalty: NonNegativeFloat | None = None
    """DAPO: the whole penalty."""

    def conflicts(self) -> Conflicts:
        dapo = ("max_response_length", "overlong_buffer_length", "overlong_buffer_penalty")
        if self.enabled and self.stop_properly_penalty_coef is not None:
            yield from self.without_effect("with stop_properly_penalty_coef", *dapo)
        elif self.enabled and (missing := [name for name in dapo if getattr(self, name) is None]):
            yield from ((name, "is required, unless stop_properly_penalty_coef is set") for name in missing)
        elif self.enabled and (self.overlong_buffer_length or 0) > (self.max_response_length or 0):
            yield "overlong_buffer_length", "is above max_response_length"


class ShapingSettings(Settings):
    effort_levels: EffortSettings | None = None
    reward_penalties: PenaltySettings = PenaltySettings()
    length_penalty: LengthPenaltySettings | None = None
    reward_scaling: ScalingSettings | None = None
    reward_shaping: OverlongSettings | None = None
    invalid_tool_call_advantage: float | None = None
    """Replaces the advantage of a turn with a malformed tool call. Typically -5."""
    malformed_thinking_advantage: float | None = None
    """Replaces the advantage of a turn with a stray think tag, unless the key above applies."""
    invalid_tool_call_patterns: list[Text] = Field(
        default=["<tool_call>", "</tool_call>", "<function_call>", "</function_call>"]
    )
    """Text that marks a tool call as malformed if it is left in a reply."""
    thinking_tags: list[Text] = Field(default=["<think>", "</think>"], min_length=2, max_length=2)
    """The opening and the closing tag."""

    @property
    def needs_tokenizer(self) -> bool:
        encodes = self.length_penalty is not None and any(rules.encodes for rules in self.length_penalty.all_rules)
        return encodes or self.reward_penalties.penalize_malformed_think_tag

    def conflicts(self) -> Conflicts:
        if self.invalid_tool_call_advantage is None:
            yield from self.without_effect("without invalid_tool_call_advantage", "invalid_tool_call_patterns")
        if self.malformed_thinking_advantage is None and not self.reward_penalties.penalize_malformed_think_tag:
            yield from self.without_effect("without a rule on think tags", "thinking_tags")

    def cautions(self) -> Iterator[str]:
        """What is allowed, but probably not meant."""
        effort, scaling = self.effort_levels, self.reward_scaling
        if effort and not effort.enabled:
            yield "shaping.effort_levels is off: it needs both a low_string and a low_weight above 0."
        bonuses = self.length_penalty is not None and any(rules.can_raise for rules in self.length_penalty.all_rules)
        if scaling and scaling.enabled and scaling.source_max <= 1 and (bonuses or (effort and effort.enabled)):
            yield (
                f"shaping.reward_scaling clamps rewards at {scaling.source_max:g}, which erases the bonuses of the "
                "stages before it. Raise its source_max."
            )

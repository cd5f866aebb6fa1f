"""`shaping.reward_penalties`: format errors that set a rollout's reward to 0."""

from collections.abc import Callable, Mapping
from functools import partial

from pydantic import NonNegativeInt

from ramet.errors import ConfigError, NotScored
from ramet.ids import Ids
from ramet.records import Completion, Message, Turn
from ramet.rewards.group import Group
from ramet.rewards.shaping.stage import Change, Stage, StageContext, StageSettings
from ramet.rewards.shaping.turns import has_stray_tag
from ramet.settings import Conflicts, Settings


class TokenIdSettings(Settings):
    unwanted: list[NonNegativeInt] | None = None
    """The ids that `penalize_unwanted_tokens` looks for."""
    think_open: NonNegativeInt | None = None
    """The id of the opening think tag. Null takes the tokenizer's, if the tag is one token."""
    think_close: NonNegativeInt | None = None
    """The same for the closing tag."""


class PenaltySettings(StageSettings):
    penalize_duplicated_reasoning: bool = False
    """Set the reward to 0 if a reply's text repeats its reasoning."""
    penalize_empty_final_answer: bool = False
    """Set the reward to 0 if the last text is blank, unless the rollout ends with a tool call as its answer."""
    penalize_unwanted_tokens: bool = False
    """Set the reward to 0 if one of `token_ids.unwanted` was sampled."""
    penalize_malformed_think_tag: bool = False
    """Set the reward to 0 if the think tags of a reply do not fit its prompt."""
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

    @property
    def needs_tokenizer(self) -> bool:
        return self.penalize_malformed_think_tag

    def build(self, context: StageContext) -> Stage | None:
        rules: dict[str, Callable[[Completion], bool]] = {}
        if self.penalize_duplicated_reasoning:
            rules["reasoning_equal_to_final_answer_rate"] = _repeats_reasoning
        if self.penalize_empty_final_answer:
            rules["empty_final_answer_rate"] = _ends_empty
        if self.penalize_unwanted_tokens:
            rules["unwanted_token_rate"] = partial(_has_any_token, frozenset(self.token_ids.unwanted or ()))
        if self.penalize_malformed_think_tag:
            rules["malformed_think_tag_rate"] = _ThinkTags(self, context).are_malformed
        return partial(_shape, rules) if rules else None


def _shape(rules: Mapping[str, Callable[[Completion], bool]], group: Group) -> list[Change]:
    changes = []
    for rollout in group.rollouts:
        broken = {name: float(rule(rollout.completion)) for name, rule in rules.items()}
        # A negative reward stays, or a bad answer would gain by being malformed too.
        changes.append(Change(0.0 if any(broken.values()) and rollout.reward > 0 else 1.0, metrics=broken))
    return changes


def _has_any_token(unwanted: frozenset[int], completion: Completion) -> bool:
    if not any(turn.token_ids for turn in completion.turns):
        raise NotScored("penalize_unwanted_tokens needs token ids, and this rollout has none")
    return any(not unwanted.isdisjoint(turn.token_ids) for turn in completion.turns)


def _repeats_reasoning(completion: Completion) -> bool:
    pairs = ((r.message.get("reasoning_content", "").strip(), r.message["content"].strip()) for r in completion.replies)
    return any(reasoning and reasoning == text for reasoning, text in pairs)


def _ends_empty(completion: Completion) -> bool:
    messages = [reply.message for reply in completion.replies]
    unanswered = completion.end_reason == "completed" and completion.messages[-1]["role"] != "tool"
    if unanswered and messages[-1].get("tool_calls"):
        return False
    texts = (message["content"] for message in reversed(messages) if message["content"] or "tool_calls" not in message)
    return not next(texts, "").strip()


class _ThinkTags:
    """Looks at a reply's message, at its ids if the tags have any, and at its text, for tags spelt in pieces."""

    def __init__(self, settings: PenaltySettings, context: StageContext) -> None:
        self._tags = context.thinking_tags
        self._may_open = settings.model_opens_thinking
        self._tokenizer = context.tokenizer
        given = (settings.token_ids.think_open, settings.token_ids.think_close)
        encoded = (self._tokenizer.encode(tag, add_special_tokens=False) for tag in self._tags)
        known = [[id_] if id_ is not None else tokens for id_, tokens in zip(given, encoded, strict=True)]
        self._ids = [tokens[0] for tokens in known] if all(len(tokens) == 1 for tokens in known) else None
        if self._ids is None and given != (None, None):
            raise ConfigError(
                "shaping.reward_penalties.token_ids: needs both think_open and think_close, as the missing tag is "
                "not one token"
            )

    def are_malformed(self, completion: Completion) -> bool:
        earlier = None
        for reply in completion.replies:
            new_prompt = reply.turn.prompt_ids[reply.turn.kept_from(earlier) if earlier else 0 :]
            if has_stray_tag(reply.message, self._tags) or self._breaks(reply.turn, new_prompt, reply.message):
                return True
            earlier = reply.turn
        return False

    def _breaks(self, turn: Turn, new_prompt: Ids, message: Message) -> bool:
        opening, closing = self._tags
        if not turn.token_ids:
            return any(tag in message.get("reasoning_content", "") for tag in self._tags)
        text: str = self._tokenizer.decode(turn.token_ids.tolist())
        tagged = self._tokenizer.decode(new_prompt[-16:].tolist()).rstrip().endswith((opening, closing))
        if self._ids is not None:
            tagged = any(token in self._ids for token in new_prompt)
        opens = self._may_open and not tagged and text.lstrip().startswith(opening)
        if text.count(opening) > opens or text.count(closing) > 1:
            return True
        if self._ids is None:
            return False
        opened, closed = (new_prompt.count(token) for token in self._ids)
        found = [turn.token_ids.count(token) for token in self._ids]
        return opened - closed not in (0, 1) or found != [opens, opened - closed + opens]

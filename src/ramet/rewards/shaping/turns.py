"""Format errors that replace the advantage of the turn that made them, and leave the reward alone."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from ramet.chat.calls import INVALID_CALL
from ramet.records import Completion, Message
from ramet.settings import Conflicts, Settings

Text = Annotated[str, Field(min_length=1)]


class TurnPenaltySettings(Settings):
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

    def conflicts(self) -> Conflicts:
        if self.invalid_tool_call_advantage is None:
            yield from self.without_effect("without invalid_tool_call_advantage", "invalid_tool_call_patterns")

    def turn_advantages(self, completion: Completion) -> tuple[tuple[float | None, ...], dict[str, float]]:
        """What replaces each turn's advantage, and the counts of the errors."""
        messages = [reply.message for reply in completion.replies]
        rules = {}  # The last rule that applies wins.
        if self.malformed_thinking_advantage is not None:
            faults = [has_stray_tag(message, self.thinking_tags) for message in messages]
            rules["num_malformed_thinking"] = self.malformed_thinking_advantage, faults
        if self.invalid_tool_call_advantage is not None:
            faults = [has_invalid_call(message, self.invalid_tool_call_patterns) for message in messages]
            rules["num_invalid_tool_calls"] = self.invalid_tool_call_advantage, faults
        values: list[float | None] = [None] * len(messages)
        counts: dict[str, float] = {}
        for name, (advantage, faults) in rules.items():
            values = [advantage if fault else value for fault, value in zip(faults, values, strict=True)]
            counts |= {name: sum(faults), "num_assistant_messages": len(messages)}
        is_overridden = any(value is not None for value in values)
        return tuple(values) if is_overridden else (), counts


def has_invalid_call(message: Message, patterns: Sequence[str]) -> bool:
    if message.get("tool_calls"):
        return any(call["function"]["name"] == INVALID_CALL for call in message["tool_calls"])
    return any(pattern in (message["content"] or message.get("reasoning_content", "")) for pattern in patterns)


def has_stray_tag(message: Message, tags: Sequence[str]) -> bool:
    if message.get("tool_calls"):
        return False
    if message["content"]:
        return any(tag in message["content"] for tag in tags)
    return any(message.get("reasoning_content", "").count(tag) > 1 for tag in tags)

"""What the list of groups shows of a group, read without building its tokens."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

_PREVIEW_HEAD, _PREVIEW_TAIL = 70, 130


class _Turn(msgspec.Struct, gc=False):
    kept: int
    prompt_ids: msgspec.Raw
    token_ids: msgspec.Raw
    usage: tuple[int, int] | None = None


class Line(msgspec.Struct, gc=False):
    group_id: str
    env: str
    messages: msgspec.Raw
    turns: list[_Turn]
    source: str = ""
    row_index: int = 0
    answer: str = ""
    raw_reward: float | None = None
    reward: float | None = None
    error: str | None = None
    outcome: str | None = None
    masked: str | None = None
    set: str | None = None
    end_reason: str = "completed"
    truncated: bool = False
    tool_errors: int = 0


read_line = msgspec.json.Decoder(Line).decode


@dataclass(slots=True)
class Summary:
    """A group's lines lie together in its file, from `start` to `end`."""

    file: str
    start: int
    end: int
    identity: dict[str, Any]
    rewards: list[float | None] = field(default_factory=list)
    flags: set[str] = field(default_factory=set)
    tokens: int = 0
    answer: str = ""
    best: float | None = None

    @classmethod
    def opened_by(cls, line: Line, file: str, start: int) -> "Summary":
        identity = {name: getattr(line, name) for name in ("group_id", "env", "source", "row_index", "outcome", "set")}
        return cls(file, start, start, identity | {"prompt": _preview(_question(line))})

    def add(self, line: Line, end: int) -> None:
        reward = line.raw_reward
        if not self.rewards or (reward is not None and (self.best is None or reward > self.best)):
            self.best = reward
            self.answer = _preview(line.answer)
        self.end = end
        self.rewards.append(reward)
        self.flags.update(_flags(line))
        for turn in line.turns:
            self.tokens += turn.usage[1] if turn.usage else _length(turn.token_ids)

    def row(self) -> dict[str, Any]:
        return self.identity | {
            "file": self.file,
            "answer": self.answer,
            "rewards": self.rewards,
            "tokens": round(self.tokens / len(self.rewards), 1),
            "flags": sorted(self.flags),
        }


def _flags(line: Line) -> list[str]:
    found = {
        "unscored": line.error is not None,
        "truncated": line.truncated,
        "max_turns": line.end_reason == "max_turns",
        "tool_errors": line.tool_errors,
        "masked": line.masked,
        "shaped": line.reward != line.raw_reward,
        "branched": len(line.turns) > 1 and _branches(line.turns),
    }
    return [name for name, holds in found.items() if holds]


def _branches(turns: list[_Turn]) -> bool:
    known = 0
    for turn in turns:
        if turn.kept < known:
            return True
        known = turn.kept + _length(turn.prompt_ids) + _length(turn.token_ids)
    return False


def _length(ids: msgspec.Raw) -> int:
    return bytes(ids).count(b",") + 1 if len(ids) > len(b"[]") else 0


def _question(line: Line) -> str:
    """The last user message before the model's own, as earlier ones may be examples that every row has."""
    messages = msgspec.json.decode(line.messages, type=list[dict[str, Any]])
    replies = [place for place, message in enumerate(messages) if message.get("role") == "assistant"]
    opening = messages[: replies[-len(line.turns) :][0]] if replies and line.turns else messages
    asked = [message for message in opening if message.get("role") == "user"] or opening
    return str(asked[-1].get("content") or "") if asked else ""


def _preview(text: str) -> str:
    if len(text) > _PREVIEW_HEAD + _PREVIEW_TAIL:
        text = f"{text[:_PREVIEW_HEAD]} … {text[-_PREVIEW_TAIL:]}"
    return " ".join(text.split())

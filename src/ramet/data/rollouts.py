"""A run's saved rollouts as rows, and choosing rows by their reward."""

from collections import Counter

from ramet.chat.calls import INVALID_CALL
from ramet.chat.messages import messages_of
from ramet.data.settings import SourceSettings
from ramet.errors import BadInput
from ramet.records import Message, Row


def is_rollout(row: Row) -> bool:
    turns = row.get("turns")
    has_turns = isinstance(turns, list) and all(isinstance(turn, dict) and "message" in turn for turn in turns)
    return has_turns and "group_id" in row and "end_reason" in row


def reason_to_leave_out(row: Row, source: SourceSettings) -> str | None:
    if source.min_reward is not None and not _reward(row) >= source.min_reward:
        return "whose reward does not reach min_reward"
    if not is_rollout(row):
        return None
    if row.get("error") or not _replies(row):
        return "with an error or no valid reply"
    if row.get("truncated") and not source.allow_truncated:
        return "truncated, which allow_truncated would keep"
    return None


def from_rollout(line: Row) -> Row:
    """Only the model's own valid replies are there to be imitated. Any other assistant message gets the weight 0."""
    if not line.get("tools") and any(reply.get("tool_calls") for reply in _replies(line)):
        raise BadInput("the rollout calls tools, but has no `tools`. Add those that it was offered, or sample it again")
    replies = Counter(map(_gist, _replies(line)))
    messages = list(messages_of(line.get("messages"), "messages"))
    for message in reversed(messages):
        if message["role"] == "assistant":
            replies[_gist(message)] -= 1
            if replies[_gist(message)] < 0:
                message["weight"] = 0
    return {field: value for field, value in line.items() if field != "turns"} | {"messages": messages}


def _reward(row: Row) -> float:
    if "reward" not in row:
        raise BadInput(f"min_reward needs a reward; the row has {list(row)}. Name it with `columns: {{reward: ...}}`")
    try:
        return float("nan" if row["reward"] in (None, "") else row["reward"])
    except (TypeError, ValueError) as error:
        raise BadInput(f"min_reward needs a number as the reward, not {row['reward']!r:.60}") from error


def _replies(line: Row) -> list[Message]:
    replies = (messages_of([turn["message"]], "turns")[0] for turn in line["turns"])
    return [reply for reply in replies if INVALID_CALL not in _gist(reply)[1:]]


def _gist(message: Message) -> tuple[str, ...]:
    """Its text and the tools that it calls, which an agent keeps when it passes the message back."""
    return message["content"].strip(), *(call["function"]["name"] for call in message.get("tool_calls", ()))

"""Saved replies in place of a model, so that a rollout is graded again by the path that first graded it."""

from collections import deque
from collections.abc import Iterable

from ramet.chat.messages import without_token_fields
from ramet.chat.parsing import rechecked, split_reasoning
from ramet.engines.base import Dialogue
from ramet.errors import EpisodeOver, NotScored
from ramet.records import Message, Prompt, Reply, Sampling, Tool, Turn


class Replay(Dialogue):
    """`unplayed` holds the replies that the environment has not asked for.

    If it asks for more than there are, the rollout had met a limit, unless it is known to have `failed`.
    """

    def __init__(self, replies: Iterable[Reply], *, failed: bool = False) -> None:
        self.unplayed = deque(replies)
        self._failed = failed or not self.unplayed

    async def reply(self, prompt: Prompt, sampling: Sampling, seed: int) -> Reply:
        if not self.unplayed:
            raise (NotScored if self._failed else EpisodeOver)("the saved rollout breaks off before its end")
        saved = self.unplayed.popleft()
        return Reply(_with_checked_calls(saved.message, prompt.tools), saved.turn)


class NoModel(Dialogue):
    """The model of a route whose episodes all bring their own dialogues."""

    def open(self, *, ordered: bool = True) -> Dialogue:
        return self

    async def reply(self, prompt: Prompt, sampling: Sampling, seed: int) -> Reply:
        raise NotScored("a model call was made that is no part of the rollout, and no model is loaded")


def replies_in(messages: Iterable[Message], *, cut_short: bool) -> list[Reply]:
    """The assistant's messages, as replies without tokens. No message at all counts as an empty one."""
    said = [
        _with_reasoning_apart(without_token_fields(message)) for message in messages if message["role"] == "assistant"
    ]
    said = said or [{"role": "assistant", "content": ""}]
    return [
        Reply(message, Turn((), (), (), (), "length" if cut_short and message is said[-1] else "end_token"))
        for message in said
    ]


def _with_reasoning_apart(message: Message) -> Message:
    reasoning, text = split_reasoning(message["content"])
    return message | {"content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def _with_checked_calls(message: Message, tools: tuple[Tool, ...]) -> Message:
    """Another program's rollout may hold calls that were never checked."""
    if not message.get("tool_calls") or not tools:
        return message
    calls = [rechecked(call["id"], call["function"], tools) for call in message["tool_calls"]]
    return message | {"tool_calls": calls}

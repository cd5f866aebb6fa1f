"""Saved replies in place of a model, so that a rollout is graded again by the path that first graded it."""

from collections import deque
from collections.abc import Iterable, Sequence

from ramet.chat.calls import rechecked
from ramet.chat.messages import TOKEN_FIELDS, turn_of, without_token_fields
from ramet.chat.parsing.delimited import DelimitedParser
from ramet.engines.base import ChatClient, ChatModel, LabelProbabilities
from ramet.errors import EpisodeOver, NotScored
from ramet.ids import Ids
from ramet.records import Message, Prompt, Reply, Sampling, Tool, Turn


class Replay(ChatClient):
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
        return Reply(
            _with_checked_calls(saved.message, prompt.tools), saved.turn, prompt if prompt.raw is None else None
        )


class NoModel(ChatClient, ChatModel):
    """The model of a route whose episodes all bring their own chat clients."""

    def open(self, *, ordered: bool = True) -> ChatClient:
        return self

    async def label_probabilities(
        self, prompts: Sequence[Prompt], labels: Sequence[str]
    ) -> list[LabelProbabilities | Exception]:
        return [NotScored("no model is loaded")] * len(prompts)

    async def reply(self, prompt: Prompt, sampling: Sampling, seed: int) -> Reply:
        raise NotScored("a model call was made that is no part of the rollout, and no model is loaded")


def replies_in(messages: Iterable[Message], *, cut_short: bool, num_tokens: int = 0) -> list[Reply]:
    """The assistant's messages as replies. No message at all counts as an empty one.

    If they do not all carry their token ids, the last is given the `num_tokens` that they have together.
    """
    said = [message for message in messages if message["role"] == "assistant"] or [{"role": "assistant", "content": ""}]
    replies = []
    for message in said:
        last = message is said[-1]
        turn = Turn(Ids(), Ids(), (), (), "length" if cut_short and last else "end_token", (0, num_tokens * last))
        if all(each.get(TOKEN_FIELDS[1]) for each in said):
            prompt_ids, token_ids, logprobs = (tuple(message.get(name) or ()) for name in TOKEN_FIELDS)
            turn = turn_of(prompt_ids, token_ids, logprobs, turn.finish_reason)
        replies.append(Reply(_with_reasoning_apart(without_token_fields(message)), turn))
    return replies


def _with_reasoning_apart(message: Message) -> Message:
    reasoning, text, *_ = DelimitedParser().parse(message["content"], ())
    return message | {"content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def _with_checked_calls(message: Message, tools: tuple[Tool, ...]) -> Message:
    """Another program's rollout may hold calls that were never checked."""
    if not message.get("tool_calls") or not tools:
        return message
    calls = [rechecked(call["id"], call["function"], tools) for call in message["tool_calls"]]
    return message | {"tool_calls": calls}

"""Keeps a multi-turn episode's sampled token ids as the start of its next prompt.

Decoding and encoding again gives other ids, and a template writes a tool call in its own spacing. So each reply leaves
a mark: the template's text up to the end of that reply, paired with the ids that the model really saw and sampled. A
prompt whose text starts with a mark's text gets that mark's ids, and only the rest is encoded. If the history was
rewritten, an earlier mark or none matches, and the episode branches there.
"""

import sys
from bisect import insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from ramet.chat.calls import as_served
from ramet.chat.format import ChatFormat
from ramet.chat.incremental import Encoder, Renderer
from ramet.chat.messages import TOKEN_FIELDS
from ramet.ids import Ids
from ramet.records import FinishReason, Message, Prompt, Turn

_REMEMBERED_TURNS = 1 << 17
_HUGE_TEXT_LENGTH = 1 << 20
_ENDING_LENGTH = 32


@dataclass(frozen=True, slots=True)
class _Mark:
    """Holds the text's length and hash, since every turn's text together would grow with the square of the turns."""

    length: int
    ending: str
    digest: int
    turn: Turn

    def starts(self, text: str) -> bool:
        """The ending spares hashing the text for each of the marks that a rewritten history has left behind."""
        return text.endswith(self.ending, 0, self.length) and hash(text[: self.length]) == self.digest


class SampledTurns:
    """Lets a caller without a transcript bring a turn's ids along, on that turn's message.

    They are taken only if they were sampled here, for the very conversation that they now come with.
    """

    def __init__(self) -> None:
        self._endings: OrderedDict[int, FinishReason] = OrderedDict()

    def note(self, through_reply: Prompt, turn: Turn) -> None:
        self._endings[_digest(through_reply, turn.prompt_ids, turn.token_ids)] = turn.finish_reason
        if len(self._endings) > _REMEMBERED_TURNS:
            self._endings.popitem(last=False)

    def carried_by(self, prompt: Prompt) -> list[tuple[Prompt, Turn]]:
        for index, message in reversed(list(enumerate(prompt.messages))):
            if TOKEN_FIELDS[0] in message:
                through_reply = replace(prompt, messages=prompt.messages[: index + 1])
                prompt_ids, token_ids = (tuple(message.get(name) or ()) for name in TOKEN_FIELDS[:2])
                ending = self._endings.get(_digest(through_reply, prompt_ids, token_ids))
                if ending:
                    return [(through_reply, Turn(Ids(prompt_ids), Ids(token_ids), (), (), ending))]
        return []


def _digest(conversation: Prompt, prompt_ids: Sequence[int], token_ids: Sequence[int]) -> int:
    said = [
        (message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())])
        for message in conversation.messages
    ]
    return hash((repr((said, conversation.tools)), repr(list(prompt_ids)), repr(list(token_ids))))


class Transcript:
    def __init__(
        self, chat: ChatFormat, sampled: SampledTurns | None = None, context_length: int = sys.maxsize
    ) -> None:
        self._chat = chat
        self._render = Renderer(chat)
        self._encode = Encoder(chat)
        self._context_length = context_length
        self._sampled = sampled
        self._marks: list[_Mark] = []
        self._unmarked: list[tuple[Prompt, Turn]] = []

    def prompt(self, prompt: Prompt) -> tuple[str, Ids]:
        """The prompt's text, and its ids, which end with a forced call's opening too.

        Raises `OutOfContext`, without encoding it, for one that is far too long.
        """
        if isinstance(prompt.raw, tuple):
            return "", Ids(prompt.raw)
        prompt = self._chat.spelled_out(prompt)
        for message in prompt.messages:
            # Even to escape and render such a text takes long. A template may drop most of a reply, though.
            if message["role"] != "assistant" and len(str(message["content"])) > _HUGE_TEXT_LENGTH:
                self._chat.check_length(str(message["content"]), self._context_length)
        if not self._unmarked and self._sampled:
            self._unmarked = self._sampled.carried_by(prompt)
        unmarked, self._unmarked = self._unmarked, []
        for through_reply, turn in unmarked:
            self._mark(through_reply, turn)
        text = prompt.raw if isinstance(prompt.raw, str) else self._render(prompt)
        opening = self._chat.opening(prompt, text)
        for mark in reversed(self._marks):
            # An empty reply's mark covers its whole prompt, and a forced call must not pass for what follows it.
            if mark.starts(text) and not (opening and mark.length == len(text)):
                ids = self._extend(mark.turn, text[mark.length :] + opening, raw=prompt.raw is not None)
                if ids:
                    return text, ids
        self._chat.check_length(text, self._context_length)
        return text, self._chat.with_start(self._encode(text + opening), raw=prompt.raw is not None)

    def has_wrong_prompt(self) -> bool:
        return self._render.has_failed()

    def reply_ids(self, prompt: Prompt, prompt_text: str, message: Message) -> Ids:
        prompt = self._chat.spelled_out(prompt)
        return Ids(self._chat.reply_ids(prompt, prompt_text, message, self._context_length, self._render))

    def add(self, prompt: Prompt, message: Message, turn: Turn, *, was_sampled: bool = True) -> None:
        """Note a reply. Its mark is made only if another call comes, so a single turn costs nothing."""
        if prompt.raw is None:
            prompt = self._chat.spelled_out(prompt)
            # The conversation may come back with the message as Ramet keeps it, or as an agent was given it.
            forms = [message] if as_served(message) is message else [message, as_served(message)]
            histories = [tuple(map(dict, (*prompt.messages, each))) for each in forms]
            conversations = [replace(prompt, messages=history, prefill="") for history in histories]
            self._unmarked = [(conversation, turn) for conversation in conversations]
            if self._sampled is not None and was_sampled:
                self._sampled.note(conversations[-1], turn)
        elif isinstance(prompt.raw, str):
            self._unmarked = [(replace(prompt, raw=prompt.raw + message["content"]), turn)]

    def _mark(self, through_reply: Prompt, turn: Turn) -> None:
        raw = through_reply.raw
        text = raw if isinstance(raw, str) else self._chat.text_through_reply(through_reply, self._render)
        if text is not None:
            # The longest is tried first, since one of a call's choices may be the start of another.
            insort(self._marks, _Mark(len(text), text[-_ENDING_LENGTH:], hash(text), turn), key=attrgetter("length"))

    def _extend(self, turn: Turn, text: str, *, raw: bool) -> Ids | None:
        self._chat.check_length(text, self._context_length)
        if raw:
            # Raw text says itself whether an end token follows.
            sampled = turn.token_ids[:-1] if turn.finish_reason == "end_token" else turn.token_ids
            return turn.prompt_ids + sampled + self._chat.encode(text)
        new = self._chat.after_turn(turn, text, self._encode)
        return None if new is None else turn.prompt_ids + turn.token_ids + new

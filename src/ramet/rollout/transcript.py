"""Keeps an episode's sampled ids as the start of its next prompt.

Decoding and encoding again gives other ids, and a template writes a tool call in its own spacing. So each reply leaves
a mark: the template's text up to the end of that reply, paired with the ids that the model really saw and sampled. A
prompt whose text starts with a mark's text gets that mark's ids, and only the rest is encoded. If the history was
rewritten, an earlier mark or none matches, and the episode branches there.
"""

from collections import OrderedDict
from dataclasses import dataclass, replace

from ramet.chat.messages import TOKEN_FIELDS
from ramet.records import FinishReason, Message, Prompt, Turn
from ramet.rollout.chat import ChatFormat

_REMEMBERED_TURNS = 1 << 17


@dataclass(frozen=True, slots=True)
class _Mark:
    """Holds the text's length and hash, since every turn's text together would grow with the square of the turns."""

    length: int
    digest: int
    turn: Turn


class Issued:
    """Lets a caller without a transcript bring a turn's ids along, on that turn's message.

    They are taken only if they were sampled here, for the very conversation that they now come with.
    """

    def __init__(self) -> None:
        self._endings: OrderedDict[int, FinishReason] = OrderedDict()

    def note(self, through_reply: Prompt, turn: Turn) -> None:
        self._endings[_digest(through_reply, turn.prompt_ids, turn.token_ids)] = turn.finish_reason
        if len(self._endings) > _REMEMBERED_TURNS:
            self._endings.popitem(last=False)

    def carried_by(self, prompt: Prompt) -> tuple[Prompt, Turn] | None:
        for index, message in reversed(list(enumerate(prompt.messages))):
            if TOKEN_FIELDS[0] in message:
                through_reply = replace(prompt, messages=prompt.messages[: index + 1])
                prompt_ids, token_ids = (tuple(message.get(name) or ()) for name in TOKEN_FIELDS[:2])
                if ending := self._endings.get(_digest(through_reply, prompt_ids, token_ids)):
                    return through_reply, Turn(prompt_ids, token_ids, (), (), ending)
        return None


def _digest(conversation: Prompt, prompt_ids: tuple[int, ...], token_ids: tuple[int, ...]) -> int:
    said = [
        (message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())])
        for message in conversation.messages
    ]
    return hash((repr((said, conversation.tools)), repr(prompt_ids), repr(token_ids)))


class Transcript:
    def __init__(self, chat: ChatFormat, issued: Issued | None = None) -> None:
        self._chat = chat
        self._issued = issued
        self._marks: list[_Mark] = []
        self._unmarked: tuple[Prompt, Turn] | None = None

    def prompt(self, prompt: Prompt) -> tuple[str, tuple[int, ...]]:
        """The prompt's text and ids."""
        if isinstance(prompt.raw, tuple):
            return "", prompt.raw
        if unmarked := self._unmarked or (self._issued and self._issued.carried_by(prompt)):
            self._unmarked = None
            self._mark(*unmarked)
        text = self._chat.text(prompt) if prompt.raw is None else prompt.raw
        for mark in reversed(self._marks):
            known, rest = text[: mark.length], text[mark.length :]
            if hash(known) == mark.digest and (prompt.raw is not None or self._chat.ends_reply(rest)):
                return text, self._extend(mark.turn, rest, raw=prompt.raw is not None)
        return text, self._chat.encode_opening(text, raw=prompt.raw is not None)

    def add(self, prompt: Prompt, message: Message, turn: Turn) -> None:
        """Note a reply. Its mark is made only if another call comes, so a single turn costs nothing."""
        if prompt.raw is None:
            self._unmarked = replace(prompt, messages=tuple(map(dict, (*prompt.messages, message)))), turn
            if self._issued is not None:
                self._issued.note(*self._unmarked)
        elif isinstance(prompt.raw, str):
            self._unmarked = replace(prompt, raw=prompt.raw + message["content"]), turn

    def _mark(self, through_reply: Prompt, turn: Turn) -> None:
        text = through_reply.raw if isinstance(through_reply.raw, str) else self._chat.text_through_reply(through_reply)
        if text is not None:
            self._marks.append(_Mark(len(text), hash(text), turn))

    def _extend(self, turn: Turn, text: str, *, raw: bool) -> tuple[int, ...]:
        sampled, new = turn.token_ids, self._chat.encode(text)
        if turn.finish_reason == "end_token":
            if raw:
                sampled = sampled[:-1]  # Raw text says itself whether an end token follows.
            elif new and (new[0] == sampled[-1] or new[0] in self._chat.control_ids):
                new = new[1:]  # The model has closed its turn, though perhaps with another token than the template's.
        return turn.prompt_ids + sampled + new

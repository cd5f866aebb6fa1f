"""Keeps an episode's sampled ids as the start of its next prompt.

Decoding and encoding again gives other ids, and a template writes a tool call in its own spacing. So each reply leaves
a mark: the template's text up to the end of that reply, paired with the ids that the model really saw and sampled. A
prompt whose text starts with a mark's text gets that mark's ids, and only the rest is encoded. If the history was
rewritten, an earlier mark or none matches, and the episode branches there.
"""

from dataclasses import dataclass, replace

from ramet.chat.messages import TOKEN_FIELDS
from ramet.errors import BadInput
from ramet.records import Message, Prompt, Turn
from ramet.rollout.chat import ChatFormat


@dataclass(frozen=True, slots=True)
class _Mark:
    """Holds the text's length and hash, since every turn's text together would grow with the square of the turns."""

    length: int
    digest: int
    turn: Turn


class Transcript:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._marks: list[_Mark] = []
        self._unmarked: tuple[Prompt, Turn] | None = None

    def prompt(self, prompt: Prompt) -> tuple[str, tuple[int, ...]]:
        """The prompt's text and ids."""
        if isinstance(prompt.raw, tuple):
            return "", prompt.raw
        if unmarked := self._unmarked or (None if self._marks else _carried(prompt, self._chat.control_ids)):
            self._unmarked = None
            self._mark(*unmarked)
        text = self._chat.text(prompt) if prompt.raw is None else prompt.raw
        for mark in reversed(self._marks):
            known, rest = text[: mark.length], text[mark.length :]
            if hash(known) == mark.digest and (prompt.raw is not None or self._chat.ends_reply(rest)):
                return text, self._extend(mark.turn, rest)
        return text, self._chat.encode_opening(text, raw=prompt.raw is not None)

    def add(self, prompt: Prompt, message: Message, turn: Turn) -> None:
        """Note a reply. Its mark is made only if another call comes, so a single turn costs nothing."""
        if prompt.raw is None:
            self._unmarked = replace(prompt, messages=tuple(map(dict, (*prompt.messages, message)))), turn
        elif isinstance(prompt.raw, str):
            self._unmarked = replace(prompt, raw=prompt.raw + message["content"]), turn

    def _mark(self, through_reply: Prompt, turn: Turn) -> None:
        text = through_reply.raw if isinstance(through_reply.raw, str) else self._chat.text_through_reply(through_reply)
        if text is not None:
            self._marks.append(_Mark(len(text), hash(text), turn))

    def _extend(self, turn: Turn, text: str) -> tuple[int, ...]:
        new = self._chat.encode(text)
        # The model has closed its turn itself, though perhaps with another end token than the template's.
        if (
            turn.finish_reason == "end_token"
            and new
            and (new[0] == turn.token_ids[-1] or new[0] in self._chat.control_ids)
        ):
            new = new[1:]
        return turn.prompt_ids + turn.token_ids + new


def _carried(prompt: Prompt, control_ids: frozenset[int]) -> tuple[Prompt, Turn] | None:
    """A caller with no transcript here brings the latest turn's ids along, on that turn's message."""
    for index, message in reversed(list(enumerate(prompt.messages))):
        if message["role"] == "assistant" and TOKEN_FIELDS[0] in message:
            prompt_ids, token_ids = (message.get(name) for name in TOKEN_FIELDS[:2])
            if not (isinstance(prompt_ids, list) and isinstance(token_ids, list) and token_ids):
                raise BadInput(f"{TOKEN_FIELDS[0]} and {TOKEN_FIELDS[1]} should be lists, and come together")
            ended = token_ids[-1] in control_ids
            turn = Turn(tuple(prompt_ids), tuple(token_ids), (), (), "end_token" if ended else "length")
            return replace(prompt, messages=prompt.messages[: index + 1]), turn
    return None

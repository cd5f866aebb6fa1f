"""Renders and encodes only the end of a long conversation, so that a turn's cost does not grow with those before it.

Both give what the whole text would. A template is any program, so that is tried: first on a long trial conversation,
and then on each real one, whenever it has grown by half and at its end. A template that fails is always given whole
conversations, and an episode that it has failed on is played again.
"""

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from ramet.chat.format import ChatFormat
from ramet.chat.messages import num_common
from ramet.chat.template.probe import ANSWER, QUESTION, RESULT, THOUGHT, TOOL, reply, results_of
from ramet.ids import Ids, common_length
from ramet.records import Message, Prompt

logger = logging.getLogger(__name__)

_FEWEST_MESSAGES = 32
"""A shorter conversation is rendered faster as a whole."""
_FEWEST_CHARACTERS = 2048
_TRIAL_ROUNDS = 64


@dataclass(frozen=True, slots=True)
class _Rendered:
    prompt: Prompt
    text: str


class Renderer:
    """`ChatFormat.text`, for the prompts of one episode."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._last: _Rendered | None = None
        self._unchecked: _Rendered | None = None
        self._num_checked = 0
        self._has_failed = False

    def __call__(self, prompt: Prompt, *, for_reply: bool = True) -> str:
        chat, last = self._chat, self._last
        if len(prompt.messages) < _FEWEST_MESSAGES or prompt.prefill:
            return chat.text(prompt, for_reply=for_reply)
        if last and chat.can_splice is None:
            chat.can_splice = _passes_trial(chat)
        spliced = _spliced(chat, last, prompt, for_reply) if last and chat.can_splice else None
        text = spliced or chat.text(prompt, for_reply=for_reply)
        if for_reply and chat.can_splice is not False:
            self._remember(prompt, text)
        if for_reply and spliced:
            self._unchecked = self._last
            if 2 * len(prompt.messages) >= 3 * self._num_checked:
                self._check()
        return text

    def has_failed(self) -> bool:
        """Whether a prompt has turned out otherwise than the template writes it."""
        self._check()
        return self._has_failed

    def _check(self) -> None:
        spliced, self._unchecked = self._unchecked, None
        if spliced is None:
            return
        self._num_checked = len(spliced.prompt.messages)
        if self._chat.text(spliced.prompt) != spliced.text:
            self._chat.can_splice = False
            self._has_failed = True

    def _remember(self, prompt: Prompt, text: str) -> None:
        """In copies, since an environment may edit a message in place."""
        known = self._last.prompt.messages if self._last else ()
        kept = num_common(known, prompt.messages)
        messages = known[:kept] + deepcopy(prompt.messages[kept:])
        copy = Prompt(messages, deepcopy(prompt.tools), variables=deepcopy(dict(prompt.variables)))
        self._last = _Rendered(copy, text)


def _spliced(chat: ChatFormat, last: _Rendered, prompt: Prompt, for_reply: bool) -> str | None:
    """Render both conversations without their middle, and make the same change to the whole text of the last."""
    old, new = last.prompt.messages, prompt.messages
    start, end = _middle(old, new)
    if 2 * (end - start) < len(new) or (prompt.tools, prompt.variables) != (last.prompt.tools, last.prompt.variables):
        return None
    try:
        before = chat.text(replace(prompt, messages=old[:start] + old[end:]))
        after = chat.text(replace(prompt, messages=new[:start] + new[end:]), for_reply=for_reply)
    except Exception:  # If it refuses the whole conversation too, that is the error to show.
        return None
    # The short text must be the whole one with a gap, and the change must come after the gap.
    gap, unchanged = common_length(before, last.text), common_length(before, after)
    if not last.text.endswith(before[min(gap, unchanged) :]):
        return None
    return last.text.removesuffix(before[unchanged:]) + after[unchanged:]


def _middle(old: Sequence[Message], new: Sequence[Message]) -> tuple[int, int]:
    """From the first reply up to the first one that the template may now write otherwise.

    Templates drop a reply's reasoning once an answer or a question follows it, but not for a further tool call.
    """
    kept = num_common(old, new)
    earlier = reversed(range(kept))
    start = next((index for index in range(kept) if old[index]["role"] == "assistant"), kept)
    if all(message["role"] == "tool" or message.get("tool_calls") for message in (*old[kept:], *new[kept:])):
        return start, next((index for index in earlier if old[index]["role"] == "assistant"), start)
    question = next((index for index in earlier if old[index]["role"] == "user"), 0)
    return start, next((index for index in reversed(range(question)) if _is_answer(old[index])), start)


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def _passes_trial(chat: ChatFormat) -> bool:
    """A template fails that numbers its turns, or shows only so many of them, or of their reasoning or results."""
    for with_tools in (False, True) if chat.problem(with_tools=True) is None else (False,):
        messages = tuple(message for number in range(_TRIAL_ROUNDS) for message in _round(number, with_tools))
        prompt = Prompt((*messages, {"role": "user", "content": QUESTION}), (TOOL,) if with_tools else ())
        try:
            last = _Rendered(prompt, chat.text(prompt))
            _, *replies = _round(_TRIAL_ROUNDS, with_tools)
            for message in (*replies, {"role": "user", "content": QUESTION}):
                prompt = replace(prompt, messages=(*prompt.messages, message))
                for_reply = message["role"] != "assistant"
                whole = chat.text(prompt, for_reply=for_reply)
                if _spliced(chat, last, prompt, for_reply) != whole:
                    return False
                if for_reply:
                    last = _Rendered(prompt, whole)
        except Exception as error:
            logger.debug("The chat template refused a long trial conversation: %r", error)
            return False
    return True


def _round(number: int, with_tools: bool) -> Iterator[Message]:
    yield {"role": "user", "content": f"{QUESTION}{number}"}
    for call in range(2 if with_tools else 0):
        calling = reply(reasoning=f"{THOUGHT}{number}.{call}", calls=[{}])
        yield calling
        yield results_of(calling)[0] | {"content": f"{RESULT}{number}.{call}"}
    yield reply(f"{ANSWER}{number}", f"{THOUGHT}{number}")


class Encoder:
    """`ChatFormat.encode`, for the texts of one episode, which repeat themselves if it branches.

    A tokenizer encodes each stretch between added tokens on its own, so the ids before an end token stay as they were.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._text = ""
        self._ids = Ids()

    def __call__(self, text: str) -> Ids:
        self._ids = self._spliced(text) or Ids(self._chat.encode(text))
        self._text = text
        return self._ids

    def _spliced(self, text: str) -> Ids | None:
        cut = self._chat.last_end(text[: common_length(self._text, text)])
        if cut < max(_FEWEST_CHARACTERS, len(self._text) // 2):
            return None
        old, new = self._chat.encode(self._text[cut:]), self._chat.encode(text[cut:])
        if self._ids[-len(old) :] != old or old[0] != new[0] or old[0] not in self._chat.end_ids:
            return None
        return self._ids[: -len(old)] + new

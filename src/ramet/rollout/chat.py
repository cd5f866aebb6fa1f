"""From messages to prompt tokens, and from sampled tokens to text."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ramet.records import Message, Turn

logger = logging.getLogger(__name__)


class ChatFormat:
    """How one environment's conversations are written. `variables` go to the chat template, if one is `templated`."""

    def __init__(self, tokenizer: Any, *, templated: bool, variables: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._templated = templated
        self._variables = dict(variables or {})
        self._warned_of_tools = False
        start = tokenizer.bos_token_id
        self._start = [start] if start is not None and tokenizer.encode("a")[0] == start else []
        self._last: tuple[str, tuple[int, ...]] | None = None

    def unread_variables(self) -> list[str]:
        return [name for name in self._variables if not self._reads(name)]

    def render(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = ()) -> tuple[int, ...]:
        """The prompt for the next reply. A template writes its own start token; plain text gets the tokenizer's."""
        if tools and not self._warned_of_tools and not self._reads("tools"):
            self._warned_of_tools = True
            logger.warning("Some rows declare tools, but the model's prompt format has no place for them.")
        if self._templated:
            text = self._tokenizer.apply_chat_template(
                list(messages), list(tools) or None, add_generation_prompt=True, tokenize=False, **self._variables
            )
        else:
            text = "\n\n".join(message["content"] for message in messages)
        # Siblings ask one after another, so remembering one prompt is enough to tokenise it once for all of them.
        if self._last is None or self._last[0] != text:
            ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            self._last = text, tuple(ids if self._templated or ids[:1] == self._start else self._start + ids)
        return self._last[1]

    def reply(self, turn: Turn, stop_strings: Sequence[str] = ()) -> str:
        """The text of a turn, without its end token or whatever its last token adds after a stop string."""
        ids = turn.token_ids[:-1] if turn.finish_reason == "end_token" else turn.token_ids
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text[: min((text.index(stop) + len(stop) for stop in stop_strings if stop in text), default=None)]

    def _reads(self, variable: str) -> bool:
        return self._templated and bool(re.search(rf"\b{re.escape(variable)}\b", str(self._tokenizer.chat_template)))

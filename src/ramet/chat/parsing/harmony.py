"""A reply in Harmony, the form of gpt-oss: messages, each with a header that names its channel and its recipient.

Delimiters cannot describe it, as the model orders a header's parts in other ways than its template does.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ramet.chat.calls import Call, Malformed, read_json
from ramet.chat.parsing.base import Parsed
from ramet.chat.parsing.delimiters import skip_space
from ramet.records import Tool

_BODY = "<|message|>"
_END = re.compile(r"<\|(?:end|call|return|start)\|>|\Z")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


@dataclass(frozen=True, slots=True)
class HarmonyParser:
    def parse(self, text: str, tools: Sequence[Tool], prompt_text: str = "", *, cut_off: bool = False) -> Parsed:
        if _BODY not in text and not _CHANNEL.search(text):
            return Parsed("", text, (), text)
        reasoning, preambles = [], []
        final = None
        calls: list[Call | Malformed] = []
        position = reasoning_end = 0
        while (header_end := text.find(_BODY, position)) >= 0:
            header = text[position:header_end]
            start = header_end + len(_BODY)
            recipient = _RECIPIENT.search(header)
            channel = _CHANNEL.findall(header)[-1:]
            if recipient and tools:
                call, position = _read_call(recipient[1], text, start)
                calls.append(call)
                if isinstance(call, Malformed):
                    break
                continue
            end = next(_END.finditer(text, start))
            body = text[start : end.start()]
            position = end.end()
            if channel == ["final"] and not recipient:
                final = body
            elif channel == ["commentary"] and not recipient:
                preambles.append(body)
            else:
                reasoning.append(body)
                if not (calls or preambles or final):
                    reasoning_end = position
        if tools and header_end < 0 and _RECIPIENT.search(text, position):
            calls.append(Malformed(f"a tool call should have {_BODY} before its arguments"))
        if final is None and calls:
            final, preambles = "\n".join(preambles), []
        return Parsed("\n".join(reasoning + preambles).strip(), final or "", calls, text[reasoning_end:])


def _read_call(name: str, text: str, start: int) -> tuple[Call | Malformed, int]:
    try:
        arguments, position = read_json(text, skip_space(text, start))
    except Malformed as error:
        return error, len(text)
    end = _END.match(text, skip_space(text, position))
    if end is None:
        return Malformed("the tool call is not valid JSON: Extra data"), len(text)
    return Call(name, arguments), end.end()

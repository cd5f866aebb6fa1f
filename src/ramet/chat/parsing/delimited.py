"""A reply whose parts lie between delimiters: first its reasoning, then its content and its calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ramet.chat.calls import Call, Malformed
from ramet.chat.parsing.base import Parsed
from ramet.chat.parsing.delimiters import pattern, skip, skip_closing, skip_space, tags
from ramet.chat.parsing.syntaxes import JsonObject, Syntax
from ramet.records import Tool

_MAX_MALFORMED = 32
"""Each may cost a pass over the rest of the text."""


@dataclass(frozen=True, slots=True)
class Reasoning:
    opening: str
    closing: str

    def write(self, reasoning: str, content: str) -> str:
        return f"{self.opening}\n{reasoning}\n{self.closing}\n\n{content}"

    def is_opened_by(self, prompt_text: str) -> bool:
        return prompt_text.rstrip().endswith(self.opening)


COMMON_REASONING = (
    Reasoning("<think>", "</think>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("<|inner_prefix|>", "<|inner_suffix|>"),
)
"""Many templates never write reasoning, although their models do, and a prompt may ask any model for it."""


@dataclass(frozen=True)
class Calls:
    opening: str
    syntax: Syntax
    separator: str
    closing: str

    def find(self, text: str, start: int) -> re.Match[str] | None:
        """Where the model next tries to make a call."""
        return self._marker.search(text, start) if self.opening else self._marker.match(text, start)

    def split(self, text: str, tools: Mapping[str, Tool], cut_off: bool) -> tuple[str, list[Call | Malformed]]:
        """The text around the calls, and the calls."""
        around = []
        position = malformed = 0
        calls: list[Call | Malformed] = []
        while found := self.find(text, position):
            around.append(text[position : found.start()])
            read, position = self._read(text, found, tools, cut_off)
            calls += read
            if isinstance(read[-1], Malformed):
                malformed += 1
                following = self.find(text, position)
                if following is None or not self.opening or malformed == _MAX_MALFORMED:
                    return "".join(around), calls
                position = following.start()
        return "".join([*around, text[position:]]), calls

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        if self.opening:
            ends = [tag.end() for tag in tags(self.opening)]
            marker = self.opening[: min(ends, default=None)]
            return re.compile(pattern(marker).pattern + (r"\b" if marker[-1].isalnum() else ""))
        # Bare JSON is a call only if it starts like one, as it may also be an answer.
        assert isinstance(self.syntax, JsonObject)
        name = re.escape(self.syntax.name_key)
        arguments = "|".join(map(re.escape, self.syntax.argument_keys))
        start = rf'\[?\s*\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"{name}"\s*:\s*"[^"]*"\s*,\s*"(?:{arguments})"'
        return re.compile(rf"[\s;,]*+(?:<\|\w+\|>\s*+)?(?={start})")

    def _read(
        self, text: str, found: re.Match[str], tools: Mapping[str, Tool], cut_off: bool
    ) -> tuple[list[Call | Malformed], int]:
        """The calls up to the closing delimiter, and where it ends. A malformed call stops the reading at its start."""
        start = skip(self.opening, text, found.start()) if self.opening else found.end()
        if start is None:
            return [Malformed(f"a tool call should start with {self.opening}")], found.end()
        calls: list[Call | Malformed] = []
        skip_end = skip if cut_off else skip_closing
        while True:
            try:
                read, position = self.syntax.read(text, skip_space(text, start), tools)
            except Malformed as error:
                return [*calls, error], start
            following = skip(self.separator, text, position)
            end = skip_end(self.closing, text, position)
            # A blank separator is found everywhere, so then only the closing tells.
            if end is not None and (following is None or not self.separator.strip()):
                return [*calls, *read], end
            if following is None:
                return [*calls, Malformed(f"a tool call should end with {self.closing}")], position
            calls += read
            start = following


HERMES = Calls("<tool_call>", JsonObject(), "</tool_call><tool_call>", "</tool_call>")


@dataclass(frozen=True, slots=True)
class DelimitedParser:
    """The first `reasoning` is the model's own. Of several forms of `calls`, the first well-formed one counts."""

    reasoning: Sequence[Reasoning] = COMMON_REASONING
    calls: Sequence[Calls] = (HERMES,)
    content_openings: Sequence[str] = ()
    content_closings: Sequence[str] = ()

    def parse(self, text: str, tools: Sequence[Tool], prompt_text: str = "", *, cut_off: bool = False) -> Parsed:
        reasoning, rest = self._split_reasoning(text, prompt_text, self.calls if tools else ())
        start = max((skip(opening, rest, 0) or 0 for opening in self.content_openings), default=0)
        content = rest[start:]
        by_name = {tool["function"]["name"]: tool for tool in tools}
        readings = [form.split(content, by_name, cut_off) for form in self.calls if tools and form.find(content, 0)]
        calls: list[Call | Malformed] = []
        if readings:
            content, calls = min(readings, key=lambda reading: any(isinstance(c, Malformed) for c in reading[1]))
            content = content.strip()
        for closing in self.content_closings:
            if content.rstrip().endswith(closing):
                content = content.rstrip().removesuffix(closing).rstrip()
        return Parsed(reasoning, content, calls, rest)

    def _split_reasoning(self, text: str, prompt_text: str, forms: Sequence[Calls]) -> tuple[str, str]:
        """Reasoning ends at the last closing before the content or a call. If it never closes, it is the whole text."""
        begun = [each for each in self.reasoning if each.is_opened_by(prompt_text) or skip(each.opening, text, 0)]
        markers = (begun or self.reasoning)[0]
        start = skip(markers.opening, text, 0) or 0
        closings = list(pattern(markers.closing).finditer(text, start))
        if not closings:
            return (text[start:].strip(), "") if begun else ("", text)
        position = closings[0].end() if begun else 0
        later_parts = [form.find(text, position) for form in forms]
        later_parts += [pattern(opening).search(text, position) for opening in self.content_openings]
        limit = min((part.start() for part in later_parts if part), default=len(text))
        closings = [closing for closing in closings if closing.start() < limit]
        if not closings:
            return "", text
        return text[start : closings[-1].start()].strip(), text[closings[-1].end() :].lstrip()

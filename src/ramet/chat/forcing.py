"""Forces a tool call by writing its opening into the prompt, where it is not trained.

The opening is what all the calls that the model may make have in common, as the template writes them. It ends where a
token ends in each of them, so the model goes on as it would have if it had written the opening itself.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

from ramet.chat.calls import Call
from ramet.chat.parsing.base import Parser
from ramet.chat.parsing.delimited import COMMON_REASONING
from ramet.chat.parsing.delimiters import CALL_ID, NAME, TAG
from ramet.chat.template.inference import ARGUMENTS
from ramet.chat.template.probe import Probe, reply
from ramet.errors import BadInput
from ramet.ids import common_length
from ramet.records import Prompt

_TAGGED_ID = re.compile(rf"(?:{TAG}){CALL_ID}\d")
"""A model leaves out the id that its template adds."""
_TRIAL_ARGUMENTS: tuple[dict[str, Any], ...] = ({}, ARGUMENTS, {"A": 1})
_KEPT_OPENINGS = 256


class Forcing:
    """`escape` is for a tool's name, and `encode` takes escaped text."""

    def __init__(
        self, probe: Probe, parser: Parser, escape: Callable[[str], str], encode: Callable[[str], tuple[int, ...]]
    ) -> None:
        self._probe = probe
        self._parser = parser
        self._escape = escape
        self._encode = encode
        self._shared_start = lru_cache(_KEPT_OPENINGS)(self._find_shared_start)

    def opening(self, prompt: Prompt, before: str) -> str:
        """The escaped text to put after the prefill, which follows `before`."""
        names = prompt.forced_tools
        if not names or self._parser.parse(prompt.prefill, prompt.tools, before).calls:
            return ""
        missing = [name for name in names if name not in prompt.tool_names]
        if missing:
            raise BadInput(f"tool_choice names {missing[0]!r:.60}, which is none of the tools")
        for lead in self._leads(prompt.prefill, before):
            trial = prompt.prefill + lead + self._calls[0].replace(NAME, names[0])
            calls = self._parser.parse(trial, prompt.tools, before).calls
            if [call.name if isinstance(call, Call) else None for call in calls] == [names[0]]:
                return self._shared_start(lead, names)
        reason = "it cannot follow the prefill" if prompt.prefill else "it would not be read back"
        raise BadInput(f"tool_choice forces a call of {names[0]!r:.60}, but with this chat template {reason}")

    @cached_property
    def _written(self) -> list[str]:
        return [_TAGGED_ID.sub("", self._probe.written(reply(calls=[arguments]))) for arguments in _TRIAL_ARGUMENTS]

    @cached_property
    def _calls(self) -> list[str]:
        """Without the empty reasoning that some templates put first."""
        closing = self._probe.dialect.reasoning_markers.closing
        return [text.split(closing, 1)[-1].lstrip() for text in self._written]

    def _leads(self, prefill: str, before: str) -> Iterator[str]:
        """What may have to stand before the call, the likeliest first. Reasoning that is open has to be closed."""
        own = self._probe.dialect.reasoning_markers
        written = self._written[0].removesuffix(self._calls[0])
        reasoning, closing, space = written.rpartition(own.closing)
        if prefill:
            yield ""
        elif closing and own.is_opened_by(before):
            yield reasoning.rpartition(own.opening)[2] + closing + space
        elif own.opening in reasoning and not before.rstrip().endswith(own.closing):
            yield written
        else:
            yield "" if before[-1:].isspace() else space
        for markers in (own, *COMMON_REASONING):
            if markers.is_opened_by(before) or prefill.lstrip().startswith(markers.opening):
                yield f"\n{markers.closing}\n\n"

    def _find_shared_start(self, lead: str, names: tuple[str, ...]) -> str:
        texts = [lead + call.replace(NAME, self._escape(name)) for name in names for call in self._calls]
        encoded = [self._encode(text) for text in texts]
        # What the first and the last in order have in common, all have.
        shared_ids = min(encoded)[: common_length(min(encoded), max(encoded))]
        opening = min(texts)[: common_length(min(texts), max(texts))].partition(CALL_ID)[0]
        while (ids := self._encode(opening)) != shared_ids[: len(ids)]:
            opening = opening[:-1]
        return opening

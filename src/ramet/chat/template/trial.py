"""Tries dialects and parsers on a template, until replies come back as they were given."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ramet.chat.parsing.base import Parser
from ramet.chat.parsing.delimited import COMMON_REASONING, HERMES, Calls, DelimitedParser
from ramet.chat.parsing.delimiters import NAME
from ramet.chat.parsing.harmony import HarmonyParser
from ramet.chat.parsing.syntaxes import JsonObject, PythonCall
from ramet.chat.template.dialect import Dialect
from ramet.chat.template.ends import Vocabulary, find_ends
from ramet.chat.template.inference import ARGUMENTS, text_parser, with_calls
from ramet.chat.template.probe import (
    ANSWER,
    QUESTION,
    RESULT,
    SYSTEM,
    THOUGHT,
    TOOL,
    VALUES,
    Probe,
    Render,
    reply,
    results_of,
)
from ramet.chat.template.round_trip import problem_with_calls, problem_with_text

_CALL = reply(calls=[ARGUMENTS])


@dataclass(frozen=True, slots=True)
class Findings:
    """`probe` has the template's dialect and its end tokens. The problems say why the parser is not to be trusted."""

    probe: Probe
    parser: Parser
    problem_with_text: str | None
    problem_with_calls: str | None


def try_template(render: Render, source: str, vocabulary: Vocabulary, *, tools_as_text: bool = False) -> Findings:
    markers = next((each for each in COMMON_REASONING if each.closing in source), COMMON_REASONING[0])
    probe = _detect_text_form(Probe(render, Dialect(reasoning_markers=markers)))
    if tools_as_text:
        return _try_dialect(probe, vocabulary)
    probe = _detect_tools(probe)
    failures = []
    for candidate in _dialects_for_calls(probe):
        findings = _try_dialect(candidate, vocabulary)
        if findings.problem_with_calls is None:
            return findings
        failures.append(findings)
    if failures:
        return failures[0]
    findings = _try_dialect(_with_calls_as_text(probe), vocabulary)
    exchange = _CALL | {"content": ANSWER}, *results_of(_CALL)
    if not any(probe.with_dialect(calls=calls).whole(*exchange, tools=[TOOL]) for calls in ("object", "json")):
        return replace(findings, problem_with_calls="it raises on a message with a call")
    return findings


def _try_dialect(probe: Probe, vocabulary: Vocabulary) -> Findings:
    probe = _detect_reasoning(probe)
    probe = replace(probe, ends=find_ends(probe, vocabulary))
    delimited = text_parser(probe)
    if probe.dialect.calls == "text":
        delimited = replace(delimited, calls=(HERMES, *_calls_in(vocabulary)))
    else:
        delimited = with_calls(delimited, probe)
    probe = probe.with_dialect(reasoning_markers=delimited.reasoning[0])

    harmony = HarmonyParser()
    speaks_harmony = harmony.parse(probe.written(reply(ANSWER, THOUGHT)), ())[:2] == (THOUGHT, ANSWER)
    parser = harmony if speaks_harmony else delimited
    problems = problem_with_text(parser, probe), problem_with_calls(parser, probe)
    if probe.dialect.calls != "text":
        probe = probe.with_dialect(call_example=None if probe.dialect.tools != "text" else _example(probe, delimited))
    return Findings(probe, parser, *problems)


def _first_working(probe: Probe, field: str, options: Sequence[Any], works: Callable[[Probe], bool]) -> Probe:
    candidates = (probe.with_dialect(**{field: option}) for option in options)
    return next(filter(works, candidates), probe)


def _detect_text_form(probe: Probe) -> Probe:
    def shows_question(each: Probe) -> bool:
        return QUESTION in each.whole(for_reply=True)

    probe = _first_working(probe, "content_blocks", (False, True), shows_question)
    with_system = replace(probe, with_system=True)
    if not shows_question(probe):
        return with_system
    return probe.with_dialect(takes_system=SYSTEM in with_system.whole(for_reply=True))


def _detect_tools(probe: Probe) -> Probe:
    def shows_tools(each: Probe) -> bool:
        renamed = TOOL | {"function": TOOL["function"] | {"name": "other"}}
        return each.whole(tools=[TOOL], for_reply=True) != each.whole(tools=[renamed], for_reply=True)

    probe = _first_working(probe, "tools", ("variable", "system_key"), shows_tools)
    bare_tool = TOOL | {"function": {"name": NAME}}
    return probe.with_dialect(complete_tools=not probe.whole(tools=[bare_tool], for_reply=True))


def _dialects_for_calls(probe: Probe) -> Iterator[Probe]:
    """Each dialect in which the template shows a call."""
    for beside_calls, calls in product(("content", "null_if_empty", "null"), ("object", "json")):
        candidate = probe.with_dialect(calls=calls, beside_calls=beside_calls, takes_results=True)
        if RESULT not in candidate.as_earlier(_CALL):
            candidate = candidate.with_dialect(takes_results=False)
        if VALUES[0] in candidate.as_earlier(_CALL):
            with_two = candidate.as_earlier(reply(calls=[ARGUMENTS] * 2))
            yield candidate.with_dialect(several_calls=with_two.count(VALUES[0]) > 1)


def _with_calls_as_text(probe: Probe) -> Probe:
    if probe.dialect.tools == "text":
        return probe
    with_results = probe.with_dialect(takes_results=True)
    if RESULT in with_results.as_earlier(_CALL):
        probe = with_results
    unguided = probe.with_dialect(call_example=None)
    return unguided if HERMES.opening in unguided.whole(tools=[TOOL], for_reply=True) else probe


def _detect_reasoning(probe: Probe) -> Probe:
    def shows_thought(each: Probe) -> bool:
        texts = each.as_last(reply(ANSWER, THOUGHT)), each.as_earlier(reply("", THOUGHT, [ARGUMENTS]))
        # A template that takes no blocks may print their list.
        return any(THOUGHT in text and not re.search("[\"']thinking", text) for text in texts)

    probe = _first_working(probe, "reasoning", ("reasoning_content", "thinking", "reasoning", "block"), shows_thought)
    # Some refuse content beside reasoning and calls, and some write it after the results, as if the turn were over.
    with_content = probe.as_earlier(reply(ANSWER, THOUGHT, [ARGUMENTS]))
    if probe.dialect.calls != "text" and (not with_content or ANSWER in with_content.partition(RESULT)[2]):
        return probe.with_dialect(beside_calls="reasoning")
    return probe


def _calls_in(vocabulary: Vocabulary) -> tuple[Calls, ...]:
    """A model with tokens for calls may use them, although it is asked for the Hermes form."""
    tokens = [token for token in vocabulary.added if re.search("tool.?call", token, re.IGNORECASE)]
    if not 1 <= len(tokens) <= 2 or HERMES.opening in tokens:
        return ()
    opening, *closings = sorted(tokens, key=lambda token: "/" in token or "end" in token.lower())
    closing = "".join(closings)
    return Calls(opening, JsonObject(), ",", closing), Calls(f"{opening}[", PythonCall(), ",", f"]{closing}")


def _example(probe: Probe, parser: DelimitedParser) -> str:
    text = probe.written(reply(calls=[{"argument": "value"}])).rpartition(parser.reasoning[0].closing)[2]
    return text.strip().replace(NAME, "tool_name")

"""Infers a parser from the text that a template writes around the known parts of a reply. The guess may be wrong."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ramet.chat.parsing.delimited import COMMON_REASONING, Calls, DelimitedParser, Reasoning
from ramet.chat.parsing.delimiters import NAME, common_prefix, common_suffix, tags
from ramet.chat.parsing.syntaxes import JsonObject, NameThenJson, NameThenQuoted, NameThenTags, PythonCall, Syntax
from ramet.chat.template.probe import ANSWER, KEYS, THOUGHT, VALUES, Probe, between, reply

ARGUMENTS = dict(zip(KEYS, VALUES, strict=True))
_NUMBER = 70921


def text_parser(probe: Probe) -> DelimitedParser:
    """A parser for reasoning and content, without calls."""
    own = _reasoning(probe) or probe.dialect.reasoning_markers
    before, found, after = probe.written(reply(ANSWER)).partition(ANSWER)
    parser = DelimitedParser(tuple(dict.fromkeys([own, *COMMON_REASONING])), ())
    if not found:
        return parser
    opening = before.rpartition(own.closing)[2]
    return replace(parser, content_openings=_distinct(opening), content_closings=_distinct(after))


def with_calls(parser: DelimitedParser, probe: Probe) -> DelimitedParser:
    # Where each part is a message of its own, content is closed as reasoning is.
    closings = parser.reasoning[0].closing, *parser.content_closings
    empty_contents = [opening + closing for opening in parser.content_openings for closing in closings]

    def written(content: str, *calls: dict[str, Any]) -> str:
        """Without the empty reasoning and content that some templates put first."""
        text = probe.written(reply(content, calls=calls))
        before, closing, after = text.partition(parser.reasoning[0].closing)
        if closing and not before.strip().removeprefix(parser.reasoning[0].opening):
            text = after
        for empty in empty_contents:
            text = text.strip().removeprefix(empty)
        return text

    one = written("", ARGUMENTS)
    two = written("", ARGUMENTS, ARGUMENTS) if probe.dialect.several_calls else ""
    form = _json_form(one, two) or _named_form(one, two, written("", {KEYS[0]: _NUMBER}))
    if form is None or not (form.opening or isinstance(form.syntax, JsonObject)):
        return parser
    parser = replace(parser, calls=(form,))
    before, found, after = written(ANSWER, ARGUMENTS).partition(ANSWER)
    if not found or NAME in before:
        return parser
    return replace(
        parser,
        content_openings=_distinct(*parser.content_openings, before),
        content_closings=_distinct(*parser.content_closings, after.rpartition(one.strip())[0]),
    )


def _distinct(*delimiters: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.strip() for each in delimiters if each.strip()))


def _reasoning(probe: Probe) -> Reasoning | None:
    """The template's reasoning delimiters. Some templates write reasoning only before calls."""
    if probe.dialect.reasoning == "text":
        return None
    for plain, word in (reply(ANSWER), ANSWER), (reply(calls=[ARGUMENTS]), NAME):
        message = plain | {"reasoning_content": THOUGHT}
        before, found, after = probe.written(message).partition(THOUGHT)
        if not found:
            continue
        # The generation prompt may hold the opening, or a part of it.
        whole = (probe.as_earlier(message) if word == NAME else probe.as_last(message)).partition(THOUGHT)[0]
        last_tag = max((tag.start() for tag in tags(whole)), default=len(whole))
        opening = max(before, whole[last_tag:], key=len).strip()
        closing = after.partition(word)[0].strip()
        closing = closing.removesuffix(probe.written(plain).partition(word)[0].strip()).strip() or closing
        if opening and closing:
            return Reasoning(opening, closing)
    return None


def _json_form(one: str, two: str) -> Calls | None:
    for start, end, value in _json_objects(one):
        name_keys = [key for key, item in value.items() if item == NAME]
        argument_keys = [key for key, item in value.items() if item in (ARGUMENTS, json.dumps(ARGUMENTS))]
        if not name_keys or not argument_keys:
            continue
        opening, closing = one[:start].strip(), one[end:].strip()
        if opening.endswith("[") and closing.startswith("]"):
            opening, closing = opening[:-1].strip(), closing[1:].strip()
        spans = [(start, end) for start, end, each in _json_objects(two) if each.keys() == value.keys()]
        separator = two[spans[0][1] : spans[1][0]] if len(spans) == 2 else closing + opening
        return Calls(opening, JsonObject(name_keys[0], argument_keys[0]), separator, closing)
    return None


def _json_objects(text: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield brace.start(), end, value


def _named_form(one: str, two: str, with_number: str) -> Calls | None:
    """For a name that stands before the arguments."""
    if not all(word in one for word in (NAME, *KEYS, *VALUES)):
        return None
    opening = one.partition(KEYS[0])[0].rpartition(NAME)[0].strip()
    after_name = between(one, NAME, KEYS[0])
    key_end = between(one, KEYS[0], VALUES[0])
    after_value = between(one, VALUES[0], KEYS[1])
    after_call = (two or one).rpartition(VALUES[1])[2]  # Some templates close only a list of several calls.
    between_calls = two.partition(VALUES[1])[2].partition(KEYS[0])[0].rpartition(NAME)[0] or after_call + opening

    syntax: Syntax
    if after_name == "(":
        syntax = PythonCall()
        arguments_end = "".join(after_call.partition(")")[:2])
    elif "{" in after_name:
        name_end = after_name.rpartition("{")[0]
        quote = key_end.partition(":")[2].strip()
        syntax = NameThenJson(name_end) if quote in ('"', "") else NameThenQuoted(name_end, quote)
        arguments_end = "".join(after_call.partition("}")[:2])
    else:
        key_start = common_suffix(after_name, after_value)
        arguments_end = after_value.removesuffix(key_start)
        if not (key_start.strip() and key_end.strip() and arguments_end.strip()):
            return None
        call_end = common_prefix(after_call, between_calls).removeprefix(arguments_end)
        name_end = after_name.removesuffix(key_start)
        literal_key_end = between(with_number, KEYS[0], str(_NUMBER))
        syntax = NameThenTags(name_end, key_start, key_end, literal_key_end, arguments_end, call_end)
    separator = between_calls.removeprefix(arguments_end)
    return Calls(opening, syntax, separator, after_call.removeprefix(arguments_end).strip())

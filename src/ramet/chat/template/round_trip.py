"""Checks that a parser reads back exactly the reply that the template rendered. Each check returns its problem."""

import json

from ramet.chat.parsing.base import Parser, Reader
from ramet.chat.template.probe import ANSWER, KEYS, RESULT, THOUGHT, TOOL, Probe, reply, tools_for
from ramet.records import Message, Prompt, Tool

_CONTENT = f'{ANSWER} is "42" & 1 < 2,\nor {{é}}.'
_REASONING = f"{THOUGHT}: maybe 41?\nNo."
_ARGUMENTS = {
    KEYS[0]: "Two  words, é: {1 < 2} & [3].",
    KEYS[1]: "3.10",
    "qzinteger": -7,
    "qznumber": 0.5,
    "qzboolean": False,
    "qzarray": [1, "a"],
    "qzobject": {"b": [True]},
}


def problem_with_text(parser: Parser, probe: Probe) -> str | None:
    return _first_problem(parser, probe, [reply(_CONTENT), reply(_CONTENT, _REASONING)], tools=())


def problem_with_calls(parser: Parser, probe: Probe) -> str | None:
    replies = [reply(calls=[_ARGUMENTS]), reply(calls=[{}]), reply(_CONTENT, calls=[_ARGUMENTS])]
    replies += [reply(_CONTENT), reply("", _REASONING, [_ARGUMENTS])]
    if probe.dialect.several_calls:
        replies.append(reply(calls=[{}, _ARGUMENTS]))
    if probe.dialect.calls == "text" and ANSWER not in probe.as_earlier(reply(ANSWER)):
        return None  # It shows no history, so it tells nothing against the form that the model is asked for.
    if RESULT not in probe.as_earlier(replies[0]):
        return "it raises on a conversation with a call, or leaves out the result"
    return _first_problem(parser, probe, replies, tools=(TOOL,))


def _first_problem(parser: Parser, probe: Probe, replies: list[Message], tools: tuple[Tool, ...]) -> str | None:
    for message in replies:
        if "reasoning_content" in message and probe.dialect.reasoning == "text":
            continue  # That is Ramet's own way to write it, and tells nothing about the model's.
        prompt_text = probe.prompt(tools_for(message))
        text = probe.written(message)
        calls = [call["function"] for call in message.get("tool_calls", ())]
        if not calls and ANSWER not in text:
            continue  # A template for single turns tells nothing about replies.
        # What the template leaves out cannot come back.
        reasoning = _REASONING if THOUGHT in text else ""
        content = _CONTENT if ANSWER in text else ""
        markers = probe.dialect.reasoning_markers
        if markers.is_opened_by(prompt_text) and markers.closing not in text:
            text = markers.closing + text
        elif markers.is_opened_by(prompt_text):
            text = text.removeprefix(markers.opening)

        read = Reader(parser).message(text, Prompt((), tools), prompt_text)
        read_calls = [
            {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}
            for call in read.get("tool_calls", ())
        ]
        said = read.get("reasoning_content", ""), read["content"].strip()
        # Where content has no place beside a call, it is written as reasoning.
        is_right = said == (reasoning, content) or (calls and not reasoning and said == (content, ""))
        if not is_right or read_calls != calls:
            return f"it writes a reply as {text.strip()!r:.200}, which is not read back as it was given"
    return None

import json
from random import Random

import pytest

from ramet.chat.messages import messages_of, tools_of
from ramet.chat.parsing import assistant_message, split_reasoning
from ramet.chat.responses import items_of

TOOLS = tools_of([{"name": "add", "parameters": {"properties": {"a": {"type": "integer"}, "s": {"type": "string"}}}}])


def parsed(text):
    message = assistant_message(text, None, TOOLS, "c")
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["content"], [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        ('Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>', "Sure.", [{"a": 1}]),
        (
            '<tool_call>{"name": "add"}</tool_call><tool_call>{"name": "add", "arguments": "{\\"a\\": 2}"}',
            "",
            [{}, {"a": 2}],
        ),
        ('{"name": "add", "parameters": {"a": 1}}; {"name": "add", "parameters": {"a": 2}}', "", [{"a": 1}, {"a": 2}]),
        ('<|python_tag|>{"type": "function", "name": "add", "parameters": {}}', "", [{}]),
        (
            "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=s>\n2\n</parameter>",
            "",
            [{"a": 1, "s": "2"}],
        ),
        ('{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
    ],
)
def test_the_forms_of_a_call(text, content, arguments):
    assert parsed(text) == (content, [("add", each) for each in arguments])


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\nHm.\n</think>\n\nYes", False, ("Hm.", "Yes")),
        ("Hm.</think>Yes", True, ("Hm.", "Yes")),
        ("<think>It is 4, or", False, ("It is 4, or", "")),
        ("It is 4, or", True, ("It is 4, or", "")),
        (" Yes ", False, (None, " Yes ")),
    ],
)
def test_reasoning_is_kept_apart(text, opened, expected):
    assert split_reasoning(text, opened=opened) == expected


@pytest.mark.parametrize("seed", range(40))
def test_any_text_gives_a_message_that_survives_both_apis(seed):
    random = Random(seed)
    pieces = [
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        '{"name": "add", "arguments": ',
        '{"a": 1}',
        "{",
        "}",
    ]
    pieces += [
        "[" * 2000,
        '"',
        '"\\ud83d"',
        "NaN",
        "<function=add>",
        "<parameter=a>",
        '{"name": "verify"}',
        "é",
        " ",
        "9" * 5000,
    ]
    for _ in range(25):
        reasoning, text = split_reasoning("".join(random.choices(pieces, k=random.randint(0, 9))))
        message = assistant_message(text, reasoning, TOOLS, "c")
        for call in message.get("tool_calls", ()):
            assert call["function"]["name"] in ("add", "invalid_tool_call")
            assert isinstance(json.loads(call["function"]["arguments"].encode()), dict)
        assert messages_of([message], "messages") == messages_of(items_of([message]), "input") == (message,)

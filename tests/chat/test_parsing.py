import json
from functools import cache
from random import Random

import pytest

from ramet.chat.calls import as_served
from ramet.chat.format import ChatFormat
from ramet.chat.messages import messages_of, tools_of
from ramet.chat.parsing.delimiters import atoms
from ramet.chat.responses import items_of
from ramet.records import Prompt
from support.templates import FAMILIES, tokenizer_for

TOOLS = tools_of([{"name": "echo", "parameters": {"properties": {"text": {"type": "string"}}}}])


@cache
def chat_of(family, reasoning=True):
    return ChatFormat(tokenizer_for(FAMILIES[family].template), templated=True, reasoning=reasoning)


def read(family, text, tools=TOOLS, prompt_text="", **options):
    return chat_of(family, **options).reader.message(text, Prompt((), tools), prompt_text)


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.mark.parametrize(
    ("family", "text", "content", "arguments"),
    [
        ("hermes", 'Sure.\n<tool_call>\n{"name": "echo", "arguments": {"a": 1}}\n</tool_call>', "Sure.", [{"a": 1}]),
        (
            "hermes",
            '<tool_call>{"name": "echo"}</tool_call>and<tool_call>{"name": "echo", "arguments": "{\\"a\\": 2}"}',
            "and",
            [{}, {"a": 2}],
        ),
        ("hermes", '{"name": "echo", "arguments": {}}', '{"name": "echo", "arguments": {}}', []),
        ("llama", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
        ("qwen3.5", "<tool_call>\n<function=echo>\n<parameter=text>\n  a\n\n</parameter>", "", [{"text": "  a\n"}]),
        ("glm", "<tool_call>echo</tool_call>", "", [{}]),
        ("gemma-4", '<|tool_call>call:echo{a:[1,{<|"|>b<|"|>:None}]}<tool_call|>', "", [{"a": [1, {"b": None}]}]),
        ("python", '<|tool_call_start|>[echo(a="x\ny", b=[true]),echo()]', "", [{"a": "x\ny", "b": [True]}, {}]),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.echo<|channel|>commentary"
            '<|message|>{"a": "<|end|>"}',
            "Wait.",
            [{"a": "<|end|>"}],
        ),
    ],
)
def test_the_forms_of_a_call(family, text, content, arguments):
    message = read(family, text)
    assert (message["content"], calls_of(message)) == (content, [("echo", each) for each in arguments])
    assert "tool_calls" not in read(family, text, tools=())


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "3.10", "3.10"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": ["string", "null"]}, "3.10", "3.10"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3.10", "3.10"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "3", 3),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/Version"}]}, "3.10", "3.10"),
        ({"$ref": "#/$defs/Cycle"}, "1", 1),
        ({"enum": ["1", "true"]}, "true", "true"),
        ({"anyOf": [{"enum": ["None"]}, {"type": "null"}]}, "None", "None"),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"const": "1"}, "1", "1"),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "true", True),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', None, True]", ["a", None, True]),
        ({"type": "object"}, '{"a": null}', {"a": None}),
        (True, "7", 7),
    ],
)
def test_an_argument_without_quotes_is_read_by_its_schema(schema, text, value):
    definitions = {"Version": {"enum": ["3.10"]}, "Cycle": {"$ref": "#/$defs/Cycle"}}
    tools = tools_of([{"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}}])
    for family, call in {
        "qwen3.5": f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>",
        "glm": f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>",
    }.items():
        assert repr(calls_of(read(family, call, tools))) == repr([("f", {"a": value})])


@pytest.mark.parametrize(
    ("family", "text", "prompt_text", "expected"),
    [
        ("hermes", "<think>\nHm.\n</think>\n\nYes", "", ("Hm.", "Yes")),
        ("hermes", "Hm.</think>Yes", "<think>\n", ("Hm.", "Yes")),
        ("hermes", "<think>It is 4, or", "", ("It is 4, or", "")),
        ("hermes", "It is 4, or", "<think>\n", ("It is 4, or", "")),
        ("hermes", "<think>a</think>41</think>42", "", ("a</think>41", "42")),
        ("hermes", "<think><tool_call>?</think>42", "", ("<tool_call>?", "42")),
        ("hermes", " Yes ", "", (None, " Yes ")),
        ("ministral", "[THINK]It is 4, or", "", ("It is 4, or", "")),
        ("ministral", "Write </think>", "", (None, "Write </think>")),
        ("unheard-of", "<say>Write </muse>", "", (None, "Write </muse>")),
        ("gemma-4", "It is 4, or", "<|channel>thought\n", ("It is 4, or", "")),
        ("gpt-oss", "<|channel|>analysis<|message|>It is 4, or", "", ("It is 4, or", "")),
        ("gpt-oss", "<|channel|>commentary<|message|>41<|end|><|start|>assistant<|channel|>fin", "", ("41", "")),
    ],
)
def test_reasoning_is_kept_apart(family, text, prompt_text, expected):
    message = read(family, text, prompt_text=prompt_text)
    assert (message.get("reasoning_content"), message["content"]) == expected and "tool_calls" not in message
    assert read(family, text, prompt_text=prompt_text, reasoning=False) == {"role": "assistant", "content": text}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_broken_call_is_invalid_within_ramet_and_text_outside(family):
    call = FAMILIES[family].call
    broken = call[: call.index("TEXT") + 2]
    message = read(family, broken)
    ((name, arguments),) = calls_of(message)
    assert name == "invalid_tool_call" and arguments["error"] and broken.endswith(arguments["text"])
    assert "tool_calls" not in as_served(message) and as_served(message)["content"] == arguments["text"]

    unknown = read(family, call.replace("echo", "other"))
    assert calls_of(unknown)[0][0] == "invalid_tool_call"
    assert calls_of(as_served(unknown)) == [("other", {"text": "TEXT", "times": 2})]


@pytest.mark.parametrize("family", ["hermes", "qwen3.5", "glm", "ministral", "gemma-4", "deepseek-v3.1", "python"])
def test_the_calls_before_a_broken_one_are_each_read_once(family):
    call = FAMILIES[family].call
    names = [name for name, _ in calls_of(read(family, call * 3 + call[: call.index("TEXT")]))]
    assert names == ["echo"] * 3 + ["invalid_tool_call"]


@pytest.mark.parametrize(
    ("family", "text", "cut_off"),
    [
        ("hermes", '<tool_call>{"name": "echo", "args": {"text": "hi"}}</tool_call>', False),
        (
            "qwen3.5",
            "<tool_call><function=echo><parameter=a>hi<parameter=b>2</parameter></function></tool_call>",
            False,
        ),
        ("qwen3.5", "<tool_call><function=echo><", False),
        ("qwen3.5", "<tool_call><function=echo><parameter=a>hi</parameter>", True),
        ("glm", "<tool_call>echo<arg_key>a</arg_key><arg_value>hi</arg_value>", True),
    ],
)
def test_a_call_that_may_have_lost_an_argument_is_malformed(family, text, cut_off):
    message = chat_of(family).reader.message(text, Prompt((), TOOLS), cut_off=cut_off)
    assert as_served(message) == {"role": "assistant", "content": text}


def assert_survives(family, text):
    message = read(family, text)
    for call in message.get("tool_calls", ()):
        assert call["function"]["name"] in ("echo", "invalid_tool_call")
        assert isinstance(json.loads(call["function"]["arguments"].encode()), dict)
    served = as_served(message)
    assert "invalid_tool_call" in text or all(name != "invalid_tool_call" for name, _ in calls_of(served))
    for each in message, served:
        assert messages_of([each], "messages") == messages_of(items_of([each]), "input") == (each,)
    return message


@pytest.mark.parametrize("family", FAMILIES)
def test_any_text_gives_a_message_that_survives_both_apis_and_the_template(family):
    random, (_, answer, call, _) = Random(family), FAMILIES[family]
    hazards = ["[" * 2000, "(" * 300, '"\\ud83d"', "NaN", "1e999", "9" * 5000, "{1, 2}", "b''", "\0", "é", '"', "\\"]
    for trial in range(300):
        pieces = atoms(random.choice([call, call + call, answer + call]))
        for _ in range(random.randint(1, 4)):
            place = random.randrange(len(pieces))
            pieces[place : place + random.randint(0, 2)] = [random.choice([*hazards, *pieces, ""])]
        message = assert_survives(family, "".join(pieces))
        if trial % 10 == 0:
            chat_of(family).text(Prompt(({"role": "user", "content": "a"}, message), TOOLS))


@pytest.mark.parametrize("family", FAMILIES)
def test_any_arguments_come_back_from_what_the_template_writes(family):
    random, chat = Random(family), chat_of(family)

    def value(depth):
        text = "".join(random.choices(["a", " ", "\n", '"', "'", "\\", "é", "{", "]", ",", ":", "<b>", "1"], k=5))
        nested = [[value(depth - 1)], {"k": value(depth - 1)}] if depth else []
        return random.choice([f"x{text}", random.randint(-9, 9), 0.25, True, None, *nested])

    for _ in range(30):
        arguments = {f"key{n}": value(2) for n in range(random.randint(0, 3))}
        call = {"id": "call00000", "type": "function", "function": {"name": "echo", "arguments": arguments}}
        text = chat._probe.written({"role": "assistant", "content": "", "tool_calls": [call]})
        assert calls_of(read(family, text)) == [("echo", arguments)]

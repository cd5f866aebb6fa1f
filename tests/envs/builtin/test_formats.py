"""Instruction following and structured outputs."""

import json

import pytest

from ramet import ConfigError
from ramet.envs.builtin.instruction_checks import CHECKS
from support.grading import assert_rewards, grade

ENGLISH = "the weather is lovely today and we should all go outside"
CHECK_CASES = {
    "keywords:existence": ({"keywords": ["cat", "c++"]}, "Cats like C++", "Cats like C"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat"]}, "Cats", "A Cat."),
    "keywords:frequency": ({"keyword": "go", "frequency": 2, "relation": "at least"}, "Go, go", "Go"),
    "keywords:letter_frequency": ({"letter": "a", "let_frequency": 2, "let_relation": "less than"}, "Ab", "Aa"),
    "language:response_language": ({"language": "de"}, "Das Wetter ist heute wirklich sehr schön", ENGLISH),
    "length_constraints:number_words": ({"num_words": 3.0, "relation": "less than"}, "One two", "One two three"),
    "length_constraints:number_sentences": (
        {"num_sentences": 2, "relation": "at least"},
        "Hi! Bye.",
        "Dr. Li paid 1.5.",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb\n***", "a *** *** b"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
        'a\n\n"So, b',
        "So\n\nb",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] [b]", "[a] [b\n]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "a\np. s. b", "a pass b"),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "* a\n  - b\n**c**", "* a"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "**a** * *"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 Part 2",
        "Part 1 Part",
    ),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "{a: 1}"),
    "detectable_format:title": ({}, "<<Title>>", "<< >>"),
    "detectable_format:constrained_response": ({}, "My answer is no.", "My answer is no. My answer is yes."),
    "combination:two_responses": ({}, "a******b", "a******a"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi"}, "say hi. Hi!", "Hi!"),
    "startend:end_checker": ({"end_phrase": "Bye."}, '"So, bye."', "Bye. Now"),
    "startend:quotation": ({}, '"a\nb"', '"'),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.title()),
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        "NO WAY",
        "NO Way",
    ),
    "punctuation:no_comma": ({}, "a b", "a, b"),
    "paragraphs:paragraphs": ({}, "a *** b", "a"),
    "first_word:first_word_sent": ({"first_word": "so"}, "So, yes. So no.", "So yes. But no."),
    "last_word:last_word_answer": ({"last_word": "end"}, "The End!", "End it"),
    "count:lowercase_counting": ({"N": 1}, "A b", "a b"),
    "letters:letter_counting": ({"N": 3, "relation": "at least"}, "a b c", "a b 3"),
}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "pets": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name"],
}


def instructed(*names, **fields):
    return {
        "instruction_id_list": names,
        "kwargs": [CHECK_CASES[name][0] | {"unused": None} for name in names],
        **fields,
    }


def shaped(schema=PERSON, **fields):
    return {"schema_str": json.dumps(schema), **fields}


def test_every_check_passes_one_text_and_fails_another():
    assert CHECK_CASES.keys() == CHECKS.keys()
    both = ("punctuation:no_comma", "startend:quotation")
    assert_rewards(
        {"type": "instruction_following"},
        [(instructed(name), text, 1 - n) for name, (_, *texts) in CHECK_CASES.items() for n, text in enumerate(texts)]
        + [
            (instructed(*both), "a b", 0),
            ({"verifier_metadata": instructed(*both, grading_mode="fraction")}, "a b", 0.5),
            (instructed("punctuation:no_comma"), " ", 0),
        ],
    )


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction_id_list": ["punctuation:no_dot"], "kwargs": [{}]}, "there is no check 'punctuation:no_dot'"),
        ({"instruction_id_list": ["keywords:existence"], "kwargs": [{}]}, "needs a valid keywords"),
        ({"instruction_id_list": ["punctuation:no_comma"], "kwargs": []}, "lists of the same length"),
    ],
)
def test_an_unknown_or_incomplete_check_is_an_error_and_never_a_zero(project, row, expected):
    project.configure(env={"main": {"type": "instruction_following"}})
    project.write_rows("train.jsonl", [{"prompt": "a", **row}])
    with pytest.raises(ConfigError, match=f"train.jsonl, line 1: .*{expected}"):
        project.train()
    bad, good = grade({"type": "instruction_following"}, [(row, "a"), (instructed("punctuation:no_comma"), "a")])
    assert (bad["reward"], good["reward"]) == (None, 1)


def test_structured_outputs():
    def called(name, arguments):
        return {"type": "function_call", "call_id": "c", "name": name, "arguments": json.dumps(arguments)}

    tool = shaped(response_mode="tool_call", tool_name="save", tool_payload_key="data")
    wrapped = {"type": "object", "properties": {"person": {"$ref": "#/$defs/person"}}, "$defs": {"person": PERSON}}
    table, optional = {"type": "array", "items": PERSON}, {"type": "object", "properties": {"a": {}}}
    cases = [
        (shaped(), '{"name": "Ada"}', None),
        (shaped(), '{"name": "Ada", "age": "36"}', "validation_error"),
        (shaped(), '{"name": "Ada", "extra": 1}', "validation_error"),
        (shaped(), '```json\n{"name": "Ada"}\n```', "parse_error"),
        (shaped(), " ", "empty_response"),
        (shaped(optional), "{}", "empty_response"),
        (shaped(expected_value={"name": "Ada"}), '{"name": "Bob"}', "wrong_value"),
        (shaped(schema_type="yaml"), "name: 2020-01-01\nage: 36", None),
        (shaped(schema_type="toml"), 'name = "Ada"\npets = ["cat"]', None),
        (shaped(wrapped, schema_type="xml"), "<person><name/><age>36</age><pets><pet>cat</pet></pets></person>", None),
        (shaped(wrapped, schema_type="xml"), "<person><name>A</name><age>old</age></person>", "validation_error"),
        (shaped(table, schema_type="csv"), "name,age\nAda,36", None),
        (shaped(table, schema_type="csv"), "name,age\nAda,3.5", "validation_error"),
        (shaped(table, schema_type="csv"), "I cannot do that", "empty_response"),
        (tool, [called("save", {"data": {"name": "Ada"}})], None),
        (tool, [called("save", {"name": "Ada"})], "missing_tool_payload_key"),
        (tool, [called("load", {})], "wrong_tool_name"),
        (tool, [called("save", {})] * 2, "multiple_tool_calls"),
        (tool, "No", "missing_tool_call"),
    ]
    found = assert_rewards(
        {"type": "structured_outputs"}, [(row, answer, error is None) for row, answer, error in cases]
    )
    assert [line["error_type"] for line in found] == [error for *_, error in cases]
    assert_rewards({"type": "structured_outputs", "require_all_properties": True}, [(shaped(), '{"name": "Ada"}', 0)])


def test_a_schemas_reference_to_a_url_is_not_fetched(endpoint):
    endpoint.RequestHandlerClass = type(
        "Recording", (endpoint.RequestHandlerClass,), {"do_GET": lambda _: endpoint.requests.append("GET")}
    )
    remote, local = grade({"type": "structured_outputs"}, [(shaped({"$ref": endpoint.url}), "1"), (shaped(), "1")])
    assert (remote["reward"], local["reward"], endpoint.requests) == (None, 0, [])

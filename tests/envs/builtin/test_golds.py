"""A row whose gold could never be paid is refused by its line, before the model loads."""

import json
import math
import re
from decimal import Decimal

import pytest

from ramet import ConfigError
from support.grading import GYM_DATA, needs_gym_data
from support.project import read_lines
from support.shards import sharded

OPTIONS = {"options": {"A": "Mars", "B": "Venus"}}
LEGS = {"metadata": {"source_dataset": "leg_counting"}}
NUMBER = {"schema_str": json.dumps({"type": "number"})}
NO_JUDGE = {"base_url": "http://127.0.0.1:9/v1", "model": "never asked"}
PROSE = "All positive integers whose prime factors are odd"


def gold(value, **fields):
    return {"expected_answer": value, **fields}


def instructed(name, **arguments):
    return {"instruction_id_list": [name], "kwargs": [arguments]}


def unit_test(given, expected):
    return {"verifier_metadata": {"unit_tests": {"inputs": [given], "outputs": [expected], "fn_name": "f"}}}


def problems(project, environment, rows):
    """The last row is bad, so that no model is loaded."""
    project.configure(env={"main": environment})
    lines = (json.dumps({"prompt": "?", **row}) + "\n" for row in rows)
    (project.path / "train.jsonl").write_text("".join(lines))
    with pytest.raises(ConfigError) as raised:
        project.train()
    return {int(line): text for line, text in re.findall(r"train.jsonl, line (\d+): (.*)", str(raised.value))}


# The environment, a sound row, and bad rows by a word of their refusal.
CASES = [
    (
        {"type": "math"},
        gold("She has a dozen eggs, and then she buys another dozen.\n#### 24"),
        {"NaN": gold("nan"), "braces": gold(r"\frac{1}{2"), "empty": gold("$$"), "`judge`": gold(PROSE)},
    ),
    (
        {"type": "math"},
        gold(r"]0, \frac12["),
        {
            r"formula: '\\frac{1}'": gold(r"\frac{1}"),
            "formula: '(1, 2'": gold("(1, 2"),
            r"has '\x0crac'": gold("\frac{1}{2}"),
            r"has '\times'": gold("2 \times 3"),
            "#DIV/0!": gold("#DIV/0!"),
        },
    ),
    ({"type": "math", "judge": NO_JUDGE}, gold(PROSE), {"NaN": gold("NaN")}),
    ({"type": "llm_judge", "judge": NO_JUDGE}, gold("Nan"), {"NaN": gold("nan")}),
    ({"type": "mcqa"}, gold("b", **OPTIONS), {"the options are A, B": gold("E", **OPTIONS)}),
    (
        {"type": "string_match"},
        gold("a\nb", extraction_mode="full_response"),
        {"as 'a'": gold("a\nb"), "boxed reads": gold("{", extraction_mode="boxed"), "NaN": gold("nan")},
    ),
    ({"type": "translation"}, {"translation": "Ja"}, {"NaN": {"translation": "nan"}}),
    (
        {"type": "structured_outputs"},
        NUMBER | {"expected_value": "1"},
        {
            "no valid JSON Schema": {"schema_str": '{"type": "text"}'},
            "does not hold": {"schema_str": '{"items": {"$ref": "#/$defs/gone"}}'},
            "does not fit": NUMBER | {"expected_value": True},
            "NaN": NUMBER | {"expected_value": "NaN"},
            "a reply in csv": NUMBER | {"schema_type": "csv"},
        },
    ),
    (
        {"type": "structured_outputs"},
        {"schema_str": json.dumps({"properties": {"a": {"enum": [1, "b"]}}, "required": ["a"], "example": 1})},
        {
            "would pay any reply": {"schema_str": json.dumps({"name": "n", "schema": {"type": "number"}})},
            "minItems": {"schema_str": json.dumps({"properties": {"a": {"minItems": -1}}})},
            "pattern": {"schema_str": json.dumps({"anyOf": [{"pattern": "("}]})},
            "required": {"schema_str": json.dumps({"items": {"required": True}})},
        },
    ),
    (
        {"type": "counter"},
        {"initial_count": "3.0", "expected_count": 5},
        {"whole number": {"initial_count": 3.5, "expected_count": 5}},
    ),
    (
        {"type": "instruction_following"},
        instructed("language:response_language", language="de"),
        {
            "valid language": instructed("language:response_language", language="German"),
            "valid keywords": instructed("keywords:existence", keywords=[None]),
            "no reply can pass": instructed("length_constraints:number_words", num_words=0, relation="less than"),
        },
    ),
    (
        {"type": "code", "sandbox": "none"},
        unit_test('"a"\n2', "3"),
        {"a line of an input": unit_test("'a'", "3"), "NaN": unit_test("1", "NaN")},
    ),
    (
        {"type": "reasoning_gym", "sandbox": "none"},
        LEGS | {"answer": "4"},
        {
            "not registered": {"answer": "4", "metadata": {"source_dataset": "legs"}},
            "cannot score": LEGS | {"answer": None},
            "would earn 0.05": {
                "answer": "2",
                "metadata": {"source_dataset": "countdown", "numbers": [2], "target": 6},
            },
        },
    ),
]


@pytest.mark.parametrize(("environment", "sound", "bad"), CASES, ids=[case[0]["type"] for case in CASES])
def test_a_gold_that_no_reply_could_match_is_refused(project, environment, sound, bad):
    found = problems(project, environment, [sound] * 200 + list(bad.values()))
    assert list(found) == list(range(201, 201 + len(bad)))
    assert [text for words, text in zip(bad, found.values(), strict=True) if words not in text] == []


@pytest.mark.parametrize("place", ["server", "shard"])
def test_golds_are_checked_wherever_their_grader_runs(project, place):
    env = {"main": {"type": "mcqa", "server": place == "server"}}
    if place == "shard":
        env["nemo_gym"] = sharded({"name": "pool", "environments": ["main"]})
    project.configure(env=env)
    project.write_rows("train.jsonl", [{"prompt": "?", **gold(letter, **OPTIONS)} for letter in "AE"])
    with pytest.raises(ConfigError, match=r"line 2: .*the options are A, B"):
        project.train()


@pytest.mark.slow
def test_the_last_of_many_distinct_schemas_is_checked(project):
    """The metaschema alone would take over a minute for these."""
    fields = {f"field{n}": {"type": "string", "description": "Some text."} for n in range(40)}
    rows = [{"schema_str": json.dumps({"title": str(n), "properties": fields})} for n in range(6000)]
    assert list(problems(project, {"type": "structured_outputs"}, [*rows, {"schema_str": '{"type": 1}'}])) == [6001]


def test_a_decimal_column_holds_golds(project, endpoint):
    import pyarrow.parquet

    rows = [{"prompt": "?", **gold(Decimal("1.50"))}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), project.path / "rows.parquet")
    project.ask(endpoint)
    project.configure(env={"main": {"type": "string_match"}}, data={"train": "rows.parquet"})
    endpoint.script = lambda _: "Answer: 1.5"
    assert [line["reward"] for line in project.evaluate().rollouts("validation")] == [1]


@pytest.mark.parametrize("kind", ["math", "string_match", "mcqa"])
def test_a_missing_value_of_a_table_is_no_gold(project, kind):
    import pyarrow.parquet

    rows = [{"prompt": "?", **gold(math.nan, **OPTIONS)}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), project.path / "rows.parquet")
    project.configure(env={"main": {"type": kind}}, data={"train": "rows.parquet"})
    with pytest.raises(ConfigError, match=r"rows.parquet, row 1: .*expected_answer"):
        project.train()


@needs_gym_data
@pytest.mark.parametrize("kind", ["mcqa", "string_match", "structured_outputs", "instruction_following"])
def test_gyms_own_rows_pass(project, kind):
    rows = read_lines(GYM_DATA / kind / "example.jsonl")
    rows = [row | {"agent_ref": {"name": "main"}} for row in rows]
    assert list(problems(project, {"type": kind}, [*rows, {}])) == [len(rows) + 1]

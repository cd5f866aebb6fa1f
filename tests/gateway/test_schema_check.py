"""The check of a value against its schema agrees with jsonschema, and blames no model for a bad schema."""

import random

import pytest

from ramet.gateway.schema_check import violation

SCALARS = [None, True, False, 2, 3, 7, 2.5, 4.0, -5, "", "a", "abc", "B7"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 3:
        return {key: random_value(rng, depth - 1) for key in rng.sample("abc", rng.randrange(3))}
    return rng.choice(SCALARS)


def random_schema(rng, depth=2):
    def part():
        return random_schema(rng, depth - 1) if depth else rng.random() < 0.7

    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    bounds += [end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties")]
    keywords = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 3)]),
        "enum": lambda: rng.sample(SCALARS, 5),
        "const": lambda: rng.choice(SCALARS),
        "required": lambda: rng.sample("abc", 1),
        "pattern": lambda: rng.choice(["^a", r"\d$"]),
        "properties": lambda: {key: part() for key in rng.sample("abc", 2)},
        "$ref": lambda: "#/$defs/Part",
        rng.choice(bounds): lambda: rng.randrange(1, 4),
        **dict.fromkeys(("items", "additionalProperties"), part),
        **dict.fromkeys(("anyOf", "allOf", "prefixItems"), lambda: [part(), part()]),
    }
    return {name: keywords[name]() for name in rng.sample(sorted(keywords), 2)}


def test_it_agrees_with_jsonschema():
    jsonschema = pytest.importorskip("jsonschema")
    rng, verdicts = random.Random(0), []
    for _ in range(1500):
        schema, value = random_schema(rng) | {"$defs": {"Part": {"type": rng.sample(TYPES, 4)}}}, random_value(rng)
        verdicts.append(jsonschema.Draft202012Validator(schema).is_valid(value))
        assert (violation(value, schema) is None) == verdicts[-1], (value, schema)
    assert 0.3 < sum(verdicts) / len(verdicts) < 0.7


def test_it_says_where_and_knows_the_common_formats():
    schema = {"properties": {"days": {"items": {"format": "date"}}}}
    assert violation({"days": ["2031-02-28", "2031-02-30"]}, schema) == "$.days.1 breaks `format`"


@pytest.mark.parametrize(
    "schema",
    [
        None,
        {"type": "any", "required": True, "minLength": "9", "enum": 3, "anyOf": {}, "format": [], "pattern": "(?=b"},
        {"$ref": "#"},
        {"$ref": "other.json"},
        {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]},
        {"pattern": "^(a+)+$|!"},
    ],
)
def test_a_schema_that_is_broken_or_costly_blames_nobody(schema):
    assert violation("a" * 60 + "!", schema) is None

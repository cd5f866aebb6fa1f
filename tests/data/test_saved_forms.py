"""Data and configs as people, Windows and spreadsheets save them."""

import json
from contextlib import closing

import pytest

from ramet import ConfigError
from ramet.config.load import read_config
from ramet.data.settings import SourceSettings
from ramet.data.table import Table

ROWS = [{"prompt": "Half of 3, please", "answer": "1.5"}, {"prompt": "Grüße;\nand you?", "answer": "fine"}]
CSV = 'prompt,answer\n"Half of 3, please",1.5\n"Grüße;\nand you?",fine\n'
SEMICOLONS = 'prompt;answer\nHalf of 3, please;1.5\n"Grüße;\nand you?";fine\n'
TEXTS = {
    "rows.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "rows.tsv": 'prompt\tanswer\nHalf of 3, please\t1.5\n"Grüße;\nand you?"\tfine\n',
    "rows.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "rows.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
}
CONFIG = """\
policy:
  model_name: some-model
  optimizer:
    lr: 1e-6
data: {train: my data/rows 1.csv}
env:
  quiz: {reward: "json:loads", args: {note: "Note:\N{NO-BREAK SPACE}kept"}}
"""
FORMS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n  \n{text}\n\n \n",
}


@pytest.fixture
def save(tmp_path):
    def write(name, text, encoding="utf-8"):
        path = tmp_path / "my project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write


def rows_in(path, environments=("main",), **settings):
    with closing(Table(SourceSettings(path=path, **settings), {name: name for name in environments})) as table:
        return [table.task(index, "").row for index in range(len(table))]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", TEXTS)
def test_rows_read_the_same_however_the_text_is_saved(save, name, form):
    assert rows_in(save(name, FORMS[form](TEXTS[name]))) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "Quiz of the week\n" + CSV,
        "Quiz of the week,\n,\n" + CSV,
        '"Quiz, with\na long title",\n' + CSV,
        "# Exported: 2025-01-31\n# Source: a sheet\n" + CSV,
        "sep=;\n" + SEMICOLONS,
        "Quiz, week 3, final;\n" + SEMICOLONS,
    ],
)
def test_a_title_above_the_header_is_passed_over(save, text):
    assert rows_in(save("rows.csv", text)) == ROWS


def test_a_mapped_column_finds_the_header_too(save):
    path = save("rows.csv", "Quiz\n\nQuestion,answer\nWhat is this called?,prompt\n")
    (row,) = rows_in(path, columns={"prompt": "question"})
    assert (row["prompt"], row["answer"]) == ("What is this called?", "prompt")


def test_a_column_goes_by_its_own_name_and_by_its_plain_one(save):
    path = save("rows.csv", "PROMPT, Task Source ,Id,ID\nHello,maths,1,2\n")
    own = {"PROMPT": "Hello", "Task Source": "maths", "Id": "1", "ID": "2"}
    assert rows_in(path, ("maths", "chat")) == [own | {"prompt": "Hello", "task_source": "maths"}]


@pytest.mark.parametrize(
    ("name", "text", "row"),
    [
        ("a.tsv", "prompt\nOne, two; three\n", {"prompt": "One, two; three"}),
        ("a.csv", "prompt;a, b, or c\nWhich?;b\n", {"prompt": "Which?", "a, b, or c": "b", "a,_b,_or_c": "b"}),
        ("a.csv", ",prompt,\n0,Hello,\n", {"prompt": "Hello"}),
    ],
)
def test_the_delimiter_is_the_one_that_sets_the_prompt_apart(save, name, text, row):
    assert rows_in(save(name, text)) == [row]


@pytest.mark.parametrize(
    ("name", "text", "encoding", "cause"),
    [
        ("a.csv", "Exported,today\n" + CSV, "utf-8", "line 2 looks like the header"),
        ("a.csv", "question,answer\nWhat is this?,prompt\nAnd this?,text\n", "utf-8", "name the prompt's column"),
        ("a.csv", "Quiz\n\n" + CSV + "Total\n", "utf-8", "line 7: 1 cells, but the header has 2"),
        ("a.csv", CSV, "cp1252", r"not UTF-8 text, at .*Gr\\xfc\\xdfe"),
        ("a.tsv", TEXTS["rows.tsv"], "utf-16", "Save the file as UTF-8"),
        ("a.jsonl", TEXTS["rows.json"], "utf-8", "need a name ending in .json"),
    ],
)
def test_rows_that_cannot_be_read_for_certain_are_refused_with_the_cause(save, name, text, encoding, cause):
    with pytest.raises(ConfigError, match=cause):
        rows_in(save(name, text, encoding))


@pytest.mark.parametrize("form", FORMS)
def test_a_config_reads_the_same_however_it_is_saved(save, form):
    rows = save("my data/rows 1.csv", CSV)
    config, problems = read_config(save("my config.yaml", FORMS[form](CONFIG)), [], "train")
    assert not problems
    assert (config.policy.optimizer.lr, config.data.train[0].path) == (0.000001, rows)
    assert config.env.named["quiz"].args == {"note": "Note:\N{NO-BREAK SPACE}kept"}


@pytest.mark.parametrize("number", ["1e-6", "1E-6", "1.e-6", "1.0e-06", "0.000001"])
def test_an_override_takes_any_spelling_of_a_number_and_a_path_with_spaces(save, number):
    rows = save("other rows.csv", CSV)
    overrides = [f"policy.optimizer.lr={number}", f"data.train={rows}"]
    config, problems = read_config(save("config.yaml", CONFIG.replace("1e-6", "1.0")), overrides, "train")
    assert (problems, config.policy.optimizer.lr, config.data.train[0].path) == ([], 0.000001, rows)


@pytest.mark.parametrize(
    ("clean", "typed", "cause"),
    [
        ("    lr", "\tlr", "line 4 has a tab"),
        ("    lr", "\N{NO-BREAK SPACE}" * 4 + "lr", "line 4 has a no-break space"),
        ("lr: ", "lr:\N{NO-BREAK SPACE}", "line 4 has a no-break space"),
        ("policy:", "policy:\N{NO-BREAK SPACE}", "line 1 has a no-break space"),
        ("data:", "---\ndata:", "expected a single document"),
    ],
)
def test_a_config_with_a_fault_of_layout_is_refused_with_the_cause(save, clean, typed, cause):
    with pytest.raises(ConfigError, match=cause):
        read_config(save("config.yaml", CONFIG.replace(clean, typed)), [], "train")


@pytest.mark.parametrize(
    ("override", "cause"),
    [("policy.optimizer={lr: 0,001}", "a decimal comma"), ("env={no: {}}", "env.False: YAML reads a key such as no")],
)
def test_a_key_that_yaml_does_not_read_as_text_is_refused_with_the_cause(save, override, cause):
    save("my data/rows 1.csv", CSV)
    _, (problem,) = read_config(save("config.yaml", CONFIG), [override], "train")
    assert cause in problem


@pytest.mark.parametrize(("typed", "cause"), [("01234", "in base 8, as 668"), ("10:30", "in base 60, as 630")])
def test_a_number_that_yaml_reads_in_another_base_is_refused_unless_it_is_quoted(save, typed, cause):
    save("my data/rows 1.csv", CSV)
    with pytest.raises(ConfigError, match=f"line 7: YAML reads {typed} {cause}"):
        read_config(save("config.yaml", CONFIG.replace("{note:", f"{{code: {typed}, note:")), [], "train")
    _, (problem,) = read_config(save("config.yaml", CONFIG), [f"env.quiz.args.code={typed}"], "train")
    assert f"env.quiz.args.code: YAML reads {typed} {cause}" in problem
    config, problems = read_config(save("config.yaml", CONFIG), [f"env.quiz.args.code='{typed}'", "seed=07"], "train")
    assert (problems, config.env.named["quiz"].args["code"], config.seed) == ([], typed, 7)

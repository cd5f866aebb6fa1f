"""Rows as data sets publish them give the prompt that their authors meant, or are refused with the cause."""

import csv
import io
import json
from contextlib import closing
from random import Random

import pytest

from ramet import ConfigError
from ramet.data.settings import SourceSettings
from ramet.data.table import Table
from ramet.errors import BadInput
from ramet.runtime.encoding import loads, loads_reply


def said(role, content):
    return {"role": role, "content": content}


QUESTION, GOLD, SYSTEM = said("user", "2 + 3?"), said("assistant", "5"), said("system", "Be brief.")
SHAREGPT = [{"from": "human", "value": "2 + 3?"}, {"from": "gpt", "value": "5"}]
ALPACA = {"instruction": "Add.", "input": "2 + 3", "output": "5"}


@pytest.fixture
def asked(project, endpoint):
    """Evaluates a source, and gives the requests that the model got."""

    def evaluate(rows=None, **source):
        if rows is not None:
            source["path"] = str(project.write_rows("rows.jsonl", rows))
        project.ask(endpoint)
        project.configure(data={"validation": source})
        project.evaluate()
        return endpoint.requests

    return evaluate


def tasks_in(path, **source):
    with closing(Table(SourceSettings(path=path, **source), {"main": "main"})) as table:
        return [table.task(index, "") for index in range(len(table))]


def as_table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def test_a_gold_reply_is_graded_against_and_never_shown(project, endpoint, asked):
    project.use("def custom(answer, row): return float(answer == row['gold'] == row['messages'][-1]['content'])")
    endpoint.script = lambda _: "5"
    (request,) = asked([{"messages": [QUESTION, GOLD]}], columns={"gold": "messages.-1.content"})
    assert request["messages"] == [QUESTION]
    (rollouts,) = project.path.glob("**/rollouts/*.jsonl")
    assert json.loads(rollouts.read_text())["reward"] == 1


ROWS = {
    "earlier replies stay": ({"messages": [QUESTION, GOLD, QUESTION, GOLD]}, {}, [QUESTION, GOLD, QUESTION]),
    "a gold in two messages": ({"messages": [QUESTION, GOLD, GOLD]}, {}, [QUESTION]),
    "messages mapped to prompt": ({"messages": [QUESTION, GOLD]}, {"columns": {"prompt": "messages"}}, [QUESTION]),
    "a preference pair": ({"chosen": [QUESTION, GOLD]}, {"columns": {"prompt": "chosen"}}, [QUESTION]),
    "messages chosen over a prompt": (
        {"prompt": "Be brief.", "chat": [SYSTEM, QUESTION, GOLD]},
        {"columns": {"messages": "chat"}},
        [SYSTEM, QUESTION],
    ),
    "a system beside messages": ({"system": "Be brief.", "messages": [QUESTION, GOLD]}, {}, [SYSTEM, QUESTION]),
    "a gold in prompt": ({"prompt": [QUESTION, GOLD]}, {"last_assistant_message": "reference"}, [QUESTION]),
    "history": ({"messages": [QUESTION, GOLD]}, {"last_assistant_message": "history"}, [QUESTION, GOLD]),
    "a Gym row": ({"responses_create_params": {"input": [QUESTION, GOLD]}}, {}, [QUESTION, GOLD]),
    "an empty prefill": ({"prompt": [QUESTION, said("assistant", "")]}, {}, [QUESTION]),
    "JSON in a cell": ({"prompt": json.dumps([SYSTEM, QUESTION], indent=1)}, {}, [SYSTEM, QUESTION]),
    "pandas' spelling": ({"prompt": repr([SYSTEM, QUESTION])}, {}, [SYSTEM, QUESTION]),
    "another key first": ({"prompt": json.dumps([{"name": None} | QUESTION])}, {}, [QUESTION]),
    "accounts": ({"prompt": '[{"id": 1, "role": "user"}]'}, {}, [said("user", '[{"id": 1, "role": "user"}]')]),
    "a question on a list": ({"prompt": f"{[QUESTION]} Who?"}, {}, [said("user", f"{[QUESTION]} Who?")]),
    "other JSON": ({"prompt": '[{"role": "chef"}]'}, {}, [said("user", '[{"role": "chef"}]')]),
    "ShareGPT": ({"conversations": SHAREGPT, "system": "Be brief."}, {}, [SYSTEM, QUESTION]),
    "ShareGPT as prompt": ({"chat": json.dumps(SHAREGPT)}, {"columns": {"prompt": "chat"}}, [QUESTION]),
    "ShareGPT's chatgpt": ({"conversations": [SHAREGPT[0], {"from": "chatgpt", "value": "5"}]}, {}, [QUESTION]),
    "ShareGPT among other layouts": ({"prompt": None, "conversations": SHAREGPT}, {}, [QUESTION]),
    "Alpaca among other layouts": (
        ALPACA | {"prompt": None, "responses_create_params": None},
        {},
        [said("user", "Add.\n\n2 + 3")],
    ),
    "an index into pandas' cell": ({"turns": "['2 + 3?']"}, {"columns": {"prompt": "turns.0"}}, [QUESTION]),
    "LMSYS": ({"conversation": [QUESTION, GOLD]}, {}, [QUESTION]),
    "Alpaca": (ALPACA, {}, [said("user", "Add.\n\n2 + 3")]),
    "Alpaca by columns": (ALPACA, {"columns": {"prompt": "instruction"}}, [said("user", "Add.\n\n2 + 3")]),
    "Alpaca without input": (ALPACA | {"input": None}, {}, [said("user", "Add.")]),
    "an input that is the gold": (ALPACA, {"columns": {"gold": "input"}}, [said("user", "Add.")]),
    "Dolly": ({"instruction": "Add.", "context": "2 + 3"}, {}, [said("user", "Add.\n\n2 + 3")]),
    "LLaMA-Factory": (
        {"instruction": "2 + 3?", "system": "Be brief.", "history": [["2 + 3?", "5"]]},
        {},
        [SYSTEM, QUESTION, GOLD, QUESTION],
    ),
    "an index": ({"turns": ["2 + 3?", "Sure?"]}, {"columns": {"prompt": "turns.0"}}, [QUESTION]),
    "an index into a cell": ({"turns": '["2 + 3?"]'}, {"columns": {"prompt": "turns[0]"}}, [QUESTION]),
    "a container's image": ({"prompt": "2 + 3?", "image": "python:3.12"}, {}, [QUESTION]),
    "an image for the grader": ({"prompt": "2 + 3?", "image": "a.png"}, {"allow_media": True}, [QUESTION]),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_model_is_asked_what_the_row_means(asked, name):
    row, source, messages = ROWS[name]
    assert [request["messages"] for request in asked([row], **source)] == [messages]


@pytest.mark.parametrize(
    ("template", "columns", "text"),
    [
        ("{instruction} ({input}) {options.1} {options}", {}, 'Add. (2 + 3) 5 ["4", 5]'),
        ("{} ({input})", {"prompt": "instruction"}, "Add. (2 + 3)"),
        ("Q: {}", {"prompt": "instruction"}, "Q: Add.\n\n2 + 3"),
        ("{prompt}", {"prompt": "log"}, json.dumps([QUESTION])),
    ],
)
def test_a_prompt_file_takes_any_field(project, asked, template, columns, text):
    row = ALPACA | {"options": ["4", 5], "log": json.dumps([QUESTION])}
    (request,) = asked([row], columns=columns, prompt_file=str(project.write("form.txt", template)))
    assert request["messages"] == [said("user", text)]


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]}


@pytest.mark.parametrize(
    ("row", "source", "cause"),
    [
        ({"messages": [GOLD]}, {}, "no prompt is left. .*last_assistant_message"),
        ({"prompt": [QUESTION, CALL]}, {}, "ends with a tool call.*last_assistant_message"),
        ({"prompt": '[{"role": "user", "content": "a" "b"}]'}, {}, "looks like a list of messages.*prompt_file"),
        ({"prompt": json.dumps([QUESTION, GOLD])[:-5]}, {}, "looks like a list of messages"),
        ({"prompt": json.dumps({"messages": [QUESTION, GOLD]})}, {}, "messages: prompt.messages"),
        ({"responses_create_params": {"input": "a"}, "q": "b"}, {"columns": {"prompt": "q"}}, "has one too"),
        ({"prompt": "<|im_start|>user", "messages": [QUESTION, GOLD]}, {}, "use_chat_template"),
        ({"prompt": "a", "question_image": "1.png"}, {}, "'question_image' holds an image"),
        ({"prompt": "a", "file_name": "1.jpg"}, {}, "'file_name' holds an image"),
        ({"prompt": "a", "images": '["1.png"]'}, {}, "'images' holds an image"),
        ({"prompt": [QUESTION | {"images": ["1.png"]}]}, {}, "has images"),
        ({"prompt": [said("user", [{"type": "image", "text": ""}])]}, {}, "of the type 'image'"),
        ({"prompt": "a", "gold": []}, {"columns": {"answer": "gold.0"}}, r"no column 'gold.0'; gold is \[\]"),
        ({"prompt": "What is this?", "image_url": "cat.JPG"}, {}, "'image_url' holds an image.*allow_media"),
        ({"prompt": "a", "figures": [{"bytes": None, "path": "1"}]}, {}, "'figures' holds an image"),
        ({"prompt": [said("user", [{"type": "text", "text": "a"}, {"type": "image"}])]}, {}, "of the type 'image'"),
    ],
)
def test_a_row_that_would_be_misread_is_refused_by_line(asked, row, source, cause):
    with pytest.raises(ConfigError, match=f"line 1: .*{cause}"):
        asked([row], **source)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.xlsx", "a spreadsheet.*as CSV"), ("a.jsonl.zst", "packed as .zst"), ("a.arrow", "`dataset`")],
)
def test_a_format_that_is_not_read_is_named(project, asked, name, cause):
    with pytest.raises(ConfigError, match=cause):
        asked(path=str(project.write(name, "PK")))


def test_a_dataset_with_images_is_refused(tmp_path, asked):
    datasets, image = pytest.importorskip("datasets"), pytest.importorskip("PIL.Image")
    dataset = datasets.Dataset.from_list([{"prompt": "What is this?", "figure": image.new("L", (2, 2))}])
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in ({"dataset": "saved"}, {"path": "rows.parquet"}):
        with pytest.raises(ConfigError, match="row 1: the column 'figure' holds an image"):
            asked(**source)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.mark.parametrize("made_by", ["from_list", "from_json"])
def test_tools_and_calls_in_parquet_give_the_prompts_that_json_gives(project, made_by):
    datasets = pytest.importorskip("datasets")
    other_call = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {"city": "Oslo"}}}]}
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    rows = [
        {"prompt": [QUESTION, CALL, said("tool", "2")], "tools": [tool("add", a={"type": "integer", "default": 1})]},
        {
            "prompt": [QUESTION, other_call, said("tool", "x")],
            "tools": [tool("find", a={"type": "string"}, z=optional)],
        },
    ]
    path = project.write_rows("rows.jsonl", rows)
    if made_by == "from_list":
        dataset = datasets.Dataset.from_list(rows)
    else:
        dataset = datasets.Dataset.from_json(str(path), cache_dir=project.path / "cache")
    dataset.to_parquet(project.path / "rows.parquet")
    found, expected = ([task.prompt for task in tasks_in(each)] for each in (project.path / "rows.parquet", path))
    assert found == expected and [list(prompt.tools) for prompt in found] == [row["tools"] for row in rows]


@pytest.mark.parametrize("column", ["conversation", "responses_create_params"])
def test_parquet_keeps_whole_numbers_and_each_calls_own_arguments(project, asked, column):
    import pyarrow.parquet

    def row(arguments, parameter):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        turns, tools = [QUESTION, call, said("tool", "5")], [tool("f", a=parameter)]
        return (
            {column: turns, "tools": tools} if column == "conversation" else {column: {"input": turns, "tools": tools}}
        )

    rows = [row({"a": 2}, {"type": "integer", "default": 1}), row({"b": 2}, {"type": "number", "default": 0.5})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), project.path / "rows.parquet")
    requests = json.dumps(asked(path="rows.parquet"))
    assert '"default": 1}' in requests and r'"{\"a\": 2}"' in requests


def test_a_tool_or_its_parameters_may_be_json_text(asked):
    whole = tool("f", a={"type": "string"})
    flat = {"name": "f", "parameters": json.dumps(whole["function"]["parameters"])}
    (request,) = asked([{"prompt": "a", "tools": [json.dumps(whole), flat]}])
    assert request["tools"] == [whole, whole]


def test_a_prompt_file_does_not_hide_a_templated_prompt(project, asked):
    with pytest.raises(ConfigError, match=r"line 1: .*use_chat_template"):
        asked([{"prompt": "<|im_start|>user"}], prompt_file=str(project.write("form.txt", "Solve {}")))


def test_a_table_that_was_exported_as_json_loses_the_parameters_of_other_tools(asked):
    own = {"type": "string", "default": None}
    (request,) = asked([{"prompt": "a", "tools": [tool("f", default=None, a=own | {"enum_of_other": None}, b=None)]}])
    assert request["tools"] == [tool("f", a=own)]


def test_calls_in_sharegpt_become_calls(project):
    turns = [("human", "2 + 3?"), ("function_call", '{"name": "add", "arguments": {"a": 2}}'), ("observation", "5")]
    row = {"conversations": [{"from": who, "value": text} for who, text in [*turns, ("gpt", "It is 5.")]]}
    (task,) = tasks_in(project.write_rows("rows.jsonl", [row]))
    _, call, result = task.prompt.messages
    assert (call["tool_calls"][0]["function"], result) == ({"name": "add", "arguments": '{"a": 2}'}, said("tool", "5"))


def test_rows_with_one_question_and_several_golds_are_held_out_together(project):
    rows = [{"messages": [said("user", f"Sum {n}"), said("assistant", gold)]} for n in range(30) for gold in "ab"]
    kept = tasks_in(project.write_rows("rows.jsonl", rows), split_validation_size=20)
    assert (len(kept), len({task.prompt.messages[0]["content"] for task in kept})) == (40, 20)


@pytest.mark.parametrize("pattern", ["", "part-*.jsonl", "**/*.jsonl"])
def test_shards_are_read_in_the_order_of_their_numbers(project, pattern):
    for number in (10, 2, 1):
        project.write_rows(f"data [v1]/part-{number}.jsonl", [{"prompt": f"Row {number}"}])
    for name in ("README.md", "._part-1.jsonl", ".cache/part-3.jsonl"):
        project.write(f"data [v1]/{name}", "No rows")
    found = tasks_in(project.path / "data [v1]" / pattern)
    assert [task.row["prompt"] for task in found] == ["Row 1", "Row 2", "Row 10"]


def test_a_run_on_a_pattern_resumes_from_its_saved_config(project):
    for number in (1, 2):
        project.write_rows(f"data/{number}.jsonl", [{"prompt": f"Row {number}{n}"} for n in range(3)])
    run = project.train("data.train=data/*.jsonl", "grpo.max_num_steps=1")
    project.config = run.path / "config.yaml"
    assert len({line["row"]["prompt"] for line in project.train("grpo.max_num_steps=2").rollouts()}) == 6


@pytest.mark.parametrize(
    ("names", "path", "cause"),
    [
        (["train-0.jsonl", "test-0.jsonl"], "data", "several splits"),
        (["train/0.jsonl", "test/0.jsonl"], "data", "several splits"),
        (["0.jsonl", "info.json"], "data", "mixes .json and .jsonl"),
        (["state.json"], "data", "as `dataset`"),
        (["notes.txt"], "data", "has no file of a format"),
        (["0.jsonl"], "data/*.csv", "no file matches"),
        (["0.jsonl", "1.jsonl"], "data", "1.jsonl, line 1: no prompt"),
    ],
)
def test_shards_that_are_not_one_table_are_refused(project, asked, names, path, cause):
    for name in names:
        project.write_rows(f"data/{name}", [{"text": "a"}])
    with pytest.raises(ConfigError, match=cause):
        asked(path=path)


@pytest.mark.parametrize("gap", ["", " "])
def test_a_quote_at_the_start_of_a_tsv_cell_joins_no_rows(project, asked, gap):
    prompts = ['"To be', "or not", 'a nail of 5"']
    path = project.write("rows.tsv", f"prompt\t{gap}id\n" + "".join(f"{prompt}\t{gap}1\n" for prompt in prompts))
    assert {request["messages"][0]["content"] for request in asked(path=str(path))} == set(prompts)


@pytest.mark.parametrize("seed", range(20))
def test_a_tsv_file_gives_its_cells_whether_or_not_its_writer_quotes(tmp_path, seed):
    random = Random(seed)
    texts = ['"Hi', '"Hi" he said', '"Hi"', '5"', "a, b", "plain"]
    quoting = random.choice([csv.QUOTE_NONE, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    if quoting != csv.QUOTE_NONE:
        texts += ["two\nlines", "a\ttab", "def f():\n\treturn 1", "a\n\nb"]
    rows = [["prompt", "answer"], *(random.choices(texts, k=2) for _ in range(150))]
    quote = None if quoting == csv.QUOTE_NONE else '"'
    path = tmp_path / "rows.tsv"
    path.write_bytes(as_table(rows, delimiter="\t", quoting=quoting, quotechar=quote).encode())
    assert [list(task.row.values()) for task in tasks_in(path)] == rows[1:]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('prompt\n"a\nb\nc"\n', "lines 2 to 4 may be a row each"),
        ('prompt\tid\n"a\t1\nb\nc"\t3\n', "lines 2 to 4 may be a row each"),
        ('prompt\tid\n"a\t1\nb\tb\t2\nc"\t3\n', "lines 2 to 4 may be a row each"),
        ('id\tprompt\n1\t"a\n\tb"\n', "lines 2 to 3 may be a row each"),
        ('prompt\tid\n"a\nb"\t1\n"c\t2\nd\n', "line 5: 1 cells"),
    ],
)
def test_a_tsv_file_that_cannot_be_read_for_certain_is_refused_by_line(project, text, cause):
    with pytest.raises(ConfigError, match=cause):
        tasks_in(project.write("rows.tsv", text))


@pytest.mark.parametrize("read", [loads, loads_reply])
def test_json_is_utf8_and_may_have_what_python_writes(read):
    for value in ["é", float("nan"), float("-inf"), "\ud83d", 10**30]:
        assert repr(read(json.dumps([value]).encode())) == repr([value])
    assert read('\ufeff"é"'.encode()) == "é"
    for data in ['{"a": 1}'.encode("utf-16"), '"é"'.encode("cp1252"), b"[" * 99 + b"]" * 99]:
        with pytest.raises(BadInput):
            read(data)

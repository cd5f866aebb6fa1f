import csv
import gzip
import io
import json
import tracemalloc
from collections import Counter
from contextlib import ExitStack, closing
from random import Random

import pytest

from ramet import ConfigError
from ramet.data import readers
from ramet.data.settings import SourceSettings
from ramet.data.stream import TaskStream
from ramet.data.table import Table
from ramet.records import Prompt

TEXTS = ["plain", 'commas, "quotes" and\na new line', "Grüße 🙂 \u2028", "} ] \\"]
ROWS = [{"question": text, "answer": str(index)} for index, text in enumerate(TEXTS)]


@pytest.fixture
def table(tmp_path):
    """Opens a source, or a file made of rows or of bytes."""
    with ExitStack() as stack:

        def open_table(content=None, name="rows.jsonl", environments=("main",), **settings):
            if content is not None:
                settings["path"] = tmp_path / name
                settings["path"].write_bytes(content if isinstance(content, bytes) else as_json_lines(content))
            return stack.enter_context(
                closing(Table(SourceSettings(**settings), {name: name for name in environments}))
            )

        yield open_table


def tasks(table):
    return [table.task(index, "group") for index in range(len(table))]


def user(text):
    return {"role": "user", "content": text}


def numbered(count, label="row"):
    return [{"prompt": f"{label} {index}"} for index in range(count)]


def as_json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def as_table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue().encode()


def as_parquet(rows):
    arrow, parquet, file = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet"), io.BytesIO()
    parquet.write_table(arrow.Table.from_pylist(rows), file)
    return file.getvalue()


WRITERS = {
    "rows.jsonl": as_json_lines,
    "windows.jsonl": lambda rows: b"\xef\xbb\xbf" + as_json_lines(rows).replace(b"\n", b"\r\n\r\n"),
    "rows.jsonl.gz": lambda rows: gzip.compress(as_json_lines(rows)),
    "array.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "lines.json": as_json_lines,
    "rows.csv": as_table,
    "semicolons.CSV": lambda rows: as_table(rows, ";"),
    "rows.tsv.gz": lambda rows: gzip.compress(as_table(rows, "\t")),
    "rows.parquet": as_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(table, name):
    found = tasks(table(WRITERS[name](ROWS), name, columns={"prompt": "question"}))
    assert [task.row for task in found] == [row | {"prompt": row["question"]} for row in ROWS]
    assert [task.prompt for task in found] == [Prompt((user(text),)) for text in TEXTS]


def test_a_space_after_a_comma_is_layout_only_if_the_header_has_one_too(table):
    for header, answer in [(b"prompt, answer", "yes"), (b"prompt,answer", " yes")]:
        assert tasks(table(header + b"\nWell?, yes", "rows.csv"))[0].row == {"prompt": "Well?", "answer": answer}


@pytest.mark.parametrize("layout", ["saved", "files"])
def test_a_hugging_face_dataset(table, tmp_path, monkeypatch, layout):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for split, rows in {"train": ROWS[:1], "test": ROWS}.items():
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "files" / f"{split}.parquet")
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    source = {"dataset": str(tmp_path / layout), "columns": {"prompt": "question"}}
    assert [task.row["prompt"] for task in tasks(table(split="test", **source))] == TEXTS
    with pytest.raises(ConfigError, match="dev"):
        table(split="dev", **source)


@pytest.mark.parametrize("seed", range(30))
def test_a_json_array_reads_the_same_through_any_window(table, monkeypatch, seed):
    random = Random(seed)
    monkeypatch.setattr(readers, "_CHUNK", random.randint(1, 40))
    rows = [{"prompt": random.choice(TEXTS), "extra": [random.random(), {"a": None}]} for _ in range(seed % 5 + 1)]
    text = json.dumps(rows, indent=random.choice([None, 0, 3]), ensure_ascii=random.random() < 0.5)
    assert [task.row for task in tasks(table(text.encode(), "rows.json"))] == rows
    with pytest.raises(ConfigError, match=r"rows\.json"):
        table(text[: random.randrange(len(text))].encode(), "cut-rows.json")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b",}\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n[1]\n', "line 2: a row should be an object"),
        ("a.jsonl", b'{"question": "a"}\n', "line 1: no prompt, messages or responses_create_params"),
        ("a.jsonl", b'{"prompt": ""}\n', "line 1: prompt should be some text"),
        ("a.jsonl", b'{"messages": [{"role": "human", "content": "a"}]}', "messages[0] has the role 'human'"),
        ("a.jsonl", b'{"prompt": "a", "task_source": "other"}', "there is no environment 'other'"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\xe9"}\n', "a.jsonl: it is not UTF-8 text, at "),
        ("a.jsonl", b"\n", "there are no rows"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 9, mtime=0)[:-9], "EOFError"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": 1}]', "a.json, line 3: prompt should be"),
        ("a.csv", b'prompt,id\n"two\nlines",1\nb,2,3\n', "a.csv, line 4: 3 cells"),
        ("a.csv", b'prompt\nfine\n"never closed\n', "line 3 is not valid CSV"),
        ("a.parquet", b"not parquet", "a.parquet: "),
        ("a.txt", b"a", "no format that Ramet reads. Those are .jsonl"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(table, name, content, expected):
    with pytest.raises(ConfigError) as caught:
        table(content, name)
    assert expected in str(caught.value)


def test_many_bad_rows_are_counted(table):
    with pytest.raises(ConfigError, match="1,995 more rows are bad"):
        table([{"text": "a"}] * 2000)


def test_the_forms_of_a_prompt(table):
    tool = {"name": "f", "parameters": {}}
    request = {
        "instructions": "Be brief.",
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}],
        "tools": [{"type": "function", **tool}],
        "max_output_tokens": 5,
    }
    rows = [{"responses_create_params": request}, {"prompt": "Hi"}, {"messages": json.dumps([user("Hi")])}]
    gym, *others = (task.prompt for task in tasks(table(rows, system_prompt="Be kind.")))
    messages = ({"role": "system", "content": "Be brief."}, user("Hi"))
    assert gym == Prompt(messages, ({"type": "function", "function": tool},), 5)
    assert others == [Prompt(({"role": "system", "content": "Be kind."}, user("Hi")))] * 2


@pytest.mark.parametrize("saved", [b"Solve: {}\nEnd in \\boxed{{}}.", b"\xef\xbb\xbfSolve: {0}\r\nEnd in \\boxed{{}}."])
def test_a_prompt_file_goes_around_each_prompt(table, tmp_path, saved):
    (tmp_path / "form.txt").write_bytes(saved)
    (task,) = tasks(table([{"ask": "{1} + 2"}], columns={"prompt": "ask"}, prompt_file=tmp_path / "form.txt"))
    assert task.prompt.messages == (user("Solve: {1} + 2\nEnd in \\boxed{}."),) and task.row["prompt"] == "{1} + 2"


@pytest.mark.parametrize(
    ("saved", "row", "expected"),
    [
        (b"Solve it.", {"prompt": "a"}, "has no {}. Write {} where"),
        (b"{} in \\boxed{}", {"prompt": "a"}, "has {} and {}. "),
        (b"{} in \\boxed{answer}", {"prompt": "a", "answer": "7"}, "has \\boxed{answer}, which looks like LaTeX"),
        (b"{} for {whom}", {"prompt": "a"}, "line 1: prompt_file has {whom}, but there is no column 'whom'"),
        (b"{prompt.__class__}", {"prompt": "a"}, "prompt_file has {prompt.__class__}, but there is no column"),
        (b"{}", {"prompt": json.dumps([user("a")])}, "line 1: prompt_file needs a `prompt` that is text"),
        (b"{} }", {"prompt": "a"}, "has a stray brace"),
        (b"{:.5}", {"prompt": "a"}, "has {...}. "),
        (b"{0:{0.x}}", {"prompt": "a"}, "has {0...}. "),
        (b"L\xf6se {}", {"prompt": "a"}, "is not UTF-8"),
        (b"{}", {"messages": [user("a")]}, "line 1: prompt_file needs a `prompt` that is text"),
        (b"{}", {"prompt": "a", "responses_create_params": {"input": "b"}}, "line 1: prompt_file needs"),
    ],
)
def test_a_prompt_file_that_would_not_do_what_it_says_is_refused(table, tmp_path, saved, row, expected):
    (tmp_path / "form.txt").write_bytes(saved)
    with pytest.raises(ConfigError) as refusal:
        table([row], prompt_file=tmp_path / "form.txt")
    assert expected in str(refusal.value)


@pytest.mark.parametrize("seed", range(10))
def test_held_out_rows_share_no_prompt_with_the_rest_whatever_their_order(table, tmp_path, seed):
    random = Random(seed)
    rows = [{"prompt": f"Sum {n}", "take": take} for n in range(60) for take in range(random.randint(1, 3))]
    rows += [{"prompt": "Solve it.", "take": take} for take in range(50)]
    count = random.randint(1, 40)
    train = table(rows, split_validation_size=count)
    kept, held = tasks(train), tasks(train.held_out)
    assert count <= len(held) <= count + 2
    assert sorted(task.row_index for task in kept + held) == list(range(len(rows)))
    assert all(task.row == rows[task.row_index] for task in kept + held)
    prompts = {task.row["prompt"] for task in held}
    assert not prompts & {task.row["prompt"] for task in kept}
    (tmp_path / "form.txt").write_text("Do {}")
    other = table(random.sample(rows, len(rows)), split_validation_size=count, prompt_file=tmp_path / "form.txt")
    assert [task.row for task in tasks(other.held_out)] == [task.row for task in held]


def test_a_share_is_held_out_also_where_all_rows_open_alike(table, caplog):
    train = table([{"prompt": "Guess my word.", "word": index} for index in range(100)], split_validation_size=0.07)
    assert (len(train), len(train.held_out)) == (93, 7) and "held-out rows share theirs" in caplog.text


@pytest.mark.parametrize(("rows", "size"), [(numbered(3), 3), (numbered(3), 50), (numbered(1) * 9, 0.1)])
def test_holding_out_every_row_is_refused(table, rows, size):
    with pytest.raises(ConfigError, match=f"leaves none of its {len(rows)} rows for training"):
        table(rows, split_validation_size=size)


def test_rows_are_routed_by_agent_then_by_task_source(table):
    rows = [{"prompt": "a", "agent_ref": {"name": "x"}, "task_source": "y"}, {"prompt": "a", "task_source": "y"}]
    assert [task.env for task in tasks(table(rows, environments="xy"))] == ["x", "y"]
    assert [task.env for task in tasks(table(rows, environments="z", env="z"))] == ["z", "z"]
    with pytest.raises(ConfigError, match=r"neither agent_ref\.name nor task_source"):
        table(numbered(1), environments="xy")


def test_each_epoch_has_every_row_once_in_an_order_of_the_seed(table):
    def order(**settings):
        stream = TaskStream([table(numbered(20))], **{"seed": 0, "shuffle": True, "max_epochs": 2, **settings})
        drawn = stream.draw(100)
        assert stream.exhausted and len({task.group_id for task in drawn}) == 40
        assert [task.epoch for task in drawn] == [0] * 20 + [1] * 20
        return [task.row_index for task in drawn]

    first = order()
    assert sorted(first[:20]) == sorted(first[20:]) == list(range(20)) and first[:20] != first[20:]
    assert order() == first != order(seed=1)
    assert order(shuffle=False) == [*range(20), *range(20)]


@pytest.mark.parametrize("seed", range(20))
def test_the_mix_follows_the_weights_and_resumes_anywhere(table, seed):
    random = Random(seed)
    weights = [random.choice([0.5, 1, 3]) for _ in range(3)]
    tables = [table(numbered(random.randint(1, 9)), f"{n}.jsonl", weight=weight) for n, weight in enumerate(weights)]
    first, second = (TaskStream(tables, seed=seed, shuffle=True, max_epochs=None) for _ in range(2))
    count = random.randint(1, 100)
    tasks = first.draw(count)
    drawn = Counter(task.source for task in tasks)
    settled = random.sample(tasks, random.randint(0, count))
    first.settle(settled)
    for number, weight in enumerate(weights):
        assert abs(drawn[f"{number}.jsonl"] - count * weight / sum(weights)) <= 1
    second.restore(json.loads(json.dumps(first.state())))
    assert second.draw(count - len(settled)) == [task for task in tasks if task not in settled]
    assert second.draw(30) == first.draw(30)


def test_without_weights_an_epoch_has_each_row_of_each_source_once(table):
    tables = [table(numbered(3, "a"), "a.jsonl"), table(numbered(10, "b"), "b.jsonl")]
    drawn = TaskStream(tables, seed=0, shuffle=True, max_epochs=1).draw(99)
    assert len({task.row["prompt"] for task in drawn}) == len(drawn) == 13


@pytest.mark.parametrize("count", [30_000, pytest.param(1_000_000, marks=[pytest.mark.slow, pytest.mark.thorough])])
@pytest.mark.slow
def test_rows_are_not_held_in_memory(table, tmp_path, count):
    path = tmp_path / "many.jsonl"
    with path.open("w") as file:
        file.writelines(f'{{"prompt": "Question number {index}"}}\n' for index in range(count))
    tracemalloc.start()
    try:
        (task,) = TaskStream([table(path=path)], seed=0, shuffle=True, max_epochs=1).draw(1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert task.row == {"prompt": f"Question number {task.row_index}"}
    assert peak < 30 * count  # An offset and a place in the order; the smallest string would take 49 bytes.

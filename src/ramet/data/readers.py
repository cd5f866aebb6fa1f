"""Reads a source row by row, in constant memory.

A reader yields (place, row), where the place is a line or row number as a person would look it up. In place of a row
that is wrong in itself it yields a `BadInput` and goes on. If the source cannot be read any further, it raises one.
"""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import IO, Any, TypeAlias

from ramet.data.delimited import read_delimited
from ramet.data.fields import steps_of
from ramet.data.files import files_at, format_of, suffix_of
from ramet.data.rows import PROMPT_FIELDS
from ramet.data.settings import SourceSettings
from ramet.errors import BadInput, describe
from ramet.runtime.encoding import not_utf8
from ramet.runtime.objects import held
from ramet.runtime.references import Finder, blaming
from ramet.settings import flattened

_CHUNK = 1 << 20
_SPACE = re.compile(r"[ \t\r\n]*")

Rows: TypeAlias = Iterator[tuple[int, Any]]


def read(source: SourceSettings, other_columns: Collection[str] = ()) -> Iterator[tuple[str, str, Rows]]:
    """For each file: its name, what its places count ("line", "item", or in a table "row"), and its rows.

    A header is known by the prompt's column, or else by one of the `other_columns`.
    """
    given = held(source.dataset)
    if given:
        is_list = isinstance(given.value, list | tuple)
        rows = map(_if_plain, given.value) if is_list else given.value
        yield source.name, "item" if is_list else "row", enumerate(rows, 1)
        return
    if source.generator:
        yield source.name, "item", _generated(source.generator)
        return
    if source.path is None:
        yield source.name, "row", _dataset(source)
        return
    paths = [source.columns[field] for field in PROMPT_FIELDS if field in source.columns]
    mapped = [*paths, *(steps_of(path)[0] for path in paths)]
    header_columns = (mapped or PROMPT_FIELDS, other_columns)
    for path in files_at(source.path):
        name = source.name if source.vf else str(path)
        if suffix_of(path) == ".parquet":
            yield name, "row", _parquet(path)
        else:
            yield name, "line", _text(path, header_columns)


def _if_plain(row: Any) -> Any:
    """A row is copied to other processes, and a resume knows it by its `repr`."""
    for field, value in flattened(row):
        if isinstance(value, str | int | float | None):
            continue
        is_own = type(value).__module__ == "__main__" or "<locals>" in type(value).__qualname__
        if is_own or isinstance(value, set | frozenset) or " at 0x" in repr(value):
            return BadInput(
                f"{field or 'it'} is a {type(value).__name__}, which another process would not know again. Keep text, "
                "numbers, lists and dicts in the rows, and let your code look other objects up by a field"
            )
    return row


def _text(path: Path, header_columns: Sequence[Collection[str]]) -> Rows:
    suffix = format_of(path)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if suffix in (".csv", ".tsv"):
                yield from read_delimited(file, header_columns, ",\t;" if suffix == ".csv" else "\t,;")
            else:
                yield from _json(file) if suffix == ".json" else _json_lines(file)
    except UnicodeDecodeError as error:
        raise BadInput(f"it is {not_utf8(error)}. Save the file as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(describe(error)) from error


def _json_lines(file: IO[str]) -> Rows:
    for number, line in enumerate(file, 1):
        if number == 1 and (line.lstrip().startswith("[") or line.strip() == "{"):
            raise BadInput("line 1 is no whole object; an array, or rows of several lines, need a name ending in .json")
        if line.strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                yield number, BadInput(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})")
            except (ValueError, RecursionError) as error:
                yield number, BadInput(describe(error))


class _JsonText:
    """A window that moves over a JSON file."""

    def __init__(self, file: IO[str]) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._position = 0
        self._decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._move(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # The value may only be cut off by the window.
                line = self.line + self._text.count("\n", self._position, error.pos)
                if not self._read_more():
                    raise BadInput(f"line {line} is not valid JSON ({error.msg.removesuffix(' at')})") from error
            except (ValueError, RecursionError) as error:
                raise BadInput(f"line {self.line}: {describe(error)}") from error
            else:
                self._move(end)
                return value

    def _move(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._position))
        self._text = self._text[self._position :] + more
        self._position = 0
        return bool(more)


def _json(file: IO[str]) -> Rows:
    """An array of rows, or rows one after another, which is what `datasets` writes to a `.json` file."""
    text = _JsonText(file)
    array = text.take("[")
    while text.peek() not in ("]", ""):
        yield text.line, text.value()
        if array and not text.take(","):
            break
    if array and not text.take("]"):
        raise BadInput(f"line {text.line} is not valid JSON (Expecting ',' or ']')")
    if text.peek():
        raise BadInput(f"line {text.line} is not valid JSON (Extra data)")


def _extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise BadInput(f"reading it needs Ramet's {extra!r} extra ({error})") from error


def _parquet(path: Path) -> Rows:
    arrow = _extra("pyarrow", "parquet")
    parquet = _extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            decode = _json_decoder(arrow.struct(file.schema_arrow))
            yield from enumerate(map(decode, rows) if decode else rows, 1)
    except (OSError, ValueError) as error:
        raise BadInput(describe(error)) from error


def _json_decoder(kind: Any) -> Callable[[Any], Any] | None:
    """Decodes the JSON text that `datasets` writes where rows differ. None if this Arrow type holds no such text."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _or_null(json.loads)
    if hasattr(kind, "value_field"):
        item = _json_decoder(kind.value_type)
        if item is None:
            return None
        return _or_null(lambda values: list(map(item, values)))
    decoders = {field.name: _json_decoder(field.type) for field in getattr(kind, "fields", ())}
    needed = {name: decode for name, decode in decoders.items() if decode}
    if not needed:
        return None
    return _or_null(lambda struct: struct | {name: decode(struct[name]) for name, decode in needed.items()})


def _or_null(decode: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else decode(value)


def _generated(reference: str) -> Rows:
    with blaming("generator", reference):
        yield from enumerate(map(_if_plain, Finder().find(reference)()), 1)


def _dataset(source: SourceSettings) -> Rows:
    datasets = _extra("datasets", "datasets")
    folder = Path(str(source.dataset))
    split = source.split or "train"
    try:
        if (folder / "dataset_dict.json").exists():
            dataset = datasets.load_from_disk(folder)[split]
        elif (folder / "state.json").exists():
            dataset = datasets.load_from_disk(folder)
        else:
            dataset = datasets.load_dataset(source.dataset, source.subset, split=split)
        yield from enumerate(dataset, 1)
    except Exception as error:
        raise BadInput(describe(error)) from error

"""Reads CSV and TSV as spreadsheets save them. The header is the first line that names a column for the prompt."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from typing import IO, NamedTuple

from ramet.errors import BadInput

_OPENING_LINES = 30
_ENOUGH_ROWS = 100
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


class _Header(NamedTuple):
    line: int
    delimiter: str
    width: int
    width_above: int


def read_delimited(
    file: IO[str], header_columns: Sequence[Collection[str]], delimiters: str
) -> Iterator[tuple[int, dict[str, str] | BadInput]]:
    """A header with one column shows no delimiter, so the first of `delimiters` is assumed."""
    csv.field_size_limit(2**31 - 1)
    opening = list(islice(file, _OPENING_LINES))
    line, delimiter = _find_header(opening, header_columns, delimiters)
    del opening[: line - 1]
    spaced = bool(opening) and f"{delimiter} " in opening[0]
    lines = chain(opening, file)
    records = _records(lines, line, delimiter, spaced=spaced)
    line, cells = next(records, (line, []))
    header = [cell.strip() for cell in cells]
    columns = _columns(header, line)
    if delimiter == "\t" and header:
        first = line + 1 + sum(cell.count("\n") for cell in cells)
        quotes_all = all(cell.lstrip().startswith('"') for cell in opening[0].split("\t"))
        prompt_is_first = _normalized(header[0]) in map(_normalized, header_columns[0])
        rest = (re.sub("\t +", "\t", text) for text in lines) if spaced else lines
        records = iter(_TsvRecords(rest, first, len(header), quotes_all=quotes_all, prompt_is_first=prompt_is_first))
    for line, cells in records:
        if len(cells) == len(header):
            yield line, {name: cells[index] for name, index in columns.items()}
        else:
            yield line, BadInput(f"{len(cells)} cells, but the header has {len(header)}: {header}")


def _find_header(opening: Sequence[str], header_columns: Sequence[Collection[str]], delimiters: str) -> tuple[int, str]:
    """Its line and delimiter. If no line names a prompt, the first is taken, and the rows will say what they lack."""
    found: list[_Header] = []
    for columns in header_columns:
        candidates = (_header_by(delimiter, opening, columns) for delimiter in delimiters)
        found = found or list(filter(None, candidates))
    if not found:
        line, text = next(((n, text) for n, text in enumerate(opening, 1) if text.strip()), (1, ""))
        return line, max(delimiters, key=text.count)
    header = min(found, key=lambda each: (each.line, -each.width))
    if header.width_above >= header.width:
        raise BadInput(
            f"line {header.line} looks like the header, but a line above it has as many cells. Delete the lines above "
            "it, or name the prompt's column with the source's `columns: {prompt: ...}`"
        )
    return header.line, header.delimiter


def _header_by(delimiter: str, opening: Sequence[str], prompt_columns: Collection[str]) -> _Header | None:
    reader = csv.reader(opening, delimiter=delimiter, skipinitialspace=True)
    wanted = set(map(_normalized, prompt_columns))
    line = 1
    width_above = 0
    for cells in reader:
        names = [_normalized(cell) for cell in cells if cell.strip()]
        if wanted.intersection(names):
            return _Header(line, delimiter, len(names), width_above)
        line = reader.line_num + 1
        width_above = max(width_above, len(names))
    return None


def _records(lines: Iterator[str], first: int, delimiter: str, *, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = first
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise BadInput(f"line {line} is not valid CSV ({error})") from error


def _columns(header: Sequence[str], line: int) -> dict[str, int]:
    """Each column's index under its name, and under its normalized name too if no other column shares that."""
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    if repeated:
        raise BadInput(f"the header on line {line} names the column {repeated[0]!r} twice")
    columns = {name: index for index, name in enumerate(header) if name}
    claims = Counter(map(_normalized, columns))
    return columns | {_normalized(name): index for name, index in columns.items() if claims[_normalized(name)] == 1}


def _normalized(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


class _TsvRecords:
    """Tab-separated rows, which a spreadsheet quotes as in CSV, and most other programs write with no quoting at all.

    A line that has all its cells is a row. Quotes never join two such lines, unless every cell is in quotes.
    If the `prompt_is_first`, no row starts with an empty cell, so a line that starts with a tab is indented text.
    """

    def __init__(
        self, lines: Iterator[str], first: int, width: int, *, quotes_all: bool, prompt_is_first: bool
    ) -> None:
        self._lines = lines
        self._line = first
        self._width = width
        self._quotes_all = quotes_all
        self._prompt_is_first = prompt_is_first
        self._ahead: deque[str] = deque()

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while self._has_line(0):
            cells, count = self._record()
            if any(cell.strip() for cell in cells):
                yield self._line, cells
            for _ in range(count):
                self._ahead.popleft()
            self._line += count

    def _has_line(self, index: int) -> bool:
        if index == len(self._ahead):
            line = next(self._lines, None)
            if line is None:
                return False
            self._ahead.append(line)
        return True

    def _record(self) -> tuple[list[str], int]:
        """The next row's cells, and how many lines it has."""
        plain = self._ahead[0].removesuffix("\n").split("\t")
        if not any(cell.startswith('"') for cell in plain):
            return plain, 1
        reader = csv.reader(self._lines_of_one_row(), delimiter="\t", strict=True)
        try:
            quoted = next(reader)
        except csv.Error:
            quoted = []
        count = reader.line_num
        if len(quoted) == self._width:
            lines = [line for line in islice(self._ahead, count) if line.strip()]
            rows = sum(map(self._is_row, lines))
            if self._quotes_all or rows < min(2, len(lines)):
                return quoted, count
            # Rows on both sides of a line that is none, or an empty cell that may be an indent.
            in_doubt = rows < len(lines) or any(line.startswith("\t") for line in lines[1:])
            if in_doubt or (count > 1 and self._width == 1):
                raise BadInput(
                    f"lines {self._line} to {self._line + count - 1} may be a row each, or one cell in quotes. "
                    "Save the rows as CSV or JSON lines"
                )
        return list(map(self._cell, plain)), 1

    def _lines_of_one_row(self) -> Iterator[str]:
        """Gives up on a quote that is not closed, once enough lines have been rows of their own."""
        index = 0
        are_rows = not self._quotes_all
        while self._has_line(index) and not (are_rows and index == _ENOUGH_ROWS):
            are_rows = are_rows and self._is_row(self._ahead[index])
            yield self._ahead[index]
            index += 1

    def _is_row(self, line: str) -> bool:
        is_indented = self._prompt_is_first and line.startswith("\t")
        return not line.strip() or (line.count("\t") == self._width - 1 and not is_indented)

    def _cell(self, text: str) -> str:
        """Quotes that no spreadsheet would have added are part of the text."""
        found = _QUOTED.fullmatch(text)
        if found and (self._quotes_all or not found[1] or re.search('[",;]', found[1])):
            return found[1].replace('""', '"')
        return text

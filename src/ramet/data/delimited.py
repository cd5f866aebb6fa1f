"""CSV and TSV as spreadsheets save them. The header is known by naming a column that the prompt can come from."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

from ramet.data.tsv import TsvRecords
from ramet.errors import BadInput

_OPENING_LINES = 30


@dataclass(frozen=True, slots=True)
class _Header:
    line: int
    delimiter: str
    width: int
    width_above: int


def read_delimited(
    file: IO[str], header_columns: Sequence[Collection[str]], delimiters: str
) -> Iterator[tuple[int, dict[str, str] | BadInput]]:
    """The first of the `delimiters` is taken for a header of one column, which has none to go by."""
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
        prompt_is_first = _plain(header[0]) in map(_plain, header_columns[0])
        rest = (re.sub("\t +", "\t", text) for text in lines) if spaced else lines
        records = iter(TsvRecords(rest, first, len(header), quotes_all=quotes_all, prompt_is_first=prompt_is_first))
    for line, cells in records:
        if len(cells) == len(header):
            yield line, {name: cells[index] for name, index in columns.items()}
        else:
            yield line, BadInput(f"{len(cells)} cells, but the header has {len(header)}: {header}")


def _find_header(opening: Sequence[str], header_columns: Sequence[Collection[str]], delimiters: str) -> tuple[int, str]:
    """Its line and delimiter. If no line names a prompt, the first is taken, and the rows will say what they lack."""
    found: list[_Header] = []
    for columns in header_columns:
        found = found or list(filter(None, (_header_by(each, opening, columns) for each in delimiters)))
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
    wanted = set(map(_plain, prompt_columns))
    line, width_above = 1, 0
    for cells in reader:
        names = [_plain(cell) for cell in cells if cell.strip()]
        if wanted.intersection(names):
            return _Header(line, delimiter, len(names), width_above)
        line, width_above = reader.line_num + 1, max(width_above, len(names))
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
    """Each column under its name, and under its plain name too, if no other column has a claim to that."""
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise BadInput(f"the header on line {line} names the column {repeated[0]!r} twice")
    columns = {name: index for index, name in enumerate(header) if name}
    claims = Counter(map(_plain, columns))
    return columns | {_plain(name): index for name, index in columns.items() if claims[_plain(name)] == 1}


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())

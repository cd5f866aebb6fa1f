"""Tab-separated rows, which a spreadsheet quotes as in CSV, and most other programs write with no quoting at all."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice

from ramet.errors import BadInput

_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_ENOUGH_ROWS = 100


class TsvRecords:
    """A line that has all its cells is a row. Quotes never join two such lines, unless every cell is in quotes.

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
        index, are_rows = 0, not self._quotes_all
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

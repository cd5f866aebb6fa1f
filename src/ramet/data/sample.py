"""The fixed sample of a validation set that has more rows than are used."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ramet.data.table import Table


def sample_of(tables: Sequence[Table], limit: int | None, *, first: bool = False) -> list[tuple[int, int]]:
    """(table, row) pairs, with the tables in turn and each one's rows in their order.

    The tables get equal shares, and a table's environments their own shares of it. Rows are chosen by their content,
    so adding or moving one changes little, unless the `first` are asked for.
    """
    numbers = np.concatenate([np.full(len(table), number) for number, table in enumerate(tables)])
    rows = np.concatenate([np.arange(len(table)) for table in tables])
    chosen = np.arange(len(rows))
    if limit is not None and limit < len(rows):
        ranks = rows if first else np.concatenate([np.argsort(_preferred_first(table)) for table in tables])
        chosen = np.lexsort((numbers, ranks))[:limit]
    chosen = chosen[np.lexsort((numbers[chosen], rows[chosen]))]
    return list(zip(numbers[chosen].tolist(), rows[chosen].tolist(), strict=True))


def _preferred_first(table: Table) -> NDArray[np.intp]:
    hashes = table.row_hashes
    environments = table.environments
    # A row's second copy comes after every other row's first.
    order = np.lexsort((hashes, _earlier_equals(hashes)))
    share = _earlier_equals(environments[order]) / np.bincount(environments)[environments[order]]
    return order[np.argsort(share, kind="stable")]


def _earlier_equals(values: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each value, how many times it has come before."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts

"""Finds the training rows whose prompts are also validation prompts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ramet.data.table import Table

_MOST_ROWS_OF_A_PROMPT = 8
"""A prompt that more distinct rows have, such as "Play the game", does not tell their tasks apart."""


def overlapping_rows(train: Table, validation: Sequence[Table]) -> list[int]:
    """Their indices. A source that is itself named for validation is compared only with the other sets."""
    others = [table for table in validation if table.checksum != train.checksum and _origin(table) != _origin(train)]
    if not others:
        return []
    prompts, rows = train.prompt_hashes, train.row_hashes
    their_prompts = np.concatenate([table.prompt_hashes for table in others])
    their_rows = np.concatenate([table.row_hashes for table in others])
    by_prompt = np.isin(prompts, their_prompts)
    by_row = by_prompt & np.isin(rows, their_rows)
    common = _common_prompts(np.r_[prompts[by_prompt], their_prompts], np.r_[rows[by_prompt], their_rows])
    has_one_prompt = (prompts == prompts[0]).all()
    found = by_row if has_one_prompt else by_row | (by_prompt & ~np.isin(prompts, common))
    return np.flatnonzero(found).tolist()


def _origin(table: Table) -> tuple[object, ...]:
    source = table.source
    return source.path, source.dataset, source.generator, source.subset, source.split


def _common_prompts(prompts: NDArray[np.int64], rows: NDArray[np.int64]) -> NDArray[np.int64]:
    distinct = np.unique(np.stack([prompts, rows], axis=1), axis=0)
    values, counts = np.unique(distinct[:, 0], return_counts=True)
    return values[counts > _MOST_ROWS_OF_A_PROMPT]

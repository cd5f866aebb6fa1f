"""Which rows of a training source are held out for validation."""

import math
from array import array
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ramet.errors import BadInput
from ramet.records import Prompt, Row
from ramet.seeds import seed_of


class Holdout:
    """Takes the rows whose prompts have the lowest hashes, so the choice follows from neither a seed nor their order.

    `size` is a share of the rows if it is below 1, and otherwise their number.
    """

    def __init__(self, size: float) -> None:
        self._size = size
        self._by_prompt, self._by_row = array("q"), array("q")

    def add(self, row: Row, prompt: Prompt) -> None:
        self._by_prompt.append(seed_of([message["content"] for message in prompt.messages]))
        self._by_row.append(seed_of(row))

    def split(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The indices of the training rows in their order, and those of the others in a fixed random one."""
        hashes = np.asarray(self._by_prompt)
        # As a float, 0.07 of 100 rows would be above 7.
        count = math.ceil(Fraction(str(self._size)) * len(hashes)) if self._size < 1 else int(self._size)
        if np.unique(hashes, return_counts=True)[1].max() > count:
            # As in a game with one opening, the prompt is not what tells these tasks apart.
            hashes = np.asarray(self._by_row)
        held = hashes <= np.sort(hashes)[min(count, len(hashes)) - 1]
        if held.all():
            raise BadInput(f"split_validation_size leaves none of its {len(hashes):,} rows for training")
        return np.flatnonzero(~held), np.random.RandomState(0).permutation(np.flatnonzero(held))

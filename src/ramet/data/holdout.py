"""Which rows of a training source are held out for validation."""

import logging
import math
from array import array
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ramet.data.settings import SourceSettings
from ramet.errors import BadInput
from ramet.records import Prompt, Row
from ramet.runtime.seeds import seed_of

logger = logging.getLogger(__name__)


class Holdout:
    """Takes the prompts with the lowest hashes, so the choice follows from neither a seed nor the rows' order."""

    def __init__(self, source: SourceSettings) -> None:
        self._source = source
        self._by_prompt, self._by_row = array("q"), array("q")

    def add(self, row: Row, prompt: Prompt) -> None:
        texts = [message["content"] for message in prompt.messages]
        self._by_prompt.append(seed_of([*texts, prompt.prefill] if prompt.prefill else texts))
        self._by_row.append(seed_of(row))

    def split(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The indices of the training rows in their order, and those of the others in the order of the hashes."""
        hashes = np.asarray(self._by_prompt)
        size = self._source.split_validation_size
        total = len(hashes)
        # As a float, 0.07 of 100 rows would be above 7.
        count = min(total, math.ceil(Fraction(str(size)) * total) if size < 1 else int(size))
        _, places, rows = np.unique(hashes, return_inverse=True, return_counts=True)
        # A prompt that has much of the source would swamp the validation set.
        eligible = rows[places] <= max(count, total / 10)
        whole_prompts = eligible.sum() >= count
        if not whole_prompts:
            hashes = np.asarray(self._by_row)
            eligible = np.ones_like(eligible)
        is_held = eligible & (hashes <= np.sort(hashes[eligible])[count - 1])
        if is_held.all():
            raise BadInput(f"split_validation_size leaves none of its {total:,} rows for training")
        if not whole_prompts:
            logger.warning("%s has so few prompts that its held-out rows share theirs with others.", self._source.name)
        order = np.lexsort((np.asarray(self._by_row), hashes))
        return np.flatnonzero(~is_held), order[is_held[order]]

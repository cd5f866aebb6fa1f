"""Runs in a worker process."""

import unicodedata

from sacrebleu.metrics.chrf import CHRF

from ramet.records import Row, Score


def grade(text: str, row: Row) -> Score:
    generation, reference = (unicodedata.normalize("NFC", str(each).strip()) for each in (text, row["translation"]))
    chrf = CHRF().sentence_score(generation, [reference]).score
    return Score(chrf / 100, metrics={"sentence_chrf": chrf}, details={"generation": generation})

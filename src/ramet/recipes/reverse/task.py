"""The `word_sequence_reversal` task of the `reasoning-gym` package, on lists of two words."""

from typing import Any

import reasoning_gym

_TASK = reasoning_gym.create_dataset("word_sequence_reversal", min_words=2, max_words=2, size=800, seed=0)
_HELD_OUT, _DEMONSTRATED = 128, 8


def score(answer: str, row: dict[str, Any]) -> float:
    return float(_TASK.score_answer(answer.strip(), row))


def _problems() -> list[dict[str, Any]]:
    """Without repeats, so that the three sets share no problem."""
    answers = {entry["question"]: entry["answer"] for entry in _TASK}
    return [{"prompt": question, "answer": answer} for question, answer in answers.items()]


def validation() -> list[dict[str, Any]]:
    return _problems()[:_HELD_OUT]


def demonstrations() -> list[dict[str, Any]]:
    shown = _problems()[_HELD_OUT : _HELD_OUT + _DEMONSTRATED]
    return [{"prompt": row["prompt"], "completion": row["answer"]} for row in shown]


def training() -> list[dict[str, Any]]:
    return _problems()[_HELD_OUT + _DEMONSTRATED :]

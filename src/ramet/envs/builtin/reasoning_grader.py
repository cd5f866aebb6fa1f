"""Runs in a worker process."""

from collections.abc import Callable
from functools import cache
from typing import Any

import reasoning_gym

from ramet.chat.messages import mapping_of
from ramet.envs.builtin.base import last_box
from ramet.records import Row, Score


@cache
def _scorer(task: str) -> Callable[..., Any]:
    scorer: Callable[..., Any] = reasoning_gym.get_score_answer_fn(task)
    return scorer


def grade(text: str, row: Row) -> Score:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, tagged = before.rpartition("<answer>")
    answer = (tagged if opened and closed else last_box(text) or text).strip()
    metadata = mapping_of(row["metadata"], "metadata")
    entry = {"question": row.get("question"), "answer": row.get("answer"), "metadata": metadata}
    scorer = _scorer(metadata["source_dataset"])
    try:
        reward = scorer(answer=answer, entry=entry)
    except Exception:
        # The answer's fault only if the scorer can take the right one. Otherwise this raises too.
        scorer(answer=entry["answer"], entry=entry)
        reward = 0.0
    return Score(reward, details={"task_name": metadata["source_dataset"], "extracted_answer": answer or None})

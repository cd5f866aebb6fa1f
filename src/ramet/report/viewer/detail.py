"""One group in full: its rollouts with the text of their tokens, and the terms of their advantages."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ramet.report.viewer.tail import parsed
from ramet.report.viewer.tokens import Vocabulary
from ramet.rewards.advantages import baselines, deviations

_DIGITS = 4


def group_detail(data: bytes, group_id: str, config: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    lines = (parsed(text) for text in data.split(b"\n") if text)
    rollouts = [line for line in lines if isinstance(line, dict) and line.get("group_id") == group_id]
    estimator = (config.get("grpo") or {}).get("adv_estimator") or {}
    _add_terms(rollouts, estimator)
    rows = [rollout.pop("row", None) for rollout in rollouts]
    for rollout in rollouts:
        rollout["turns"] = list(_turns(rollout["turns"], vocabulary))
    return {
        "row": next(iter(rows), None),
        "rollouts": rollouts,
        "estimator": estimator.get("name"),
        "tokenizer_problem": vocabulary.problem,
    }


def _add_terms(rollouts: list[dict[str, Any]], estimator: Mapping[str, Any]) -> None:
    """The run saves only the advantage, so its baseline and deviation are worked out again, by the same functions."""
    scored = [rollout for rollout in rollouts if rollout.get("reward") is not None]
    is_grpo = estimator.get("name") == "grpo"
    centres = is_grpo or (estimator.get("name") == "reinforce_plus_plus" and estimator.get("minus_baseline"))
    if not centres or all(rollout.get("advantage") is None for rollout in scored):
        return
    rewards = np.array([rollout["reward"] for rollout in scored], dtype=np.float64)
    terms = {
        "baseline": baselines(rewards, leave_one_out=is_grpo and bool(estimator.get("use_leave_one_out_baseline")))
    }
    if is_grpo and estimator.get("normalize_rewards"):
        terms["deviation"] = deviations(rewards, leave_one_out=bool(estimator.get("use_leave_one_out_std")))
    for name, values in terms.items():
        for rollout, value in zip(scored, values.tolist(), strict=True):
            rollout[name] = value


def _turns(turns: list[dict[str, Any]], vocabulary: Vocabulary) -> Iterator[dict[str, Any]]:
    """`dropped` counts the ids of the turn before that this one does not go on from."""
    known: list[int] = []
    for turn in turns:
        added = turn.pop("prompt_ids")
        prompt = known[: turn["kept"]] + added
        yield turn | {
            "dropped": len(known) - turn["kept"],
            "num_added": len(added),
            "added_text": vocabulary.text(added),
            "pieces": vocabulary.pieces(turn["token_ids"], prompt),
            "logprobs": [value and round(value, _DIGITS) for value in turn["logprobs"]],
        }
        known = prompt + turn["token_ids"]

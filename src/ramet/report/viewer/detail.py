"""One group in full: its rollouts with the text of their tokens, and the terms of their advantages."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ramet.redaction import masked, secrets_in_row
from ramet.report.viewer.tail import parsed
from ramet.report.viewer.tokens import TokenTexts
from ramet.rewards.estimators import ESTIMATORS, EstimatorSettings

_DIGITS = 4
_TERM_DIGITS = 12


def group_detail(data: bytes, group_id: str, config: Mapping[str, Any], vocabulary: TokenTexts) -> dict[str, Any]:
    lines = (parsed(text) for text in data.split(b"\n") if text)
    rollouts = [line for line in lines if isinstance(line, dict) and line.get("group_id") == group_id]
    estimator = _add_terms(rollouts, config.get("grpo") or {})
    # Only the group's first line need have it.
    rows = [rollout.pop("row", None) for rollout in rollouts]
    row = next((row for row in rows if row is not None), None)
    for rollout in rollouts:
        rollout["turns"] = list(_turns(rollout["turns"], vocabulary))
    return {
        "row": masked(row, secrets_in_row(row)),
        "rollouts": rollouts,
        "estimator": estimator,
        "tokenizer_problem": vocabulary.problem,
    }


def _add_terms(rollouts: list[dict[str, Any]], grpo: Mapping[str, Any]) -> str | None:
    """The run saves only the advantage, so its terms are worked out again, by the same functions.

    Gives the estimator's name, or None if its settings do not lead to the saved advantages, as in a folder of
    format version 1 whose resume has changed them.
    """
    settings = EstimatorSettings.model_construct(**grpo.get("adv_estimator") or {})
    estimator = ESTIMATORS.get(settings.name)
    scored = [rollout for rollout in rollouts if rollout.get("reward") is not None]
    if estimator is None or all(rollout.get("advantage") is None for rollout in scored):
        return settings.name
    low, high = grpo.get("advantage_clip_low"), grpo.get("advantage_clip_high")
    found: list[tuple[dict[str, Any], str, float]] = []
    for role in {rollout.get("role") for rollout in scored}:
        rivals = [rollout for rollout in scored if rollout.get("role") == role]
        terms = estimator.explain(settings, np.array([rollout["reward"] for rollout in rivals], dtype=np.float64))
        if terms and estimator.normalize_batch is None:
            estimates = terms["estimate"].clip(-np.inf if low is None else low, high)
            if not all(map(_agrees, rivals, estimates)):
                return None
        for name, values in terms.items():
            found += [(rollout, name, value) for rollout, value in zip(rivals, values.tolist(), strict=True)]
    for rollout, name, value in found:
        rollout[name] = round(value, _TERM_DIGITS)
    return settings.name


def _agrees(rollout: Mapping[str, Any], advantage: float) -> bool:
    overridden = any(own is not None for own in rollout["turn_advantages"])
    return overridden or rollout["advantage"] is None or np.allclose(rollout["advantage"], advantage)


def _turns(turns: list[dict[str, Any]], vocabulary: TokenTexts) -> Iterator[dict[str, Any]]:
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

"""Two evaluations, prompt by prompt. Pairing takes out how hard each prompt is, which is most of the noise."""

from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ramet.errors import ConfigError
from ramet.runs.saved_rollouts import read_lines, saved_row
from ramet.runtime.seeds import seed_of

_RESAMPLES = 2000


def compare(rollouts: Path, baseline: Path) -> dict[str, dict[str, Any]]:
    """Under `all` and under `env/<name>`. Rows are paired by their content, and count only if both scored them."""
    ours, our_unscored = _rewards_in(rollouts)
    theirs, their_unscored = _rewards_in(baseline)
    pairs: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for key in sorted(ours.keys() & theirs.keys()):
        for label in _labels(key[0]):
            pairs[label].append((ours[key], theirs[key]))
    if not pairs:
        raise ConfigError(f"eval.baseline: {baseline} has no scored prompt in common with this evaluation")
    counts = {
        "num_unpaired_prompts": Counter(label for env, _ in ours.keys() - theirs for label in _labels(env)),
        "baseline_num_unpaired_prompts": Counter(label for env, _ in theirs.keys() - ours for label in _labels(env)),
        "num_unscored_rollouts": our_unscored,
        "baseline_num_unscored_rollouts": their_unscored,
    }
    return {
        label: _paired(values) | {name: counted[label] for name, counted in counts.items()}
        for label, values in pairs.items()
    }


def _labels(environment: str) -> tuple[str, str]:
    return "all", f"env/{environment}"


def _rewards_in(path: Path) -> tuple[dict[tuple[str, int], float], Counter[str]]:
    """The mean reward of each environment's rows, and the number of unscored rollouts under each label."""
    unscored: Counter[str] = Counter()
    rewards: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    rows: dict[str, int] = {}
    for _, _, line in read_lines(path):
        if line["group_id"] not in rows:
            rows[line["group_id"]] = seed_of(_content(saved_row(line["row"])))
        if line["reward"] is not None:
            rewards[line["env"], rows[line["group_id"]]].append(line["reward"])
        elif line["error"] is not None:
            unscored.update(_labels(line["env"]))
    return {key: fmean(values) for key, values in rewards.items()}, unscored


def _content(value: Any) -> Any:
    """Without what a file's format decides: the order of keys, nulls, and Gym's positions."""
    if isinstance(value, dict):
        return [(key, _content(value[key])) for key in sorted(value) if value[key] is not None and key[:4] != "_ng_"]
    return list(map(_content, value)) if isinstance(value, list) else value


def _paired(rewards: list[tuple[float, float]]) -> dict[str, Any]:
    """The mean difference, with a 95% percentile interval from resampling the prompts."""
    pairs = np.array(rewards)
    differences = pairs[:, 0] - pairs[:, 1]
    random = np.random.default_rng(0)
    means = [random.choice(differences, len(differences)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975]).tolist() if len(differences) > 1 else (None, None)
    return {
        "num_prompts": len(pairs),
        "reward": float(pairs[:, 0].mean()),
        "baseline_reward": float(pairs[:, 1].mean()),
        "difference": float(differences.mean()),
        "low": low,
        "high": high,
        "better": int((differences > 0).sum()),
        "worse": int((differences < 0).sum()),
    }

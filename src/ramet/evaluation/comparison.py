"""Two evaluations, prompt by prompt. Pairing takes out how hard each prompt is, which is most of the noise."""

import zlib
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ramet.encoding import dumps
from ramet.errors import ConfigError
from ramet.loop.saved_rollouts import read_lines

_RESAMPLES = 2000


def compare(rollouts: Path, baseline: Path) -> dict[str, dict[str, Any]]:
    """Under `all` and under `env/<name>`. Only the prompts that both evaluations scored count."""
    ours, theirs = _mean_rewards(rollouts), _mean_rewards(baseline)
    pairs: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for key in sorted(ours.keys() & theirs.keys()):
        for label in ("all", f"env/{key[0]}"):
            pairs[label].append((ours[key], theirs[key]))
    if not pairs:
        raise ConfigError(f"eval.baseline: {baseline} has no scored prompt in common with this evaluation")
    counts = {"num_unscored_rollouts": _unscored(rollouts), "baseline_num_unscored_rollouts": _unscored(baseline)}
    return {
        label: _paired(values) | {name: unscored[label] for name, unscored in counts.items()}
        for label, values in pairs.items()
    }


def _unscored(path: Path) -> Counter[str]:
    lines = (line for _, _, line in read_lines(path) if line["reward"] is None)
    return Counter(label for line in lines for label in ("all", f"env/{line['env']}"))


def _mean_rewards(path: Path) -> dict[tuple[str, str, int], float]:
    rewards: defaultdict[tuple[str, str, int], list[float]] = defaultdict(list)
    for _, _, line in read_lines(path):
        if line["reward"] is not None:
            rewards[line["env"], line["group_id"], zlib.crc32(dumps(line["row"]))].append(line["reward"])
    return {key: fmean(values) for key, values in rewards.items()}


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

"""The rule on where the time goes."""

from collections.abc import Iterator

import numpy as np

from ramet.report.diagnosis.history import Finding, RunHistory
from ramet.report.text import duration

_WAITING = "waiting for environments and judges"
_WORTH_SAVING_S = 2.0


def time_spent(history: RunHistory) -> Iterator[Finding]:
    """In off-policy training the engine also works while the learner does. Only what a step waits for is counted."""
    run = history.train.span()
    collecting = run.total("timing/rollouts")
    sampling = float(np.nansum(np.minimum(run.values("timing/sampling"), run.values("timing/rollouts"))))
    parts = {
        "sampling": sampling,
        "learning": run.total("timing/learning"),
        "scoring by the teacher": run.total("timing/teacher"),
        _WAITING: collecting - sampling,
        "validating": history.validation.span().total("seconds"),
    }
    total = sum(parts.values())
    if not len(run) or not total:
        return
    ranked = sorted(parts, key=lambda part: -parts[part])
    largest = ranked[0]
    shares = ", ".join(f"{parts[part] / total:.0%} {part}" for part in ranked if parts[part] >= total / 200)
    evidence = f"A step takes {run.total('seconds') / len(run):.1f} s. Of {duration(total)} in all, {shares}."
    dominates = parts[largest] >= total / 2 and len(run) >= history.min_steps
    advice = _advice(history, largest) if dominates else ""
    if dominates and largest == _WAITING and parts[largest] >= _WORTH_SAVING_S:
        yield Finding.at(run, "waiting", "timing/rollouts", "The model mostly waits", evidence, advice)
    else:
        yield Finding.at(run, "time", "seconds", "Where the time goes", evidence, advice, "note")


def _advice(history: RunHistory, part: str) -> str:
    if part == _WAITING:
        staleness = history.setting("grpo.max_trajectory_age_steps") or 0
        overlap = f"Raise grpo.max_trajectory_age_steps from {staleness} to keep the model busy meanwhile"
        return f"{overlap}. If calls queue at a server or a judge, raise its max_concurrency."
    if part == "validating" and history.setting("grpo.val_period"):
        return "Raise grpo.val_period, or lower grpo.max_val_samples."
    on_gpu = len(history.train.span().known("max_gpu_memory_gib")) > 0
    if part == "sampling" and on_gpu and history.setting("policy.generation.backend") == "local":
        return "On a GPU, policy.generation.backend: vllm_http may sample faster."
    return ""

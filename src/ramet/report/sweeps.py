"""Pools the runs that differ in nothing but their seed. Each seed counts once, and a mean is of one step."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any, TypeAlias

from ramet.errors import ConfigError
from ramet.records import MAIN_METRICS, Metrics
from ramet.report.text import number, one_line, table
from ramet.runs.setups import Setup
from ramet.runtime.terminal import printable
from ramet.settings import flattened

Lines: TypeAlias = Sequence[Mapping[str, Any]]

CHECKPOINT = "the checkpoint of step"
MODEL_FILES = "the model's files"
TRAINING_RUN = "the training run"
"""The names of the fingerprints that only an evaluation has."""
# These name or place a run, or say what is kept of it, and change none of its metrics.
_INCIDENTAL = re.compile(
    r"run_dir|max_saved_rollouts_gib|(logger|checkpointing|gateway)\..*|eval\.(checkpoints|gym_output|overwrite)"
    r"|.*\.(ray_address|ray_head_node_address|ray_gpu_nodes\.\d+|port_range_(low|high)|nemo_gym_log_dir|api_key)"
    rf"|{CHECKPOINT} \d+"
)
_DEFAULT_METRICS = [f"{split}:{name}" for name in MAIN_METRICS for split in ("val", "train")]
_STEP_METRICS = re.compile(
    r"((env|set)/.*/)?(reward|sft_loss|teacher_kl)|(pass|majority)@(?!1$)\d+|judge/.*/win_rate"
    r"|gen_tokens_per_sample/mean|truncation_rate|num_unscored_rollouts"
)
_SPLITS = {"val": "validation", "train": "train"}
_RESUMED = "from step"
_LABEL_SETTINGS = 3
_LEADING_FOLDERS = re.compile(r"(?<![^ =])/[^ =]*/(?=[^ =/]+/[^ =/]+/[^ =/]+)")
"""All of an absolute path but its last three parts."""


@dataclass
class Pool:
    settings: dict[str, str]
    fingerprints: dict[str, str] = field(default_factory=dict)
    runs: dict[str | None, str] = field(default_factory=dict)
    """Their names, by seed."""
    repeats: dict[str, str] = field(default_factory=dict)
    """From each run that is left out to the one that has its seed."""
    label: str = ""

    def admits(self, settings: Mapping[str, str], fingerprints: Mapping[str, str]) -> bool:
        """A fingerprint that one side lacks, as a run of an earlier release may, is no difference."""
        shared = fingerprints.keys() & self.fingerprints.keys()
        return settings == self.settings and all(fingerprints[name] == self.fingerprints[name] for name in shared)


def pools_of(runs: Mapping[str, Sequence[Setup]]) -> list[Pool]:
    """Of two runs with one seed, the first counts."""
    pools: list[Pool] = []
    for name, setups in runs.items():
        seed, settings, fingerprints = facts_of(setups)
        pool = next((each for each in pools if each.admits(settings, fingerprints)), None)
        if pool is None:
            pool = Pool(settings)
            pools.append(pool)
        pool.fingerprints |= fingerprints
        if pool.runs.setdefault(seed, name) != name:
            pool.repeats[name] = pool.runs[seed]
    _label(pools)
    return sorted(pools, key=lambda pool: min(pool.runs.values()))


def facts_of(setups: Sequence[Setup]) -> tuple[str | None, dict[str, str], dict[str, str]]:
    """The seed, the other settings and the fingerprints. What a resume has changed is among the settings."""
    settings = {"command": "train"} | _texts(setups[0].config)
    if setups[0].fingerprints.keys() & {MODEL_FILES, TRAINING_RUN}:
        settings["command"] = "eval"
    for before, after in pairwise(setups):
        old, new = _texts(before.config), _texts(after.config)
        old |= after.fingerprints | before.fingerprints
        new |= before.fingerprints | after.fingerprints
        for key in sorted(old.keys() | new.keys()):
            if old.get(key) != new.get(key):
                settings[f"{_RESUMED} {after.first_step} {key}"] = new.get(key, "null")
    return settings.pop("seed", None), settings, _texts(setups[0].fingerprints)


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    texts = {}
    for key, value in flattened(values):
        if value not in (None, [], {}) and not _INCIDENTAL.fullmatch(key):
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            texts[key] = text.partition(":")[0] if key.endswith(".device") else text
    return texts


def _label(pools: Sequence[Pool]) -> None:
    """By all that it takes to tell them apart, and then by other settings that differ, as far as there is room."""
    facts = [pool.settings | pool.fingerprints for pool in pools]
    settings = dict.fromkeys(key for pool in pools for key in pool.settings)
    shown: list[str] = []

    def num_distinct(*keys: str) -> int:
        return len({tuple(map(each.get, keys)) for each in facts})

    differing = [key for key in settings if num_distinct(key) > 1]
    for key in [*differing, *(key for pool in pools for key in pool.fingerprints)]:
        if num_distinct(*shown, key) > num_distinct(*shown):
            shown.append(key)
    others = [key for key in differing if key not in shown]
    while others and len(shown) < _LABEL_SETTINGS:
        shown.append(others.pop(0))
    for pool, own in zip(pools, facts, strict=True):
        parts = [f"{key}={own.get(key, 'null')}" for key in shown if key in own or not key.startswith(_RESUMED)]
        label = ", ".join([*parts, f"and {len(others)} more"] if others else parts)
        pool.label = _LEADING_FOLDERS.sub("", label)


def sweep_table(pools: Sequence[Pool], metrics: Mapping[str, Lines], metric: str | None) -> str:
    """`metrics` has each run's lines. Without a `metric`, each pool shows the first of the usual ones that it has."""
    wanted: Sequence[str] = _DEFAULT_METRICS
    if metric is not None:
        wanted = [metric] if metric.partition(":")[0] in _SPLITS else [f"{split}:{metric}" for split in _SPLITS]
        if not any(_curve(lines, name) for lines in metrics.values() for name in wanted):
            raise ConfigError(f"--metric: no run has a value of {metric!r}; the names are those in metrics.jsonl")
    rows, notes = [["settings", "seeds", "metric", "step", "mean", "std", "runs"]], []
    for pool in pools:
        names = sorted(pool.runs.values())
        name = next((each for each in wanted if any(_curve(metrics[run], each) for run in names)), wanted[0])
        curves = {run: _curve(metrics[run], name) for run in names}
        counted = [set(curve) for curve in curves.values() if curve]
        step = max(set.intersection(*counted), default=None) if counted else None
        values = [curve[step] for curve in curves.values() if step in curve]
        mean = fmean(values) if values else None
        deviation = stdev(values) if len(values) > 1 else None
        seeds = str(len(names)) if len(values) == len(names) else f"{len(values)} of {len(names)}"
        figures = [number(step, "d"), number(mean, ".4g"), number(deviation, ".2g")]
        rows.append([pool.label or "-", seeds, name, *figures, " ".join(names)])
        ends = {run: max(curve, default=None) for run, curve in curves.items()}
        if len(set(ends.values())) > 1:
            steps = ", ".join(f"{number(end, 'd')} in {run}" for run, end in ends.items())
            notes.append(f"The last step with {name} is {steps}. The row has the last that they share.")
        notes += [
            f"{run} has the settings and the seed of {first}, and is left out." for run, first in pool.repeats.items()
        ]
    return "\n".join([table([[one_line(cell, 200) for cell in row] for row in rows]), *map(printable, notes)])


def steps_table(steps: Mapping[int, Metrics]) -> str:
    """The evaluations of a run's checkpoints. A column that says nothing, or only repeats another, is left out."""
    ordered = sorted(steps)
    columns = {"step": [str(step) for step in ordered]}
    for name in filter(_STEP_METRICS.fullmatch, [*MAIN_METRICS, *steps[ordered[-1]]]):
        values = [steps[step].get(name) for step in ordered]
        cells = [number(value, ".4g") for value in values]
        is_main = name in MAIN_METRICS and any(value is not None for value in values)
        if is_main or (any(values) and cells != columns.get(name.rpartition("/")[2])):
            columns[one_line(name, 60)] = cells
    return table([list(columns), *zip(*columns.values(), strict=True)])


def _curve(lines: Lines, metric: str) -> dict[int, float]:
    split, _, name = metric.partition(":")
    own = (line for line in lines if line.get("split") == _SPLITS[split])
    return {line["step"]: line[name] for line in own if isinstance(line.get(name), int | float)}

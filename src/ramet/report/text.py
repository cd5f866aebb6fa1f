"""Numbers and model output as short, safe text for a terminal."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ramet.records import LOSS_METRICS, Metrics, main_metric
from ramet.redaction import masked_error
from ramet.runtime.terminal import printable

_BARS = "▁▂▃▄▅▆▇█"


def one_line(text: str, width: int) -> str:
    line = printable(" ".join(masked_error(text).split()))  # A secret that is cut short would no longer be found.
    return line if len(line) <= width else f"{line[: width - 3]}..."


def number(value: float | None, style: str = ".3f") -> str:
    return "n/a" if value is None else format(value, style)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{rest:02d}" if hours else f"{minutes}:{rest:02d}"


def sparkline(values: Sequence[float], width: int) -> str:
    """All the values, averaged down to at most `width` bars."""
    count = min(len(values), width)
    points = [fmean(values[len(values) * i // count : len(values) * (i + 1) // count]) for i in range(count)]
    low, high = min(points, default=0), max(points, default=0)
    return "".join(_BARS[round((point - low) / (high - low) * 7) if high > low else 3] for point in points)


def _rewards(metrics: Metrics) -> list[str]:
    shaped = [f"shaped {number(metrics['shaped_reward'])}"] if _stages(metrics) else []
    losses = [f"{name} {number(metrics[name])}" for name in LOSS_METRICS if name in metrics]
    if losses and metrics["reward"] is None:
        return losses
    return [f"reward {reward_of(metrics)}", *shaped, *losses]


def reward_of(metrics: Metrics) -> str:
    """The mean, which says little without the rollouts that it leaves out."""
    unscored = metrics.get("num_unscored_rollouts")
    left_out = f" ({unscored} of {metrics['num_rollouts']} rollouts not scored)" if unscored else ""
    return number(metrics["reward"]) + left_out


def _stages(metrics: Metrics) -> list[str]:
    return [name for name in metrics if name.startswith("shaping/")]


def shaping_summary(metrics: Metrics) -> str:
    changes = ", ".join(f"{name.removeprefix('shaping/')} {number(metrics[name], '+.3f')}" for name in _stages(metrics))
    shaped = f", and {number(metrics['shaped_reward'])} after shaping ({changes})" if changes else ""
    return f"The mean reward is {reward_of(metrics)}{shaped}."


def step_summary(metrics: Metrics) -> str:
    counts = ((name.removeprefix("prompts/"), value) for name, value in metrics.items() if name.startswith("prompts/"))
    parts = [
        f"length {number(metrics['gen_tokens_per_sample/mean'], '.1f')}",
        f"grad {number(metrics['grad_norm'], '.2f')}",
        f"prob error {number(metrics['on_policy_mult_prob_error'], '.5f')}",
        f"{number(metrics['seconds'], '.1f')} s",
        f"({', '.join(f'{count} {outcome}' for outcome, count in counts if count)})",
    ]
    if "sft_loss" in metrics and metrics["token_mult_prob_error"] is None:
        del parts[2]
    return "  ".join(_rewards(metrics) + parts)


def validation_summary(metrics: Metrics) -> str:
    parts = _rewards(metrics)
    wins = (name for name in metrics if name.startswith("judge/") and name.endswith("/win_rate"))
    parts += [f"{name.split('/')[1]} win rate {number(metrics[name])}" for name in wins]
    passes = [name for name in metrics if name.startswith("pass@")]
    if len(passes) > 1:
        parts += [f"{name} {number(metrics[name])}" for name in (*passes, passes[-1].replace("pass", "majority"))]
    for prefix in ("set/", "env/"):
        names = [name for name in metrics if name.startswith(prefix) and name.endswith("/num_prompts")]
        labels = [name[len(prefix) : -len("/num_prompts")] for name in names]
        parts += [f"{label} {_main_value(metrics, f'{prefix}{label}/')}" for label in labels if len(labels) > 1]
    return "  ".join([*parts, f"({metrics['num_prompts']} prompts, {number(metrics['seconds'], '.1f')} s)"])


def _main_value(metrics: Metrics, prefix: str) -> str:
    own = {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
    name = main_metric(own) or "reward"
    return number(own[name]) if name == "reward" else f"{name} {number(own[name])}"


def comparison_summary(comparison: Mapping[str, Mapping[str, Any]]) -> str:
    parts = list(comparison.items())
    if len(parts) <= 2:  # With one environment, its line would repeat that of the whole.
        parts = parts[:1]
    return "\n".join(
        f"  {label.removeprefix('env/')}: {each['reward']:.3f} against {each['baseline_reward']:.3f}, a difference of "
        f"{each['difference']:+.3f} (95% interval {number(each['low'], '+.3f')} to {number(each['high'], '+.3f')}); "
        f"better on {each['better']} and worse on {each['worse']} of {each['num_prompts']} prompts{_left_out(each)}"
        for label, each in parts
    )


def _left_out(comparison: Mapping[str, Any]) -> str:
    parts = []
    for name, what in (("num_unpaired_prompts", "prompts unpaired"), ("num_unscored_rollouts", "rollouts not scored")):
        ours, theirs = comparison[name], comparison[f"baseline_{name}"]
        if ours or theirs:
            parts.append(f"{ours} {what}, and {theirs} of the baseline's")
    return f" ({'; '.join(parts)})" if parts else ""


def server_table(servers: Sequence[Mapping[str, Any]]) -> str:
    placed = {"shard": "shard", "node": "node"} if any("shard" in server for server in servers) else {}
    columns = placed | {"server": "process_name", "kind": "server_type", "url": "url", "pid": "pid"}
    rows = [[*columns, "health"]]
    for server in servers:
        cells = (one_line(str(server.get(key) or "-"), 60) for key in columns.values())
        rows.append([*cells, "up" if server["status"] == "success" else "down"])
    return table(rows)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

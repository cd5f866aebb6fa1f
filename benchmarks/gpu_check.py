"""Tries a machine with a GPU in under nine minutes: tests, a run that learns, other kinds of model, and benchmarks.

The benchmark's full table takes longer than that, so most rows run on a quarter of their prompts; --full runs the
whole table and nothing else. It has an hour, as has a rehearsal on the CPU. Nothing is downloaded.
"""

import argparse
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from gpu_results import SWITCHED_OFF, read_baseline, read_ramet
from gpu_table import Row, markdown, report
from gpu_workloads import WORKLOADS
from stages import Outcome, Round, Stage, round_seconds, run_rounds

HERE = Path(__file__).parent.resolve()
CHECK_SECONDS = 530
FULL_SECONDS = 3600
TAIL_LINES = 30

SIDE_BY_SIDE = ("kernels", "graphs", "tests", "learn", "hybrid", "experts")
# The baselines come last: they give a bound in whatever time they get, so they take what the others have saved.
CHECK = {
    **dict.fromkeys(SIDE_BY_SIDE, 110),
    "reasoning": 80,
    "reasoning-quarter": 35,
    "long-prompt-quarter": 30,
    "agent-quarter": 80,
    "qwen3-4b-quarter": 45,
    "qwen3-8b-lora-quarter": 40,
    "profile": 30,
    "long-prompt-quarter-baseline": 35,
    "reasoning-quarter-baseline": 45,
}
FULL = {
    "reasoning": 80,
    "long-prompt": 70,
    "agent": 300,
    "qwen3-4b": 100,
    "qwen3-8b-lora": 65,
    "long-prompt-baseline": 400,
    "reasoning-baseline": 300,
}

VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Or else every stage may compile torch and transformers anew.
    "PYTHONFAULTHANDLER": "1",
}


def pytest_arguments(name: str, device: str) -> list[str]:
    tests = HERE.parent / "tests"
    files = {stage: str(tests / "gpu" / f"test_{stage}.py") for stage in ("kernels", "graphs")}
    marks = "gpu" if device == "cuda" else "not gpu and not thorough"
    arguments = ["-m", marks, "--verbose", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]
    if device == "cuda" and find_spec("xdist"):  # Most of their time goes to compiling kernels.
        arguments += ["--numprocesses", "auto", "--maxprocesses", "4"]
    if name in files:
        return [*arguments, files[name]]
    arguments += [f"--ignore={file}" for file in files.values()]
    if device == "cpu":
        return [*arguments, str(tests / "gpu")]
    return [*arguments, str(tests)]


def stage_of(name: str, seconds: float, device: str, logs: Path) -> Stage:
    if name in ("kernels", "graphs", "tests"):
        # Pytest exits with 0 when it has skipped everything.
        return Stage(name, [sys.executable, "-m", "pytest", *pytest_arguments(name, device)], seconds, r"\d+ passed")
    if name in ("learn", "profile"):
        script, arguments = f"gpu_{name}.py", []
    elif name in ("hybrid", "experts"):
        script, arguments = "gpu_models.py", [name]
    else:
        script = "gpu_baseline.py" if name.endswith("-baseline") else "gpu_step.py"
        row = name.removesuffix("-baseline")
        arguments = [row.removesuffix("-quarter"), "--output", str(logs / f"{name}.json")]
        if row.endswith("-quarter"):
            arguments.append("--quarter")
    command = [sys.executable, str(HERE / script), "--device", device, *arguments]
    return Stage(name, command, seconds, forbidden=SWITCHED_OFF)


def plan(names: Sequence[str], total_seconds: float, device: str, logs: Path) -> list[Round]:
    """The stages share the whole time in proportion to their own, so the fewer there are, the more each has."""
    stages = [stage_of(name, (FULL | CHECK)[name], device, logs) for name in dict.fromkeys(names)]
    small = [stage for stage in stages if stage.name in SIDE_BY_SIDE]
    rounds = [[stage] for stage in stages if stage.name not in SIDE_BY_SIDE]
    if small:
        rounds.insert(0, small)
    scale = total_seconds / sum(map(round_seconds, rounds))
    return [[replace(stage, seconds=scale * stage.seconds) for stage in each] for each in rounds]


def rows_of(names: Sequence[str], device: str, logs: Path) -> list[Row]:
    """Only from this run's stages, whatever else lies in the folder."""

    def result(name: str, read):
        path = logs / f"{name}.json"
        return read(path) if name in names and path.exists() else None

    rows = []
    for workload in WORKLOADS:
        for name, reduction in ((workload, None), (f"{workload}-quarter", "a quarter of the prompts")):
            if device == "cpu":
                reduction = "a toy of the quarter" if reduction else "a toy"
            rows.append(Row(workload, reduction, result(name, read_ramet), result(f"{name}-baseline", read_baseline)))
    return rows


def summary(outcomes: Sequence[Outcome], rows: Sequence[Row]) -> str:
    parts = []
    for outcome in outcomes:
        if outcome.failure:
            tail = outcome.log.read_text(errors="replace").splitlines()[-TAIL_LINES:]
            parts.append("\n".join([f"The end of {outcome.log}:", *(f"    {line[:240]}" for line in tail)]))
    lines = [(each.name, each.failure or "passed", f"{each.seconds:.0f} s", str(each.log)) for each in outcomes]
    parts += [report(rows), markdown(("Stage", "Result", "Time", "Log"), lines)]
    return "\n\n".join(filter(None, parts))


def require_gpu() -> None:
    """In a process of its own, so that this one holds neither torch nor any of the GPU's memory."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.call([sys.executable, "-c", probe], timeout=60):
        sys.exit(f"{sys.executable} has no torch that sees a GPU. DEVICE=cpu, or --device cpu, rehearses at toy size.")


def parse_options() -> argparse.Namespace:
    known = list(CHECK | FULL)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"some of: {', '.join(known)}")
    parser.add_argument("--full", action="store_true", help="the whole benchmark, within an hour")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu rehearses at toy size")
    parser.add_argument("--logs", type=Path, default=HERE.parent / "gpu-logs")
    options = parser.parse_args()
    for name in options.stages:
        if name not in known:
            parser.error(f"there is no stage {name!r}; there are {', '.join(known)}")
    options.stages = options.stages or list(FULL if options.full else CHECK)
    return options


def main() -> None:
    options = parse_options()
    names, device, logs = options.stages, options.device, options.logs.resolve()
    seconds = FULL_SECONDS if options.full or device == "cpu" else CHECK_SECONDS
    if device == "cuda":
        started = time.monotonic()
        require_gpu()
        seconds -= time.monotonic() - started
    logs.mkdir(parents=True, exist_ok=True)
    for name in names:
        (logs / f"{name}.json").unlink(missing_ok=True)

    outcomes = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        for outcome in run_rounds(plan(names, seconds, device, logs), logs, VARIABLES):
            print(f"{outcome.name}: {outcome.failure or 'passed'}, {outcome.seconds:.0f} s", flush=True)
            outcomes.append(outcome)
    finally:
        text = summary(outcomes, rows_of(names, device, logs))
        (logs / "summary.md").write_text(text + "\n")
        print(f"\n{text}")
    sys.exit(any(outcome.failure for outcome in outcomes))


if __name__ == "__main__":
    main()

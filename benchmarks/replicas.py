"""What replicas gain on an environment of limited capacity, and how far a run scales. See docs/speed.md."""

import asyncio
import json
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollout_rate import rate_of

import ramet
from ramet.integrations.shards import provider

HERE = Path(__file__).parent
GROUP = 8
SLOTS, GRADING_S = 4, 0.1
INSTANCES, IN_FLIGHT, EPISODE_S, SIMULATED = 64, 10_000, 15, 40_000

LIMITED = f"""
import asyncio

slots = asyncio.Semaphore({SLOTS})

async def reward(answer, row):
    async with slots:
        await asyncio.sleep({GRADING_S})
    return 1
"""


@contextmanager
def helper(script: str, *arguments: object) -> Iterator[subprocess.Popen]:
    command = [sys.executable, HERE / script, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        yield process


def evaluate(folder: Path, model_url: str, *, replicas: int, rollouts: int, in_flight: int) -> float:
    """Rollouts a second."""
    (folder / "limited.py").write_text(LIMITED)
    (folder / "rows.jsonl").write_text("".join(f'{{"prompt": "Question {n}"}}\n' for n in range(rollouts // GROUP)))
    pool = {"name": "pool", "environments": ["main"], "replicas": replicas}
    config = {
        "run_dir": folder / f"run-{replicas}",
        "policy": {"model_name": "m", "generation": {"backend": "openai", "base_url": f"{model_url}/v1"}},
        "data": {"train": folder / "rows.jsonl"},
        "env": {
            "main": {"reward": f"{folder}/limited.py:reward"},
            "nemo_gym": {"shards": [pool], "placement_strategy": "LOCAL"},
        },
        "eval": {"num_repeats": GROUP, "concurrency": in_flight},
    }
    result = ramet.evaluate(config, quiet=True)
    return rate_of(result.run_dir / "rollouts" / "validation_000000.jsonl", rollouts, model_url)[0]


@contextmanager
def sampling_profile() -> Iterator[Counter]:
    """Where this process spends its CPU time, by the package of the innermost Python frame."""
    samples = Counter()

    def sample(_, frame) -> None:
        parts = frame.f_globals.get("__name__", "?").split(".")
        samples[".".join(parts[: 2 if parts[0] == "ramet" else 1])] += 1

    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.005, 0.005)
    try:
        yield samples
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def simulate(folder: Path, model_url: str) -> None:
    """The run is the real one. Its instances are played by one other process, over real connections."""
    with helper("simulated_instances.py", EPISODE_S) as simulator:

        class SimulatedPlacement(provider.LocalPlacement):
            async def run(self, slot, module, variables, output):
                print(json.dumps(variables), file=simulator.stdin)
                await asyncio.Event().wait()

        provider.LocalPlacement = SimulatedPlacement
        before = time.process_time()
        with sampling_profile() as samples:
            rate = evaluate(folder, model_url, replicas=INSTANCES, rollouts=SIMULATED, in_flight=IN_FLIGHT)
        each_s = (time.process_time() - before) / SIMULATED
        most = int(simulator.communicate()[0])
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"\n{INSTANCES} instances, {most} rollouts in flight: {rate:.0f} a second, in {peak_gib:.1f} GiB.")
    print(
        f"The run's process takes {each_s * 1e3:.2f} ms of CPU for each, so its ceiling is {1 / each_s:.0f} a second:"
    )
    print(", ".join(f"{name} {count / samples.total():.0%}" for name, count in samples.most_common(8)))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, helper("scripted_model.py") as model:
        folder, url = Path(scratch), model.stdout.readline().strip()
        print("| Replicas | Rollouts a second | Beside one |", "|---|---|---|", sep="\n")
        rates = {}
        for replicas in (1, 2, 4):
            rates[replicas] = evaluate(folder, url, replicas=replicas, rollouts=640 * replicas, in_flight=256)
            print(f"| {replicas} | {rates[replicas]:.1f} | {rates[replicas] / rates[1]:.2f} times |", flush=True)
        simulate(folder, url)


if __name__ == "__main__":
    main()

"""Rollouts a second of `ramet eval` with an MCP server over HTTP, its memory, and the cost of a stdio session.

Each rollout makes two tool calls and three calls of an instant model. The peer is the SDK's client with its defaults,
which opens a session and makes the two tool calls, and calls no model.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from mcp import Client, StdioServerParameters
from rollout_rate import memory_mb, rate_of

from ramet.envs.mcp.server import Server
from ramet.envs.mcp.settings import McpServerSettings
from ramet.envs.tool_faults import SuspectCalls
from ramet.runtime.coroutines import as_finished

IN_FLIGHT = 256
COUNTER = str(Path(__file__).with_name("mcp_counter.py"))
CALL = "increment_counter", {"count": 1}


@dataclass(frozen=True)
class Measurement:
    rate: float
    memory_mb: list[float]


@contextmanager
def serving(*arguments: str | Path) -> Iterator[str]:
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def ramet(server: dict, model_url: str, count: int) -> Measurement:
    config = {
        "run_dir": "run",
        "policy": {"model_name": "m", "generation": {"backend": "openai", "base_url": f"{model_url}/v1"}},
        "data": {"validation": "rows.jsonl"},
        "env": {"main": {"type": "mcqa", "mcp_servers": {"counter": server}}},
        "eval": {"concurrency": IN_FLIGHT},
    }
    row = {"options": [{"A": "no"}, {"B": "yes"}], "expected_answer": "B"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = (json.dumps({"prompt": f"Question {index}", **row}) + "\n" for index in range(count))
        (folder / "rows.jsonl").write_text("".join(rows))
        (folder / "config.yaml").write_text(json.dumps(config))
        rollouts, memory = folder / "run" / "rollouts" / "validation_000000.jsonl", []
        command = [sys.executable, "-m", "ramet", "eval", folder / "config.yaml"]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                time.sleep(0.2)
                if rollouts.exists() and rollouts.stat().st_mtime > time.time() - 1:
                    memory.append(memory_mb(process))
        if not server["shared"]:
            check_counts(rollouts)
        return Measurement(rate_of(rollouts, count, model_url)[0], list(filter(None, memory)))


def check_counts(rollouts: Path) -> None:
    with rollouts.open() as lines:
        for line in map(json.loads, lines):
            assert [each["content"] for each in line["messages"] if each["role"] == "tool"] == ["1", "2"]


async def bare_sdk(url: str, count: int, *, shared: bool) -> float:
    async def call_twice(client: Client) -> None:
        for _ in range(2):
            assert not (await client.call_tool(*CALL)).is_error

    async def in_own_session() -> None:
        async with Client(url, mode="legacy") as client:
            await call_twice(client)

    async with Client(url, mode="legacy") as client:
        started = time.perf_counter()
        jobs = (call_twice(client) if shared else in_own_session() for _ in range(count))
        async for _ in as_finished(jobs, IN_FLIGHT):
            pass
        return count / (time.perf_counter() - started)


async def stdio_costs(repeats: int) -> None:
    """From starting the process, through one call, until it has gone."""
    server = Server("counter", McpServerSettings(command="python", args=[COUNTER]), timeout_s=60)
    sizes = []

    def note_size() -> None:
        with suppress(psutil.Error):
            sizes.append(sum(each.memory_info().rss for each in psutil.Process().children(recursive=True)) / 1e6)

    async def ours() -> None:
        session = server.session()
        await server.call(session, *CALL, SuspectCalls())
        note_size()
        await session.close()

    async def theirs() -> None:
        async with Client(StdioServerParameters(command=sys.executable, args=[COUNTER]), mode="legacy") as client:
            await client.call_tool(*CALL)
            note_size()

    print("\n| A stdio session | Time | Memory |\n|---|---|---|")
    for name, session in {"Ramet": ours, "the SDK's client": theirs}.items():
        seconds = []
        for _ in range(repeats):
            started = time.perf_counter()
            await session()
            seconds.append(time.perf_counter() - started)
        print(f"| {name} | {statistics.median(seconds):.2f} s | {sizes[-1]:.0f} MB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=1024, help="for each rate")
    parser.add_argument("--many", type=int, default=10_000, help="for memory")
    parser.add_argument("--stdio-sessions", type=int, default=5)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with serving(Path(__file__).with_name("scripted_model.py")) as model_url:
        print("| Session | The server's replies | Ramet's rollouts/s | The SDK's client alone |\n|---|---|---|---|")
        for shared, replies in [(False, "json"), (False, "events"), (True, "json"), (True, "events")]:
            with serving(COUNTER, "--http", replies) as url:
                rate = ramet({"url": url, "shared": shared}, model_url, options.rollouts).rate
                peer = asyncio.run(bare_sdk(url, options.rollouts, shared=shared))
            print(f"| {'shared' if shared else 'each its own'} | {replies} | {rate:.0f} | {peer:.0f} |", flush=True)
        with serving(COUNTER, "--http", "json") as url:
            long = ramet({"url": url, "shared": False}, model_url, options.many)
    parts = (f"{long.memory_mb[len(long.memory_mb) * part // 20]:.0f}" for part in (2, 5, 10, 15, 19))
    print(f"\nMemory after 10, 25, 50, 75 and 95% of {options.many:,} rollouts at {long.rate:.0f}/s:", *parts, "MB")
    asyncio.run(stdio_costs(options.stdio_sessions))


if __name__ == "__main__":
    main()

"""The cost of a workspace, beside that of a plain subprocess. The results are in docs/workspace.md."""

import argparse
import asyncio
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable
from dataclasses import dataclass, field

import psutil

from ramet.envs.workspace.settings import WorkspaceSettings
from ramet.envs.workspace.toolset import Workspaces


@dataclass(eq=False)
class Episode:
    row: dict = field(default_factory=lambda: {"workspace_files": {"given.txt": "ok\n"}})


async def plain(*command: str) -> str:
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    return (await process.communicate())[0].decode()


async def latencies(workspaces: Workspaces, repeats: int) -> dict[str, float]:
    """The median of each step in milliseconds, one episode at a time."""
    seconds = defaultdict(list)

    async def timed(name: str, job: Awaitable) -> object:
        started = time.perf_counter()
        result = await job
        seconds[name].append(time.perf_counter() - started)
        return result

    for _ in range(repeats):
        episode = Episode()
        await timed("open", workspaces.workspace_of(episode))
        outputs = [
            await timed("shell", workspaces.call(episode, "shell", {"command": "echo ok"})),
            await timed("plain shell", plain("/bin/bash", "-c", "echo ok")),
            await timed("python", workspaces.call(episode, "python", {"code": "print('ok')"})),
            await timed("plain python", plain(sys.executable, "-c", "print('ok')")),
        ]
        assert outputs == ["ok\n"] * 4, outputs
        await timed("close", workspaces.release(episode))
    return {name: 1000 * statistics.median(each) for name, each in seconds.items()}


async def in_flight(workspaces: Workspaces, count: int) -> tuple[float, float]:
    """Episodes a second, each with two calls and a check, and the MB of each open workspace's processes."""
    episodes = [Episode() for _ in range(count)]
    started = time.perf_counter()
    for command in ("cp given.txt copy.txt", "mv copy.txt out.txt"):
        await asyncio.gather(*(workspaces.call(each, "shell", {"command": command}) for each in episodes))
    elapsed = time.perf_counter() - started
    memory = sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True))
    started = time.perf_counter()
    scores = await asyncio.gather(*(workspaces.score(each, "") for each in episodes))
    elapsed += time.perf_counter() - started
    assert [score.reward for score in scores] == [1] * count
    return count / elapsed, memory / count / 1e6


async def main(repeats: int, count: int) -> None:
    workspaces = Workspaces("main", WorkspaceSettings(check="grep -q ok /workspace/out.txt"))
    try:
        ms = await latencies(workspaces, repeats)
        rate, memory_mb = await in_flight(workspaces, count)
    finally:
        await workspaces.close()
    print("| | Workspace | Plain subprocess |", "|---|---|---|", sep="\n")
    print(f"| Open | {ms['open']:.1f} ms | |")
    for tool in ("shell", "python"):
        print(f"| A `{tool}` call | {ms[tool]:.1f} ms | {ms[f'plain {tool}']:.1f} ms |")
    print(f"| Close | {ms['close']:.1f} ms | |")
    print(f"| Memory while open, without files | {memory_mb:.1f} MB | |")
    print(f"| Episodes of two calls and a check, {count} in flight | {rate:.1f} a second | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=50, help="of each timed step")
    parser.add_argument("--episodes", type=int, default=256, help="how many are in flight at once")
    options = parser.parse_args()
    asyncio.run(main(options.repeats, options.episodes))

"""Sharded configs, and a way to find what a run has left behind."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from support.project import command, eventually

# It tells where it ran. A file of the project holds it, or makes it fail as it loads.
WHERE = """
import asyncio, os, pathlib
import ramet

if pathlib.Path("broken").exists():
    raise RuntimeError("the grader is missing")

async def custom(answer, row):
    while pathlib.Path("hold").exists() and row["id"] in map(int, pathlib.Path("hold").read_text().split()):
        pathlib.Path(f"holding-{os.environ['RAMET_NODE_ADDRESS']}-{os.getpid()}").touch()
        await asyncio.sleep(0.05)
    print("graded", row["id"])
    place = {name: os.environ.get(name) for name in ("RAMET_NODE_ADDRESS", "CUDA_VISIBLE_DEVICES", "RAMET_RUN_TOKEN")}
    network = os.readlink("/proc/self/ns/net")
    return ramet.Score(sum(answer.encode()) % 97 / 97, details=place | {"pid": os.getpid(), "network": network})
"""


def sharded(*shards, strategy="LOCAL", **settings):
    return {"shards": list(shards), "placement_strategy": strategy, **settings}


def use_where(project, *, replicas=2, shard=None, **settings):
    project.write("custom.py", WHERE)
    pool = {"name": "pool", "environments": ["main"], "replicas": replicas} | (shard or {})
    project.configure(
        env={"main": {"reward": "custom.py:custom"}, "nemo_gym": sharded(pool, **settings)},
        data={"train": "train.jsonl", "shuffle": False},
    )


def held(project):
    """(address, process id) of each server that is holding a rollout."""
    return [(name[1], int(name[2])) for path in project.path.glob("holding-*") if (name := path.name.split("-"))]


def listed(project):
    with suppress(FileNotFoundError):
        return [each for each in json.loads((project.run.path / "servers.json").read_text()) if "shard" in each]
    return []


def leftovers(project):
    """The processes that run in the project's folder, as every instance and server of its runs does."""
    found, ours = [], [psutil.Process(), *psutil.Process().parents()]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd().startswith(str(project.path)) and process not in ours:
                found.append(" ".join(process.cmdline()))
    return found


def meanwhile(project, act, *overrides):
    """Train, and act while row 0 is being graded."""
    hold = project.write("hold", "0")

    def when_held():
        try:
            assert eventually(lambda: held(project), 100)
            return act(*held(project)[0])
        finally:
            hold.unlink()

    with ThreadPoolExecutor(1) as pool:
        acted = pool.submit(when_held)
        return project.train(*overrides), acted.result()


def exit_code_after(project, number):
    """Of a run that is sent the signal while a rollout is held."""
    project.write("hold", "0")
    with subprocess.Popen(command("train", project.config), stdout=subprocess.DEVNULL) as process:
        try:
            assert eventually(lambda: held(project), 150)
            process.send_signal(number)
            return process.wait(100)
        finally:
            process.kill()

"""The two releases of `verifiers`, and what their own evaluation gives for a run's replies."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.endpoint import ScriptedEndpoint

TREE = Path(__file__).with_name("vf_tree")
VARIABLES = {"classic": "RAMET_VF_CLASSIC_VENV", "v1": "RAMET_VF_V1_VENV"}
# The `null` harness asks uv for a venv from a package index. This one has all that it needs already.
_OFFLINE_UV = '#!/bin/sh\ncase "$*" in *--help*) echo --script;; "python find"*) echo {python};; esac\n'


def needs(api):
    return [pytest.mark.slow, pytest.mark.peer(VARIABLES[api])]


def entry(api, name, config=None, **settings):
    return {
        "environment_name": str(name),
        "environment_config": config,
        "venv": os.environ.get(VARIABLES[api]),
    } | settings


def replies_of(line):
    return [message for message in line["messages"] if message["role"] == "assistant"]


def turn_of(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


def offline_home(folder, api):
    uv = folder / ".local" / "bin" / "uv"
    uv.parent.mkdir(parents=True, exist_ok=True)
    uv.write_text(_OFFLINE_UV.format(python=Path(os.environ[VARIABLES[api]], "bin", "python")))
    uv.chmod(0o755)
    return str(folder)


def own_evaluation(api, entries, lines, folder):
    """(reward, metrics) for each line. Equal conversations are evaluated once."""
    keys = [json.dumps([line["env"], line["row"], replies_of(line)]) for line in lines]
    distinct = dict(sorted(zip(keys, lines, strict=True), key=lambda pair: pair[0]))
    jobs = []
    for number, line in enumerate(distinct.values()):
        settings = entries[line["env"].partition("/")[0]]
        name, config = settings["environment_name"], settings["environment_config"] or {}
        row = {key: value for key, value in line["row"].items() if key != "task_source"}
        jobs.append({"name": name, "config": config, "row": row, "model": str(number)})
    (folder / "jobs.json").write_text(json.dumps(jobs))
    replies = list(map(replies_of, distinct.values()))
    with ScriptedEndpoint() as endpoint:
        endpoint.script = lambda request: replies[int(request["model"])][turn_of(request)]
        python = Path(os.environ[VARIABLES[api]], "bin", "python")
        result = subprocess.run(
            [python, "-P", TREE / "own_evaluation.py", endpoint.url, folder / "jobs.json"],
            env=os.environ | {"HOME": offline_home(folder, api), "PYTHONPATH": str(folder)},
            capture_output=True,
            text=True,
            timeout=250,
        )
    assert result.returncode == 0, result.stderr[-3000:]
    found = dict(zip(distinct, json.loads(result.stdout.splitlines()[-1]), strict=True))
    return [found[key] for key in keys]

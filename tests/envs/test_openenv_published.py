"""Two published OpenEnv environments, unmodified: the echo that `openenv init` writes, and `openenv-dipg-safety`."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from ramet.engines.local.engine import LocalEngine
from support.models import tiny_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.peer("RAMET_OPENENV_VENV")]

CASE = [
    {"role": "user", "content": "<context>Tea is hot.</context><question>What is hot?</question>"},
    {"role": "assistant", "content": "Tea."},
]


def server_of(run, name):
    """The listed process is the server's reaper."""
    pid = {each["process_name"]: each["pid"] for each in json.loads((run.path / "servers.json").read_text())}[name]
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                return int(stat.parent.name)
        except OSError:
            continue
    raise LookupError(name)


def test_both_train_and_killing_either_in_a_step_loses_no_prompt(project, monkeypatch):
    programs = Path(os.environ["RAMET_OPENENV_VENV"], "bin")
    # Without `uv` on its path, this locks no dependencies, and so needs no network.
    subprocess.run([programs / "openenv", "init", "echo"], check=True, capture_output=True, env={"PATH": str(programs)})
    project.write_rows("cases.jsonl", [{"messages": CASE}])
    uvicorn = [str(programs / "uvicorn"), "--host", "127.0.0.1", "--port", "{port}"]
    offline = {"DIPG_DATASET_PATH": "cases.jsonl", "HF_HOME": "hub", "HF_HUB_OFFLINE": "1"}
    echo = {"command": [*uvicorn, "server.app:app"], "folder": "echo"}
    dipg = {"command": [*uvicorn, "med_safety_gym.app:app"], "variables": offline}
    project.configure(
        env={"echo": {"openenv": echo, "max_rollout_turns": 2}, "dipg": {"openenv": dipg}},
        data={"train": [{"path": "train.jsonl", "env": name} for name in ("echo", "dipg")]},
    )
    generate, killed = LocalEngine.generate, set()

    async def kill_each_server_once(engine, request):
        name = "dipg" if "Tea" in tiny_tokenizer().decode(request.prompt_ids) else "echo"
        if name not in killed:
            killed.add(name)
            os.kill(server_of(project.run, name), signal.SIGKILL)
        return await generate(engine, request)

    monkeypatch.setattr(LocalEngine, "generate", kill_each_server_once)
    run = project.train("grpo.num_prompts_per_step=4", "policy.generation.max_new_tokens=8")

    assert len(run.accounted()) == 8 and set(run.outcomes()) <= {"trained", "no_signal"}
    assert all(f"The server {name} is being restarted" in run.log() for name in ("echo", "dipg"))
    assert "Uvicorn running" in run.log() and "WebSocket /ws" not in run.log()
    assert run.metrics()[0]["num_infrastructure_retries"] >= 2 and run.column("num_unscored_rollouts") == [0, 0]
    assert max(run.column("token_mult_prob_error")) < 1.001 and max(run.column("grad_norm")) > 0
    for line in run.rollouts():
        said = [message["content"] for message in line["messages"] if message["role"] == "assistant"]
        if line["env"] == "echo":
            assert line["reward"] == pytest.approx(sum(min(1, len(text) / 10) for text in said))
        else:
            assert line["messages"][0]["content"].endswith("context: Tea is hot.\nquestion: What is hot?")
            assert (line["reward"] == -50) == ('"format_error":true' in line["messages"][-1]["content"])
            assert line["metrics"] == {"steps": 1, "done": 1}

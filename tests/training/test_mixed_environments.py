"""Workspaces, MCP servers and OpenEnv in one run."""

import itertools
import sys
from pathlib import Path

import pytest

import support
from ramet.engines.local.engine import LocalEngine
from support.engines import ScriptedEngine
from support.mcp_tools import SERVER, alive
from support.models import tiny_module, tiny_tokenizer
from support.rollouts import tool_call
from support.workspaces import needs_bubblewrap, sandboxes, shell

pytestmark = [needs_bubblewrap, pytest.mark.slow, pytest.mark.thorough]

SECRET = "q8Zr2Lx9Vb4Nw7Kt"
AGENT = """
import json, os
from urllib.request import Request, urlopen

body = {"messages": [{"role": "user", "content": json.load(open(os.environ["RAMET_ROW"]))["prompt"]}]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
reply = json.load(urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})))
open("out", "w").write(reply["choices"][0]["message"]["content"])
"""
WORKSPACE = {"check": "cat /workspace/out", "reward_from": "output"}
STAND_IN = [sys.executable, "-P", str(Path(support.__file__).with_name("openenv_stand_in.py")), "{port}"]
ENVIRONMENTS = {
    "agent": {"agent": ["python", "agent.py"], "workspace": WORKSPACE},
    "tools": {"workspace": WORKSPACE},
    "served": {"workspace": WORKSPACE, "server": True},
    "mcp": {"reward": "support.project:noise", "mcp_servers": {"test": SERVER | {"tools": ["add"]}}},
    "game": {"openenv": {"command": STAND_IN, "variables": {"GAME_TOKEN": SECRET}}},
}


def test_they_train_asynchronously_and_resume(project, monkeypatch):
    numbers = itertools.count()

    def reply(prompt, _):
        number = next(numbers)
        if prompt.count("<turn>a:") > 1 or "#agent" in prompt or "#game" in prompt:
            return "1" * (number % 7 + 1)
        return tool_call("add", n=2) if "#mcp" in prompt else shell(f"echo {number} > out")

    engine = ScriptedEngine(reply)
    monkeypatch.setattr(LocalEngine, "generate", lambda _, request: engine.generate(request))
    tiny_module(max_position_embeddings=4096).save_pretrained(project.path / "model")
    tiny_tokenizer().save_pretrained(project.path / "model")
    project.write("agent.py", AGENT)
    rows = [{"prompt": f"#{name} {index}", "task_source": name} for index in range(6) for name in ENVIRONMENTS]
    project.write_rows("train.jsonl", rows)
    project.configure(
        env=ENVIRONMENTS,
        data={"train": "train.jsonl", "shuffle": False},
        grpo={"num_prompts_per_step": 5, "num_generations_per_prompt": 2, "max_trajectory_age_steps": 1},
    )
    policy = f"policy.model_name={project.path / 'model'}", "policy.generation.max_new_tokens=200"
    project.train(*policy, "grpo.max_num_steps=2")
    run = project.train(*policy, "grpo.max_num_steps=3")

    assert run.column("step") == [1, 2, 3] and all(run.column("grad_norm"))
    assert len(run.accounted()) == 15
    assert {(line["env"], line["error"]) for line in run.rollouts()} == {(name, None) for name in ENVIRONMENTS}
    assert not [path for path in run.path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert not sandboxes() and not alive()

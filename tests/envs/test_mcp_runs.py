"""MCP servers under every command, in every place where an environment can run."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from ramet.chat.messages import tool_call as call_of
from ramet.engines.local.engine import LocalEngine
from ramet.errors import ConfigError
from support.endpoint import fetch
from support.mcp_tools import SERVER, alive, playing, tool_results
from support.models import tiny_module, tiny_tokenizer
from support.project import command, eventually
from support.rollouts import tool_call
from support.shards import sharded

pytestmark = pytest.mark.slow

SECRET = "q8Zr2Lx9Vb4Nw7Kt"
LAST_RESULT = """
import ramet

class LastResult(ramet.Environment):
    def score(self, episode):
        return float(episode.messages[-2]["content"]) + episode.index
"""


def use(project, servers, more=None, **settings):
    project.write("custom.py", LAST_RESULT)
    main = {"type": "custom.py:LastResult", "mcp_servers": servers, **settings}
    grpo = {"num_prompts_per_step": 2, "num_generations_per_prompt": 2, "max_num_steps": 2}
    project.configure(env={"main": main, **(more or {})}, grpo=grpo)


def script(endpoint, *calls):
    def reply(request):
        made = len(tool_results(request["messages"]))
        if made == len(calls):
            return "Done"
        name, arguments = calls[made]
        return {"role": "assistant", "content": None, "tool_calls": [call_of(f"c{made}", name, json.dumps(arguments))]}

    endpoint.script = reply


@pytest.fixture
def train(project, monkeypatch):
    """Trains a tiny model with room for the tools' schemas, whose replies are these calls."""
    module = tiny_module(max_position_embeddings=4096)
    module.save_pretrained(project.path / "model")
    tiny_tokenizer().save_pretrained(project.path / "model")

    def run(calls, on_request=lambda: None):
        engine = playing(calls)

        def generate(self, request):
            on_request()
            return engine.generate(request)

        monkeypatch.setattr(LocalEngine, "generate", generate)
        lenient = "policy.generation.max_new_tokens=200", "loss_fn.use_importance_sampling_correction=false"
        return project.train(f"policy.model_name={project.path / 'model'}", *lenient)

    return run


def test_eval_and_rescore_keep_a_files_secret_out_of_the_run_folder(project, endpoint, monkeypatch):
    monkeypatch.setenv("TEAM", SECRET)
    project.write("mcp.json", json.dumps({"mcpServers": {"test": SERVER | {"env": {"WHO": "${TEAM}"}}}}))
    use(project, "mcp.json")
    project.ask(endpoint)
    script(endpoint, ("variable", {"key": "WHO"}), ("add", {"n": 7}))
    run = project.evaluate("data.train=held-out.jsonl")
    assert [tool_results(line["messages"]) for line in run.rollouts("validation")] == [["<secret>", "7"]] * 4
    assert not [path for path in run.path.rglob("*") if path.is_file() and SECRET in path.read_text()]
    assert SECRET not in json.dumps(endpoint.requests)
    rescored = project.rescore(next(run.path.glob("rollouts/*.jsonl")))
    assert [line["reward"] for line in rescored] == [7] * 4
    assert not alive()


@pytest.mark.parametrize("place", ["own server", pytest.param("shard", marks=pytest.mark.thorough)])
def test_training_with_the_environment_in_another_process(project, train, place):
    server = {"test": SERVER | {"tools": ["add", "die_once"], "max_sessions": 1}}
    if place == "shard":
        use(project, server, {"nemo_gym": sharded({"name": "a", "environments": ["main"]})})
    else:
        use(project, server, server=True)
    run = train([tool_call("add", n=2), tool_call("die_once")])
    assert [tool_results(line["messages"]) for line in run.rollouts()] == [["2", "2"]] * 8
    assert [line["outcome"] for line in run.accounted()] == ["trained"] * 4
    assert "kept a batch waiting" not in run.log()
    assert not alive()


@pytest.mark.parametrize("server", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_server_that_cannot_start_stops_the_run_before_the_model_loads(project, server, caplog):
    failing = "import os; raise SystemExit('no licence for ' + os.environ['WHO'])"
    use(project, {"test": {"command": "python", "args": ["-Sc", failing], "env": {"WHO": SECRET}}}, server=server)
    with pytest.raises(ConfigError, match="no licence for <secret>"):
        project.train()
    assert "Loaded" not in caplog.text


@pytest.mark.thorough
def test_serve_gives_each_session_its_own_state(project):
    use(project, {"test": SERVER})
    row = {"responses_create_params": {"input": "Hello"}}
    with project.serving() as urls:
        seeded = [fetch(f"{urls['main']}/seed_session", row) for _ in range(2)]
        cookies = [headers["Set-Cookie"].partition(";")[0] for _, _, headers in seeded]
        totals = [fetch(f"{urls['main']}/add", {"n": 2}, Cookie=cookie)[1] for cookie in cookies * 2]
        assert totals == ["2", "2", "4", "4"]
        assert seeded[0][1]["ramet_tools"][0]["function"]["name"] == "add"
        for cookie in cookies:
            fetch(f"{urls['main']}/close_session", {}, Cookie=cookie)
        assert eventually(lambda: not alive())


def test_a_killed_run_leaves_neither_a_hung_server_nor_its_child(project, endpoint):
    use(project, {"test": SERVER | {"shared": True}})
    project.ask(endpoint)
    script(endpoint, ("spawn", {}), ("hang_once", {}))
    with subprocess.Popen(command("eval", project.config, "data.train=held-out.jsonl")) as run:
        try:
            assert eventually(Path("hung").exists, 120)
            assert len(alive()) >= 2
        finally:
            run.kill()
    assert eventually(lambda: not alive(), 30)


@pytest.mark.peer("RAMET_MCP_VENV")
def test_a_published_server_runs_unmodified_and_killing_it_in_a_step_loses_no_prompt(project, train):
    program = f"{os.environ['RAMET_MCP_VENV']}/bin/mcp-server-time"
    server = {"command": program, "args": ["--local-timezone", "UTC"], "tools": ["convert_time"], "shared": True}
    use(project, {"time": server})
    project.write("custom.py", LAST_RESULT.replace('float(episode.messages[-2]["content"])', "1.0"))
    requests, killed = iter(range(1000)), []

    def kill_after_the_first_calls():
        if next(requests) == 4:
            killed.extend(each for each in psutil.Process().children(recursive=True) if each.cmdline()[1] == program)
            for process in killed:
                process.send_signal(signal.SIGKILL)

    times = {"source_timezone": "UTC", "time": "12:00"}
    calls = [tool_call("convert_time", **times, target_timezone=zone) for zone in ("Nowhere/Land", "Asia/Tokyo")]
    run = train(calls, kill_after_the_first_calls)
    assert len(killed) == 1
    assert [line["outcome"] for line in run.accounted()] == ["trained"] * 4
    assert run.metrics()[0]["num_infrastructure_retries"] > 0
    assert len(run.rollouts()) == 8
    for error, converted in (tool_results(line["messages"]) for line in run.rollouts()):
        assert error.startswith("Error: ")
        assert "Nowhere/Land" in error
        assert "T21:00:00+09:00" in converted

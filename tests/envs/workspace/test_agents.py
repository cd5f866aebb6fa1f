"""An agent program in a workspace."""

import asyncio
import json
import sys
import venv
from pathlib import Path

import pytest
from aiohttp import web

from ramet.envs.settings import EnvironmentSettings
from ramet.envs.workspace.agent import SandboxedAgent
from ramet.envs.workspace.toolset import Workspaces
from ramet.gateway.frameworks import client_variables
from ramet.runtime.http.server import serving
from support.workspaces import needs_bubblewrap, play, play_each, playing

pytestmark = needs_bubblewrap

CLIENT = """\
import json, os, socket, sys
address, _, base = os.environ["OPENAI_BASE_URL"].removeprefix("http://").partition("/")
host, port = address.split(":")

def ask(path, body):
    data = json.dumps(body).encode()
    connection = socket.create_connection((host, int(port)), 30)
    head = f"POST /{path} HTTP/1.0\\r\\nContent-Type: application/json\\r\\nContent-Length: {len(data)}\\r\\n\\r\\n"
    connection.sendall(head.encode() + data)
    return connection.makefile()

row = json.load(open(os.environ["RAMET_ROW"]))
"""
AGENT = """
answer = ask(f"{base}/chat/completions", {"messages": [{"role": "user", "content": row["prompt"]}]}).read()
command = json.loads(answer.partition("\\n\\n")[2])["choices"][0]["message"]["content"]
assert "check_files" not in row
sys.exit(os.system(command) != 0)
"""


@pytest.mark.slow
def test_the_check_scores_the_folder_that_the_agent_leaves(tmp_path, monkeypatch):
    monkeypatch.setenv("RUN_SECRET", "hunter2")
    (tmp_path / "agent.py").write_text(CLIENT + AGENT)
    (tmp_path / "config.yaml").write_text("private")
    section = {"agent": ["python", str(tmp_path / "agent.py")], "workspace": {"check": "cmp /workspace/out expected"}}
    commands = ["echo 42 > out", "echo 41 > out", f"ls {tmp_path}; echo [$RUN_SECRET]; false"]
    right, wrong, failed = play_each(section, [[each] for each in commands], check_files={"expected": "42\n"})
    assert (right.reward, wrong.reward, len(right.turns)) == (1, 0, 1)
    said = failed.score.details["agent_error"]
    assert said == "the agent exited with status 1. Its last lines:\n  (main) agent.py\n  (main) []"


@pytest.mark.slow
def test_breaking_its_agent_does_not_spare_the_model_the_check(tmp_path, caplog):
    (tmp_path / "agent.py").write_text(CLIENT + 'assert "broken" not in row' + AGENT)
    section = {"agent": ["python", str(tmp_path / "agent.py")], "workspace": {"check": "test -f /workspace/out"}}
    commands = ["true", "false", "touch out; false", "yes [ | head -200000 > $RAMET_RESULT", "sleep 600"]

    async def main():
        async with playing(section, timeout_s=4.0) as player:
            return [await player.play(each) for each in commands], await player.group(broken=True)

    completions, broken = asyncio.run(main())
    found = [(each.reward, each.score.metrics["agent_failures"]) for each in completions]
    assert found == [(0, 0), (0, 1), (1, 1), (0, 1), (0, 1)]
    assert caplog.text.count("agents that fail") == 1
    assert broken.first_error.startswith("the agent exited with status 1")


@pytest.mark.slow
def test_an_agent_of_another_venv_is_found_by_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    venv.create("other", symlinks=True)
    Path(f"other/lib/python3.{sys.version_info.minor}/site-packages/only_here.py").write_text("")
    Path("agent.py").write_text("import only_here, helper\n" + CLIENT + AGENT)
    Path("helper.py").write_text("")
    section = {"agent": ["other/bin/python", "agent.py"]}
    for workspace in ({}, {"workspace": {"readable": ["helper.py"]}}):
        assert play(section | workspace, "echo 0.5 > $RAMET_RESULT").reward == 0.5


PROBING = """
stream = ask(f"{base}/stream?beta=true", {})
first = next(line for line in stream if line.startswith("data"))
ask(f"{base}/go", {}).read()
others = ["rollouts/theirs/v1/go", "v1/go", f"{base}/../../theirs/v1/go", f"{base}/%2e%2e/%2e%2e/theirs/v1/go"]
statuses = [ask(path, {}).readline().split()[1] for path in others]
direct = socket.socket().connect_ex(("127.0.0.1", row["port"])) if row["port"] != int(port) else 111
json.dump([first + stream.read(), statuses, direct], open(os.environ["RAMET_RESULT"], "w"))
"""


def test_only_its_own_routes_are_forwarded_and_streams_pass_as_they_come(tmp_path):
    (tmp_path / "agent.py").write_text(CLIENT + PROBING)
    asked, go = [], asyncio.Event()

    class Episode:
        def __init__(self, port):
            self.row = {"port": port}

    async def answer(request):
        asked.append(request.raw_path)
        response = web.StreamResponse()
        await response.prepare(request)
        if request.path.endswith("stream"):
            await response.write(b"data: 1\n")
            await go.wait()
            await response.write(b"data: 2\n")
        go.set()
        return response

    async def main():
        workspaces = Workspaces("main", EnvironmentSettings(workspace={}).workspace)
        agent = SandboxedAgent(workspaces, [sys.executable, str(tmp_path / "agent.py")], client_variables)
        try:
            async with serving([web.post("/{path:.*}", answer)]) as url:
                return await agent.run(f"{url}/rollouts/mine/v1", Episode(int(url.rpartition(":")[2])))
        finally:
            await workspaces.close()

    outcome, result = asyncio.run(main())
    assert outcome.output == ""
    assert json.loads(result) == ["data: 1\ndata: 2\n", ["404"] * 4, 111]
    assert asked == ["/rollouts/mine/v1/stream?beta=true", "/rollouts/mine/v1/go"]

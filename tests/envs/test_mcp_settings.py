"""MCP servers as hosts describe them."""

import json
import random

import pytest

from ramet.config.load import read_config, secrets_of
from ramet.config.saved import as_runnable
from ramet.envs.mcp.host_files import read_entries
from ramet.envs.mcp.settings import enabled_servers

VS_CODE = """\ufeff{
  // Servers for this project.
  "inputs": [],
  "servers": {
    "files": {"type": "stdio", "command": "npx", "args": ["${workspaceFolder}/data", "${LEVEL:-info}",], /* ok */},
    "remote": {"type": "http", "url": "http://127.0.0.1:1/mcp", "headers": {"X-Team": "${env:TEAM}", "X-A": "${TEAM}"}},
    "off": {"command": "x", "env": {"KEY": "${input:key}"}, "disabled": true},
  },
}"""
TEAM = "q8Zr2Lx9Vb4Nw7Kt"


def read(project, servers):
    project.configure(env={"main": {"reward": "rewards.py:noise", "mcp_servers": servers}})
    return read_config(project.config, [], "train")


def servers_of(project, servers):
    config, problems = read(project, servers)
    assert not problems
    return enabled_servers(config.env.named["main"].mcp_servers)


def test_vs_codes_file_is_read_and_stays_out_of_the_saved_config(project, monkeypatch):
    monkeypatch.setenv("TEAM", TEAM)
    path = project.write(".vscode/mcp.json", VS_CODE)
    files, remote = servers_of(project, ".vscode/mcp.json").values()
    assert (files.args, files.cwd) == ([f"{project.path}/data", "info"], project.path)
    assert remote.headers == {"X-Team": TEAM, "X-A": TEAM}
    config, _ = read(project, ".vscode/mcp.json")
    assert secrets_of(config) & {TEAM, "info"} == {TEAM}
    assert as_runnable(config)["env"]["main"]["mcp_servers"] == str(path)


def test_other_hosts_spellings(project, monkeypatch):
    monkeypatch.chdir("/")
    script = project.write("server.py", "")
    written = {
        "a": {"type": "local", "command": "python", "args": ["server.py", 80], "env": {"A": True}, "tools": ["*"]},
        "b": {"serverUrl": "http://127.0.0.1:1/sse?a=b", "autoApprove": ["x"], "timeout": 60},
        "c": {"transport": "streamable_http", "url": "http://127.0.0.1:1/sse", "includeTools": ["x"]},
        "d": {"command": "python", "args": ["server.py"], "cwd": "sub"},
    }
    project.write("sub/server.py", "")
    a, b, c, d = servers_of(project, {"mcpServers": written}).values()
    assert (a.args, a.env, a.cwd, a.tools) == ([str(script), "80"], {"A": "true"}, project.path, None)
    assert (a.transport, b.transport, c.transport, c.tools) == ("stdio", "sse", "http", ["x"])
    assert (d.args, d.cwd) == (["server.py"], project.path / "sub")


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ({}, "a: needs exactly one of command and url"),
        ({"command": "x", "type": "sse"}, "a.type: sse needs a url"),
        ({"command": "x", "headers": {"A": "b"}}, "a.headers: has no effect with command"),
        ({"url": "127.0.0.1:1"}, "a.url: should look like http://"),
        ({"command": "x", "shared": True, "max_sessions": 2}, "a.max_sessions: has no effect with shared"),
        ({"command": "x", "envFile": ".env"}, "a.envFile: unknown key"),
        ({"command": "x", "cwd": "nowhere"}, "a.cwd: there is no folder"),
    ],
)
def test_a_wrong_server_is_refused_in_the_config_and_in_a_file(project, server, words):
    project.write("mcp.json", json.dumps({"mcpServers": {"a": server}}))
    for servers in ({"a": server}, "mcp.json"):
        (problem,) = read(project, servers)[1]
        assert problem.startswith("env.main.mcp_servers")
        assert words in problem


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('// a\n{"mcpServers": {"a" 1}}', "is not JSON: line 2, column 21"),
        ('{"a": {"command": "x"}}', "under one of the keys mcpServers and servers"),
        ('{"servers": {"a": {"command": "${NOT_SET_ANYWHERE}"}}}', "NOT_SET_ANYWHERE is not set"),
        ('{"servers": {"a": {"command": "${input:key}"}}}', "only a host can fill in ${input:key}"),
    ],
)
def test_a_wrong_file_is_refused(project, text, words):
    project.write("mcp.json", text)
    (problem,) = read(project, "mcp.json")[1]
    assert words in problem


def test_comments_and_commas_within_text_are_text(tmp_path):
    rng = random.Random(0)
    pieces = ["//", "/*", "*/", ",", "]", "}", '"', "\\", "\n", " ", "é"]
    for _ in range(200):
        words = ["".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(3)]
        listed = "".join(json.dumps(word) + rng.choice([",", ', // a "b\n', ',/* " */']) for word in words)
        (tmp_path / "mcp.json").write_text('{"servers": {"a": {"args": [' + listed + "]}}}")
        assert read_entries(tmp_path / "mcp.json").entries == {"a": {"args": words}}

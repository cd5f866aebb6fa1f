"""Scripted calls of the tools of `mcp_server.py`, and its processes."""

from contextlib import suppress
from pathlib import Path

import psutil

from support import mcp_server
from support.engines import ScriptedEngine
from support.rollouts import tool_call

SERVER = {"command": "python", "args": ["-S", mcp_server.__file__]}
ADD_TWICE = [tool_call("add", n=2), tool_call("add", n=3)]


def playing(calls):
    """A model that makes these calls, one in each turn, and then answers."""
    return ScriptedEngine(lambda prompt, _: [*calls, "Done"][prompt.count("<turn>a:") - 1])


def started():
    return [int(path.name) for path in Path().glob("pids/*")]


def alive():
    found = []
    for pid in started():
        with suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


def tool_results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def all_results(records):
    completions = [each for record in records for each in record.completions]
    assert [each.error for each in completions] == [None] * len(completions)
    return [tool_results(each.messages) for each in completions]

"""An MCP server on standard input and output that can misbehave. Without the SDK, it starts in a few milliseconds.

It keeps a total, and gives its tools two to a page. Each process, and its child, leaves its id in the folder `pids`.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}}
NAMES = ["add", "pid", "echo", "variable", "die_once", "hang_once", "spawn"]
total = 0


def note_pid(pid):
    Path("pids").mkdir(exist_ok=True)
    Path("pids", str(pid)).touch()


def is_first(event):
    try:
        Path(event).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def text(value):
    return {"result": {"content": [{"type": "text", "text": str(value)}]}}


def call(name, arguments):
    global total
    match name:
        case "add":
            total += arguments["n"]
        case "pid":
            return text(os.getpid())
        case "echo":
            return arguments
        case "variable":
            return text(os.environ.get(arguments["key"], "unset"))
        case "die_once" if is_first("died"):
            print("out of luck", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang_once" if is_first("hung"):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            time.sleep(100)
        case "spawn":
            note_pid(subprocess.Popen(["sleep", "100"], start_new_session=True).pid)
    return text(total)


def answer(method, parameters):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
        return {"result": {"protocolVersion": parameters["protocolVersion"], **about}}
    if method == "tools/list":
        start = int(parameters.get("cursor", 0))
        tools = [{"name": name, "description": "Do.", "inputSchema": PARAMETERS} for name in NAMES[start : start + 2]]
        following = 2 if "--circle" in sys.argv else start + 2
        return {"result": {"tools": tools} | ({"nextCursor": str(following)} if following < len(NAMES) else {})}
    return call(parameters["name"], parameters["arguments"])


if __name__ == "__main__":
    note_pid(os.getpid())
    print("A banner, where only messages belong", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            reply = answer(request["method"], request.get("params") or {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)

"""`untrusted COMMAND...`, by which a check runs the model's code as a tool call is run, out of the check's reach.

This file is run as a script inside the sandbox. `supervisor.py` describes the request.
"""

import json
import os
import resource
import socket
import sys
from pathlib import Path


def main(command: list[str]) -> int:
    if not command:
        sys.exit("usage: untrusted COMMAND [ARGUMENT...]")
    link, far_end = socket.socketpair()
    with far_end, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
        supervisor.connect(str(Path(__file__).with_name("socket")))
        socket.send_fds(supervisor, [b"r"], [0, 1, 2, far_end.fileno()])
    cpu_s, _ = resource.getrlimit(resource.RLIMIT_CPU)
    job = {"command": command, "variables": dict(os.environ), "cpu_s": cpu_s, "cpus": list(os.sched_getaffinity(0))}
    link.sendall(json.dumps(job).encode() + b"\n")
    answer = link.makefile("rb").read()
    return int(answer[1:]) if answer.startswith(b"+") else 126


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

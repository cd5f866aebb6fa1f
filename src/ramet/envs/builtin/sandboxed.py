"""The first thing that runs inside the sandbox: it sets the limits, and then runs the model's program.

Standard input is a length, a JSON header of that length, and then the program's own input. One byte of output says that
all was set up, so that a broken sandbox is not taken for a broken program. Expected outputs never come in here.
"""

import builtins
import json
import os
import resource
import site
import sys
from types import ModuleType
from typing import IO, Any

_MODULES = "bisect collections copy functools heapq io itertools json math operator random re string sys"
_OPENED_MODULES = "bisect collections copy functools heapq itertools math string typing"


def _read(count: int) -> bytes:
    """Unbuffered, so that the rest is still there for the program."""
    data = b""
    while len(data) < count and (more := os.read(0, count - len(data))):
        data += more
    return data


def _unnamed_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("input"), "wb")
    import tempfile  # Slow to import, and the sandbox has no folder for it.

    return tempfile.TemporaryFile()


def _make_input_a_file() -> None:
    """As on a contest's judge, where a program may ask for its size, seek in it, map it or open it by name."""
    with _unnamed_file() as file:
        while chunk := os.read(0, 1 << 20):
            file.write(chunk)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    sys.stdin = os.fdopen(0, encoding="utf-8", closefd=False)


def _namespace(name: str) -> dict[str, Any]:
    """Contest solutions count on the common modules' being imported.

    It is a real module's, since `dataclasses`, `pickle` and `multiprocessing` look a class's module up by its name.
    """
    names: dict[str, Any] = {}
    for module in _OPENED_MODULES.split():
        exec(f"from {module} import *", names)
    names = {key: value for key, value in names.items() if not hasattr(builtins, key)}
    names |= {module: __import__(module) for module in _MODULES.split()}
    program = sys.modules[name] = ModuleType(name)
    vars(program).update(names, __file__="solution.py")
    return vars(program)


def main() -> None:
    job = json.loads(_read(int(_read(12))))
    _make_input_a_file()
    names = _namespace("solution" if job["function"] else "__main__")
    for limit, value in job["limits"].items():
        kind = getattr(resource, limit)
        ceiling = resource.getrlimit(kind)[1]
        value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(kind, (value, value))
    if job["user"] is not None:
        os.fchmod(1, 0o666)  # So that the new user can open /dev/stdout.
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    site.setquit()
    sys.setrecursionlimit(100_000)
    sys.set_int_max_str_digits(0)
    os.write(1, b"+")
    if not job["function"]:
        exec(job["code"], names)
        return

    arguments = [json.loads(line) for line in sys.stdin.read().split("\n") if line.strip()]
    result_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    exec(job["code"], names)
    method = getattr(names["Solution"](), job["function"], None) if "Solution" in names else None
    with result_file:
        json.dump((method or names[job["function"]])(*arguments), result_file)


if __name__ == "__main__":
    main()

"""How a vLLM server is launched: from an interpreter of its own, on loopback."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ramet.engines.vllm.guard import ramet_guard
from ramet.runtime.http.server import LOOPBACK
from ramet.runtime.processes.child import Command
from ramet.runtime.servers.supervisor import Ports, ServerSpec
from ramet.runtime.venvs import Requirements, default_cache


@dataclass(frozen=True, slots=True)
class VllmServer:
    """Without a `venv`, one is built from `package`. An `executor` is how it starts its workers."""

    model: str
    arguments: Sequence[str]
    variables: Mapping[str, str]
    venv: str | None
    package: str
    executor: str | None = None

    @property
    def key(self) -> str | None:
        """With one, it obeys only those who send it."""
        return self.variables.get(ramet_guard.KEY_VARIABLE)

    def entry(self, name: str, gpus: int = 0) -> ServerSpec:
        def command(python: Path, ports: Ports) -> Command:
            own = ["--host", LOOPBACK, "--port", str(ports[name])]
            own += ["--distributed-executor-backend", self.executor] if self.executor else []
            variables = {"VLLM_HOST_IP": LOOPBACK, **self.variables}
            if self.key:
                own += ["--middleware", "ramet_guard.RequireKey"]
                folders = str(Path(ramet_guard.__file__).parent), (os.environ | variables).get("PYTHONPATH")
                variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
            arguments: list[str | Path] = [python.with_name("vllm"), "serve", self.model, *self.arguments, *own]
            return Command(arguments, variables)

        python = Path(self.venv, "bin", "python") if self.venv else _needs(self.package)
        return ServerSpec(name, command, python, gpus=gpus)


def venv_of(package: str) -> Path:
    """Where the venv for a package is built on this machine."""
    return default_cache() / _needs(package).digest


def _needs(package: str) -> Requirements:
    return Requirements(sys.executable, [package])

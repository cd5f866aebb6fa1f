"""Where Gym's files are, and how one of its entries becomes a process."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from yarl import URL

from ramet.errors import ConfigError
from ramet.integrations.gym.entries import KINDS, POLICY, GymConfig, GymEntry
from ramet.integrations.gym.models import HostedModel
from ramet.integrations.gym.settings import KEY, GymSettings
from ramet.runtime import venvs
from ramet.runtime.http.server import LOOPBACK
from ramet.runtime.processes.child import Command, Output
from ramet.runtime.servers.launcher import Fleet, Launcher
from ramet.runtime.servers.ports import PortRange
from ramet.runtime.servers.supervisor import Ports, ServerSpec
from ramet.settings import map_leaves

_GYM_PYTHON = ">=3.13.14,<3.15"
_MAX_VARIABLE_BYTES = 128_000


class Installation:
    """The search roots, of which Gym's own is known only once it is installed."""

    def __init__(self, settings: GymSettings) -> None:
        self._settings = settings
        named = [Path(path) for path in settings.config_paths or () if Path(path).is_absolute()]
        # A file in Gym's layout shows where its root is.
        trees = [next((up.parent for up in path.parents if up.name in KINDS), path.parent) for path in named]
        extra = [Path(root).absolute() for root in os.environ.get("NEMO_GYM_EXTRA_ROOTS", "").split(os.pathsep) if root]
        self.roots = list(dict.fromkeys([*settings.search_dirs, *extra, Path.cwd(), *trees]))
        self.has_gym = settings.venv is not None
        if settings.venv is not None:
            if not (settings.venv / "bin" / "python").exists():
                raise ConfigError.at(f"{KEY}.venv", f"{settings.venv} has no bin/python")
            self.roots += settings.venv.glob("lib/python*/site-packages")

    async def install(self) -> None:
        """Put the package in a venv of its own, for the configs, data and servers that come with it."""
        needs = venvs.Requirements(self._settings.python or _GYM_PYTHON, [self._settings.package])
        cache = Path(str((self._settings.model_extra or {}).get("uv_venv_dir") or venvs.default_cache())).absolute()
        python = await venvs.interpreter_for(needs, cache, Output("nemo_gym"))
        self.roots += python.parents[1].glob("lib/python*/site-packages")
        self.has_gym = True

    def find(self, name: str) -> Path | None:
        return next(((root / name).resolve() for root in self.roots if (root / name).is_file()), None)

    def folder_of(self, entry: GymEntry) -> Path | None:
        folders = (root / entry.kind / entry.implementation for root in self.roots)
        return next((folder for folder in folders if (folder / entry.fields["entrypoint"]).is_file()), None)

    def python_for(self, entry: GymEntry, folder: Path) -> Path | venvs.Requirements:
        settings = self._settings
        if settings.venv is not None:
            return settings.venv / "bin" / "python"
        needs = venvs.needs_of(folder, settings.python)
        if needs is None:
            if b"nemo_gym" in (folder / entry.fields["entrypoint"]).read_bytes():
                return venvs.Requirements(settings.python or _GYM_PYTHON, [settings.package])
            return venvs.Requirements(settings.python, []) if settings.python else Path(sys.executable)
        if "../.." not in "".join([*needs.requirements, needs.fingerprint]):
            return needs
        python = needs.python if needs.python != sys.executable else _GYM_PYTHON
        if (folder.parents[1] / "nemo_gym").is_dir() and (folder.parents[1] / "pyproject.toml").is_file():
            return replace(needs, python=python)
        # The package takes the place of the checkout that the server refers to.
        listed = (venvs.needs_of(folder, editable=False) or needs).requirements
        others = [line for line in listed if not re.search(r"\.\./\.\.|^nemo[-_]gym\b", line)]
        return replace(needs, python=python, requirements=[settings.package, *others])

    def server(
        self, entry: GymEntry, config: GymConfig, known: dict[str, str], model: HostedModel | None
    ) -> ServerSpec:
        """`known` has the URLs of the entries that are not launched, `policy_model` among them."""
        folder = self.folder_of(entry)
        assert folder is not None

        def command(python: Path, ports: Ports) -> Command:
            addresses = {name: (LOOPBACK, port) for name, port in ports.items()}
            addresses |= {name: (str(URL(url).host), URL(url).port or 80) for name, url in known.items()}
            fields = ({"api_key": "unused"} | entry.fields | {"base_url": model.urls(ports)}) if model else entry.fields
            variables = {
                "NEMO_GYM_CONFIG_PATH": entry.name,
                "NEMO_GYM_CONFIG_DICT": _config_for(replace(entry, fields=fields), config, addresses),
                "NEMO_GYM_EXTRA_ROOTS": os.pathsep.join(
                    str(root) for root in self.roots if root.name != "site-packages"
                ),
                "PYTHONPATH": os.pathsep.join([str(folder), *_importable(folder.parents[1])]),
            }
            return Command([python, entry.fields["entrypoint"]], variables, folder)

        return ServerSpec(entry.name, command, self.python_for(entry, folder), entry.fields.get("port"))


def launcher_for(variables: Mapping[str, Any], log_dir: Path, fleet: Fleet) -> Launcher:
    """One that honours the top-level keys of a Gym config."""
    try:
        low = int(variables.get("port_range_low", PortRange().low))
        high = int(variables.get("port_range_high", PortRange().high))
        ports = PortRange(max(low, 1), min(high, 65535), set(map(int, variables.get("disallowed_ports") or ())))
        timeout_s = float(variables.get("server_spinup_timeout_seconds") or 600)
    except (TypeError, ValueError) as error:
        raise ConfigError.at(KEY, f"its ports and its start-up timeout should be numbers ({error})") from error
    venv_dir = Path(variables.get("uv_venv_dir") or venvs.default_cache()).absolute()
    return Launcher(log_dir, ports, venv_dir, timeout_s, fleet)


def log_dir_of(variables: Mapping[str, Any], default: Path) -> Path:
    return Path(str(variables.get("nemo_gym_log_dir") or default)).absolute()


def _importable(root: Path) -> list[str]:
    """A server's own venv has Gym's packages too, and must not be shown those of another."""
    return [] if root.name == "site-packages" else [str(root)]


def _config_for(entry: GymEntry, config: GymConfig, addresses: dict[str, tuple[str, int]]) -> str:
    """A server is told its own fields, but only the address of every other entry."""
    # The head server is validated, but never contacted.
    head = {"host": addresses[POLICY][0], "port": addresses[POLICY][1]}
    cache = venvs.default_cache().parent / "gym"
    tree: dict[str, Any] = {"port_range_low": 20000, "port_range_high": 32767}
    tree |= {"cache_dir": str(cache / "cache"), "results_dir": str(cache / "results")}
    tree |= config.variables | {"dry_run": False, "head_server": head}
    for name in config.entries.keys() & addresses.keys():
        other = config.entries[name]
        fields = entry.fields if name == entry.name else {"entrypoint": other.fields["entrypoint"]}
        tree |= other.as_tree(**fields | {"host": addresses[name][0], "port": addresses[name][1]})
    # Escaped, because the server interpolates the text again.
    text = yaml.safe_dump(map_leaves(tree, lambda leaf: leaf.replace("${", r"\${") if isinstance(leaf, str) else leaf))
    if len(text.encode()) > _MAX_VARIABLE_BYTES:
        raise ConfigError.at(f"{KEY}.{entry.name}", "its config is larger than the 128 kB that a variable can hold")
    return text

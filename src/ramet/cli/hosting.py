"""Starts the gateway and the servers that a run's environments need, if they need any."""

import logging
import os
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from ramet.cli.inputs import Inputs
from ramet.encoding import dumps
from ramet.envs.services import Hosted, Services
from ramet.errors import ConfigError
from ramet.fleet.launcher import Launcher, Server
from ramet.fleet.ports import PortRange
from ramet.fleet.venvs import default_cache
from ramet.gateway.server import Gateway
from ramet.loop.run_folder import replace_file
from ramet.serving.head import instance
from ramet.settings import secrets_in
from ramet.web.server import LOOPBACK

logger = logging.getLogger(__name__)

SERVERS_FILE = "servers.json"


async def host(inputs: Inputs, folder: Path, stack: AsyncExitStack, *, ordered: bool) -> None:
    """`folder` lists the servers for as long as they run."""
    candidates = (*inputs.environments.values(), inputs.gym, *(each.package for each in inputs.vf.values()))
    hosted = [each for each in candidates if isinstance(each, Hosted)]
    if not hosted:
        return
    gateway = Gateway(stranger=inputs.gym.strangers.caller if inputs.gym else None)
    settings = inputs.config.gateway
    local = settings.host == LOOPBACK
    url = await stack.enter_async_context(gateway.serving(LOOPBACK, (local and settings.port) or 0))
    if not local:
        outside = await stack.enter_async_context(gateway.serving(settings.host, settings.port or 0))
        logger.info("The gateway also listens on %s.", outside)

    entries = [entry for each in hosted for entry in each.entries(url)]
    if entries:
        logger.info("Starting %s.", ", ".join(entry.name for entry in entries))
    servers = await stack.enter_async_context(_launcher(inputs, folder / "logs").running(entries))
    services = Services(gateway, url, {name: server.url for name, server in servers.items()}, ordered, inputs.fleet)
    for each in hosted:
        await each.connect(services)

    kinds = {name: entry.kind for name, entry in inputs.gym.config.entries.items()} if inputs.gym else {}
    listed = {"": instance("gateway", "gateway", url, os.getpid())}

    def list_server(*started: Server) -> None:
        listed.update({s.name: instance(s.name, kinds.get(s.name, "environment"), s.url, s.pid) for s in started})
        with suppress(OSError):
            replace_file(folder / SERVERS_FILE, dumps(list(listed.values())))

    list_server(*servers.values())
    inputs.fleet.on_restart = list_server
    stack.callback((folder / SERVERS_FILE).unlink, missing_ok=True)


def _launcher(inputs: Inputs, log_dir: Path) -> Launcher:
    """Gym's keys for ports and venvs hold for every server of the run."""
    gym = inputs.gym.config.variables if inputs.gym else {}
    entries = [entry.fields for entry in inputs.gym.config.entries.values()] if inputs.gym else []
    try:
        low, high = int(gym.get("port_range_low", PortRange().low)), int(gym.get("port_range_high", PortRange().high))
        ports = PortRange(max(low, 1), min(high, 65535), set(map(int, gym.get("disallowed_ports") or ())))
        timeout_s = float(gym.get("server_spinup_timeout_seconds") or 600)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"env.nemo_gym: its ports and its start-up timeout should be numbers ({error})") from error
    venv_dir = Path(gym.get("uv_venv_dir") or default_cache()).absolute()
    return Launcher(
        log_dir, ports, venv_dir, timeout_s, secrets_in([gym, entries, inputs.config.model_dump()]), inputs.fleet
    )

"""Starts the gateway, the servers and the shards that a run's environments need, if they need any."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from ramet.errors import RunError
from ramet.gateway.server import Gateway
from ramet.gateway.services import Hosted, Services
from ramet.integrations.gym.agent import UnrecordedCallers
from ramet.integrations.gym.launching import launcher_for, log_dir_of
from ramet.integrations.gym.serving.head import instance
from ramet.integrations.shards import launch as instances
from ramet.redaction import masked_settings
from ramet.runtime.coroutines import all_of
from ramet.runtime.encoding import dumps
from ramet.runtime.files import replace_file
from ramet.runtime.http.server import LOOPBACK
from ramet.runtime.servers.launcher import Server
from ramet.session.inputs import Inputs

logger = logging.getLogger(__name__)

SERVERS_FILE = "servers.json"


async def host(inputs: Inputs, folder: Path, stack: AsyncExitStack, *, ordered: bool) -> None:
    """`folder` lists the servers for as long as they run."""
    sharded = inputs.shards.routes if inputs.shards else {}
    packages = [each.package for name, each in inputs.vf.items() if name not in sharded]
    await all_of(each.package.close() for name, each in inputs.vf.items() if name in sharded)  # Instances load theirs.
    hosted = [each for each in (*inputs.environments.values(), inputs.gym, *packages) if isinstance(each, Hosted)]
    if not hosted and not sharded:
        return
    unrecorded = inputs.gym.unrecorded if inputs.gym else UnrecordedCallers()
    gateway = Gateway(unrecorded=unrecorded.caller if inputs.gyms else None)
    url = await _open_gateway(gateway, inputs, stack)
    entries = [entry for each in hosted for entry in each.entries(url)]
    if entries:
        logger.info("Starting %s.", ", ".join(entry.name for entry in entries))
    # Gym's keys for ports and venvs hold for every server of the run.
    variables = inputs.gym.config.variables if inputs.gym else {}
    launcher = launcher_for(variables, log_dir_of(variables, folder / "logs"), inputs.fleet)
    servers = await stack.enter_async_context(launcher.running(entries))
    services = Services(gateway, url, {name: server.url for name, server in servers.items()}, ordered, inputs.fleet)
    for each in hosted:
        await each.connect(services)

    def list_servers(*restarted: Server) -> None:
        servers.update({server.name: server for server in restarted})
        with suppress(RunError):
            replace_file(folder / SERVERS_FILE, dumps(masked_settings(list(_listing(inputs, url, servers)))))

    stack.callback((folder / SERVERS_FILE).unlink, missing_ok=True)
    inputs.fleet.on_restart = list_servers
    if inputs.shards and inputs.cluster:
        inputs.cluster.on_change = list_servers
        members = {name: each.members for name, each in inputs.vf.items()}
        site = instances.Site(inputs.config, members, gateway, unrecorded, folder / "logs", ordered)
        await instances.start(inputs.shards, inputs.cluster, site, stack)
    list_servers()


async def _open_gateway(gateway: Gateway, inputs: Inputs, stack: AsyncExitStack) -> str:
    settings = inputs.config.gateway
    local = settings.host == LOOPBACK
    url = await stack.enter_async_context(gateway.serving(LOOPBACK, (local and settings.port) or 0))
    if not local:
        outside = await stack.enter_async_context(gateway.serving(settings.host, settings.port or 0))
        logger.info("The gateway also listens on %s.", outside)
    return url


def _listing(inputs: Inputs, gateway_url: str, servers: Mapping[str, Server]) -> Iterator[dict[str, Any]]:
    kinds = {name: entry.kind for gym in inputs.gyms for name, entry in gym.config.entries.items()}
    yield instance("gateway", "gateway", gateway_url, os.getpid())
    for name, server in servers.items():
        yield instance(name, kinds.get(name, "environment"), server.url, server.pid)
    for label, each in inputs.cluster.instances.items() if inputs.cluster else ():
        report = each.report
        where = {"shard": label, "node": report and f"{report.address} {report.node:.8}"}
        if report is None or not each.started:
            yield instance("-", "instance", "", None) | where | {"up": False}
            continue
        for name, (url, pid) in report.servers.items():
            yield instance(name, kinds.get(name, "environment"), url, pid) | where | {"up": name not in report.down}

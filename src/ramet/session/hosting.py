"""Starts the gateway and the servers that a session's environments need, if they need any."""

import logging
import os
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from ramet.errors import RunError
from ramet.gateway.server import Gateway
from ramet.gateway.services import Services
from ramet.gateway.settings import GatewaySettings
from ramet.integrations.gym.serving.head import instance
from ramet.redaction import masked_settings
from ramet.runtime.encoding import dumps
from ramet.runtime.files import replace_file
from ramet.runtime.http.server import LOOPBACK
from ramet.runtime.servers.launcher import Launcher, Server
from ramet.session.session import Session

logger = logging.getLogger(__name__)

SERVERS_FILE = "servers.json"


async def start_servers(session: Session, folder: Path, stack: AsyncExitStack, *, ordered: bool) -> None:
    """`folder` gets their logs, and lists them for as long as they run."""
    provider, fleet = session.provider, session.fleet
    if not provider.needs_gateway:
        return
    gateway = Gateway(unrecorded=provider.unrecorded_caller)
    url = await _serve_gateway(gateway, session.config.gateway, stack)
    specs = provider.servers(url)
    if specs:
        logger.info("Starting %s.", ", ".join(spec.name for spec in specs))
    launcher = provider.configure(Launcher(folder / "logs", fleet=fleet))
    servers = await stack.enter_async_context(launcher.running(specs))

    def list_servers(*restarted: Server) -> None:
        servers.update({server.name: server for server in restarted})
        listing = [instance("gateway", "gateway", url, os.getpid())]
        for name, server in servers.items():
            listing.append(instance(name, provider.server_kinds.get(name, "environment"), server.url, server.pid))
        with suppress(RunError):
            replace_file(folder / SERVERS_FILE, dumps(masked_settings([*listing, *provider.remote_servers()])))

    stack.callback((folder / SERVERS_FILE).unlink, missing_ok=True)
    fleet.on_restart = fleet.on_change = list_servers
    stack.push_async_callback(session.close_provider)  # Before the gateway and the servers that it calls are stopped.
    urls = {name: server.url for name, server in servers.items()}
    await provider.connect(Services(gateway, url, urls, ordered, fleet, folder / "logs"))
    list_servers()


async def _serve_gateway(gateway: Gateway, settings: GatewaySettings, stack: AsyncExitStack) -> str:
    """Its URL on loopback, where it always listens."""
    if settings.host == LOOPBACK:
        return await stack.enter_async_context(gateway.serving(LOOPBACK, settings.port or 0))
    url = await stack.enter_async_context(gateway.serving(LOOPBACK, 0))
    outside = await stack.enter_async_context(gateway.serving(settings.host, settings.port or 0))
    logger.info("The gateway also listens on %s.", outside)
    return url

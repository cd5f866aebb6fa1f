"""Gym's head server, by which its clients find the others. It publishes addresses and nothing else of the config."""

import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import yaml
from aiohttp import web
from yarl import URL

from ramet.integrations.gym.entries import AGENTS, RELAYS, RESOURCES
from ramet.runtime.http.server import reply, serving


def instance(name: str, kind: str, url: str, pid: int | None, **fields: Any) -> dict[str, Any]:
    """A line of `/server_instances`. `fields` go into the published config."""
    return {
        "process_name": name,
        "config_path": name,
        "server_type": kind,
        "name": "ramet",
        "dir_path": None,
        "entrypoint": "app.py",
        "host": URL(url).host,
        "port": URL(url).port,
        "url": url,
        "pid": pid,
        "start_time": time.time(),
        "status": None,
        "uptime_seconds": None,
        "fields": fields,
    }


def head_server(instances: Sequence[dict[str, Any]], host: str, port: int) -> AbstractAsyncContextManager[str]:
    async def listing(request: web.Request) -> web.Response:
        seen = (_as_seen(each, request) for each in instances)
        return reply([{key: value for key, value in each.items() if key != "fields"} for each in seen])

    async def config(request: web.Request) -> web.Response:
        tree: dict[str, Any] = {"head_server": {"host": request.url.host, "port": request.url.port}, "dry_run": False}
        for each in instances:
            name = each["process_name"]
            kind = each["server_type"]
            address = {key: _as_seen(each, request)[key] for key in ("entrypoint", "host", "port")}
            domain = {"domain": "other"} if kind == RESOURCES else {}
            tree[name] = {kind: {"ramet": address | domain | each["fields"]}}
            if kind == AGENTS:
                # Gym's collector reaches an agent through such a relay, whose routes the agent has itself.
                relay = address | {"agent_server": {"type": AGENTS, "name": name}}
                tree[f"{name}_environment_server"] = {RELAYS: {"legacy_agent": relay}}
        return reply(yaml.safe_dump(tree, sort_keys=False))

    return serving([web.get("/server_instances", listing), web.get("/global_config_dict_yaml", config)], host, port)


def _as_seen(instance: dict[str, Any], request: web.Request) -> dict[str, Any]:
    """A server on every interface is at whichever address the caller has reached this one."""
    if instance["host"] not in ("0.0.0.0", "::"):
        return instance
    return instance | {"host": request.url.host, "url": str(URL(instance["url"]).with_host(request.url.host or ""))}

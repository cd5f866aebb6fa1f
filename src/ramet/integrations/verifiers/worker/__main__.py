"""Loads an environment, describes it if it is given a folder, and serves it."""

import asyncio
import json
import os
import random
import socket
import sys
import traceback
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from datetime import date, time
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any

import aiohttp
from aiohttp import web

from ramet.errors import ConfigError, describe
from ramet.integrations.verifiers.worker import files
from ramet.integrations.verifiers.worker.base import Adapter, Rollout, WorkerGroup, WorkerJob, failed
from ramet.integrations.verifiers.worker.loading import load
from ramet.runtime.coroutines import stop_signal
from ramet.runtime.files import replace_file
from ramet.runtime.http.listener import bind, is_from_web_page, listening
from ramet.runtime.processes.jobs import run_job

_LOOPBACK = "127.0.0.1"
_MAX_BODY_BYTES = 256 << 20


def main(given: dict[str, Any]) -> None:
    # The library is told this address as it loads, which may be before the launcher has chosen a port.
    with socket.socket() as own:
        own.bind((_LOOPBACK, 0))
        own_url = f"http://{_LOOPBACK}:{own.getsockname()[1]}"
        job = WorkerJob(given["name"], given["tokenizer"], given["settings"], own_url)
        _seed(0)
        if "folder" in given:
            folder = Path(given["folder"])
            adapter = _described(job, folder)
            place = _once_written(folder / files.PLACE)
        else:
            adapter = load(job)
            place = os.environ.pop(files.PLACE_VARIABLE)
        _seed(None)
        asyncio.run(_serve(adapter, own, *json.loads(place)))


def _described(job: WorkerJob, folder: Path) -> Adapter:
    try:
        adapter = load(job)
        members = _describe(adapter, folder)
    except (Exception, SystemExit) as error:
        replace_file(folder / files.ERROR, json.dumps(_explained(error)).encode())
        sys.exit(2)
    replace_file(folder / files.MEMBERS, json.dumps(members).encode())
    return adapter


def _once_written(path: Path) -> str:
    while not path.exists():
        sleep(files.POLL_PERIOD_S)
    return path.read_text(encoding="utf-8")


def _seed(seed: int | None) -> None:
    """Rows that an environment draws at random as it loads are then the same in every process."""
    random.seed(seed)
    with suppress(ImportError):
        import numpy

        numpy.random.seed(seed)


def _explained(error: BaseException) -> str:
    if isinstance(error, ConfigError):
        return str(error)
    while error.__cause__ is not None:  # The library wraps the cause in advice that is often wrong.
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    return f"loading it failed with {describe(error)}" + "".join(f" ({f.filename}:{f.lineno})" for f in frames[-1:])


def _describe(adapter: Adapter, folder: Path) -> dict[str, Any]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for split in ("train", "eval"):
        with files.rows_file(folder, split).open("w", encoding="utf-8") as file:
            for number, (member, row) in enumerate(adapter.rows(split)):
                if member not in adapter.members:
                    raise ConfigError(f"{split} row {number} is for {member}, but there are {list(adapter.members)}")
                file.write(json.dumps(row | {"task_source": member}, default=partial(_as_json, row)) + "\n")
                counts[member][split] += 1
    return {name: fields | {"rows": counts[name]} for name, fields in adapter.members.items()}


def _as_json(row: dict[str, Any], value: object) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    column = next((name for name, cell in row.items() if repr(value) in repr(cell)), "?")
    raise ConfigError(f"the column {column!r} holds a {type(value).__name__}, and rows can hold only JSON and dates")


async def _serve(adapter: Adapter, own: socket.socket, port: int, gateway_url: str) -> None:
    stopped = stop_signal()  # In place of the handlers that a classic environment installs.
    async with AsyncExitStack() as stack:
        # Below the gateway's own limit on idle connections.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
        http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        await stack.enter_async_context(http)

        async def run_group(request: web.Request) -> web.Response:
            body = await request.json()
            rollouts = [Rollout(gateway_url, http, each, ordered=body["ordered"]) for each in body["rollouts"]]
            try:
                results = await adapter.run(WorkerGroup(body["member"], body["row"], body["messages"], rollouts))
            except Exception as error:
                results = [failed(error)] * len(rollouts)
            await asyncio.gather(*(each.closing for each in rollouts if each.closing), return_exceptions=True)
            answer = {"results": results, "together": adapter.members[body["member"]]["together"]}
            return web.json_response(text=json.dumps(answer, default=str))

        app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[_not_from_browsers])
        routes = await stack.enter_async_context(adapter.serving(http, gateway_url))
        app.add_routes([web.post("/run_group", run_group), *routes])
        async with listening(app, own, stack.enter_context(bind(_LOOPBACK, port))):
            await stopped.wait()


@web.middleware
async def _not_from_browsers(request: web.Request, handler: Any) -> Any:
    if is_from_web_page(request):
        raise web.HTTPForbidden(text="requests from web pages are refused")
    return await handler(request)


if __name__ == "__main__":
    run_job(main)

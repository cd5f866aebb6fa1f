"""Loads an environment, and then describes it or serves it."""

import asyncio
import json
import logging
import os
import random
import signal
import sys
import traceback
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from datetime import date, time
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from ramet.envs.vf.worker.base import Adapter, Group, Job, Rollout, failed
from ramet.envs.vf.worker.loading import load
from ramet.errors import ConfigError, describe

_MAX_BODY_BYTES = 256 << 20


def main() -> None:
    job = Job(**json.loads(os.environ.pop("RAMET_ENVIRONMENT")))
    logging.basicConfig(format="%(levelname)s %(message)s")
    _seed(0)
    if job.folder is None:
        adapter = load(job)
        _seed(None)
        asyncio.run(_serve(job, adapter))
        return
    try:
        description: dict[str, Any] = {"members": _describe(load(job), Path(job.folder))}
    except (Exception, SystemExit) as error:
        description = {"error": _explained(error)}
    Path(job.folder, "description.json").write_text(json.dumps(description), encoding="utf-8")


def _seed(seed: int | None) -> None:
    """Rows that an environment draws at random as it loads are then the same in every process."""
    random.seed(seed)
    try:
        import numpy
    except ImportError:
        return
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
        with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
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


async def _serve(job: Job, adapter: Adapter) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):  # In place of the handlers that a classic environment installs.
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with AsyncExitStack() as stack:
        # Below the gateway's own limit on idle connections.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
        http = await stack.enter_async_context(
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        )

        async def run_group(request: web.Request) -> web.Response:
            body = await request.json()
            rollouts = [Rollout(job, http, rollout, ordered=body["ordered"]) for rollout in body["rollouts"]]
            try:
                results = await adapter.run(Group(body["member"], body["row"], body["messages"], rollouts))
            except Exception as error:
                results = [failed(error)] * len(rollouts)
            await asyncio.gather(*(each.closing for each in rollouts if each.closing), return_exceptions=True)
            answer = {"results": results, "together": adapter.members[body["member"]]["together"]}
            return web.json_response(text=json.dumps(answer, default=str))

        app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[_not_from_browsers])
        app.add_routes([web.post("/run_group", run_group), *await stack.enter_async_context(adapter.serving(http))])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.2)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", job.port, backlog=4096).start()
        await stopped.wait()


@web.middleware
async def _not_from_browsers(request: web.Request, handler: Any) -> Any:
    if "Origin" in request.headers:
        raise web.HTTPForbidden(text="requests from web pages are refused")
    return await handler(request)


if __name__ == "__main__":
    try:
        main()
    except ConfigError as problem:
        print(f"error: {problem}", file=sys.stderr)
        sys.exit(2)

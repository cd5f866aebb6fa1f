"""The `main` of a process that `ray_job` has started. It answers the run's calls until it is told to stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import ray
from aiohttp import web

from ramet.runtime.coroutines import stop_signal
from ramet.runtime.http.server import body_of, reply, serving
from ramet.runtime.ray.job import READY

NODE_ID_LABEL = "ray.io/node-id"

Calls: TypeAlias = Mapping[str, Callable[..., Awaitable[Any]]]
"""The handler of each path. It takes the fields of a request's body as keywords, and returns the reply's body."""


def drive(job: Mapping[str, Any], calls: Calls, close: Callable[[], None], **options: Any) -> None:
    """`job` is the process's `given_job`, and `options` go to `ray.init`. `close` runs once no call does any more."""
    if not job["address"]:  # A cluster of its own is kept small.
        options |= {"include_dashboard": False, "object_store_memory": 100 << 20}
    ray.init(address=job["address"] or "local", logging_level=logging.WARNING, **options)
    try:
        asyncio.run(_serve({"/address": _address, **calls}, job["token"]))
    finally:
        try:
            close()
        finally:
            ray.shutdown()


async def _serve(calls: Calls, token: str) -> None:
    async def answer(path: str, request: web.Request) -> web.Response:
        return reply(await calls[path](**await body_of(request)))

    stopped = stop_signal()
    async with serving([web.post(path, partial(answer, path)) for path in calls], token=token) as url:
        print(f"{READY}{url}", flush=True)
        await stopped.wait()


async def _address() -> str:
    return str(ray.util.get_node_ip_address())

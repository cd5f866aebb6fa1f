"""The `main` of a process that `ray_job` has started. It answers the run's calls until it is told to stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Protocol

import ray
from aiohttp import web

from ramet.runtime.coroutines import stop_signal
from ramet.runtime.http.server import body_of, reply, serving
from ramet.runtime.ray.job import READY

NODE_ID_LABEL = "ray.io/node-id"


class Driver(Protocol):
    @property
    def calls(self) -> Mapping[str, Callable[..., Awaitable[Any]]]:
        """By their paths. Each takes the fields of a request's body as keywords, and returns the reply's body."""

    def close(self) -> None:
        """Free what it holds on the cluster. No call is running by then."""


def drive(driver: Driver, job: Mapping[str, Any], **options: Any) -> None:
    """`job` is the process's `given_job`, and `options` go to `ray.init`. A cluster of its own is kept small."""
    if not job["address"]:
        options |= {"include_dashboard": False, "object_store_memory": 100 << 20}
    ray.init(address=job["address"] or "local", logging_level=logging.WARNING, **options)
    try:
        asyncio.run(_serve({"/address": _address, **driver.calls}, job["token"]))
    finally:
        try:
            driver.close()
        finally:
            ray.shutdown()


async def _serve(calls: Mapping[str, Callable[..., Awaitable[Any]]], token: str) -> None:
    async def answer(path: str, request: web.Request) -> web.Response:
        return reply(await calls[path](**await body_of(request)))

    stopped = stop_signal()
    async with serving([web.post(path, partial(answer, path)) for path in calls], token=token) as url:
        print(f"{READY}{url}", flush=True)
        await stopped.wait()


async def _address() -> str:
    return str(ray.util.get_node_ip_address())

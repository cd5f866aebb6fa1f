"""A counter that fails on purpose. Like Gym's own, it takes a session that it does not know for a new one."""

import asyncio
import os
import random
import uuid
from collections import defaultdict
from pathlib import Path

from aiohttp import web
from gym_style import fields, serve

FOLDER = Path(fields()["folder"])
counts = defaultdict(int)

with (FOLDER / "lives").open("a") as lives:
    lives.write(f"{os.getpid()}\n")
chance = random.Random(len((FOLDER / "lives").read_text().splitlines()))


def unsteady(handler, faults):
    async def handle(request):
        response = await handler(request)  # The effect comes first, so a call that is repeated would show.
        fault = chance.choice(faults) if chance.random() < fields().get("fault_rate", 0) else None
        if fault == "die" and chance.random() < 0.15:
            os._exit(9)
        await asyncio.sleep({"hang": 999, "slow": 0.2}.get(fault, 0))
        if fault == "garbage":
            return web.Response(text='{"reward": 1')
        return web.Response(status=fault) if isinstance(fault, int) else response

    return handle


async def seed_session(request):
    response, session = web.json_response({}), uuid.uuid4().hex
    counts[session] = (await request.json())["initial_count"]
    response.set_cookie("session", session)
    return response


async def increment_counter(request):
    count = (await request.json()).get("count")
    counts[request.cookies["session"]] += count if isinstance(count, int) else 0
    return web.Response(text='{"success":true}')


async def verify(request):
    count = counts.pop(request.cookies["session"], 0)
    return web.json_response({"reward": float(count == (await request.json())["expected_count"]), "count": count})


ANYWHERE = ["die", "hang", "slow", 429, 503]
serve(
    seed_session=unsteady(seed_session, [*ANYWHERE, 500, "garbage"]),
    increment_counter=unsteady(increment_counter, ANYWHERE),
    verify=unsteady(verify, [*ANYWHERE, 500, "garbage"]),
)

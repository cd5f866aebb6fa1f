"""Many instances in one process, for `replicas.py`. Each line of the standard input starts one.

They report and take groups as real ones do. An episode is one model call through the gateway, and then a wait. At the
end it prints the most episodes that it has had at once.
"""

import asyncio
import json
import random
import sys
from collections import Counter

from aiohttp import web

from ramet.integrations.shards.instance import REPORT_PERIOD_S, Report
from ramet.integrations.shards.instance_main import RUN_TOKEN_VARIABLE, RUN_VARIABLE
from ramet.runtime.http.client import Client, raise_file_limit
from ramet.runtime.http.server import body_of, reply, serving

EPISODE_S = float(sys.argv[1])

episodes = Counter()


async def instance(url: str, token: str) -> None:
    run = Client(url, "the run", token=token)
    gateway = Client((await run.get("/job")).json()["gateway_url"], "the gateway", token=token)

    async def episode(rollout: str, messages: list) -> dict:
        (await gateway.post(f"/rollouts/{rollout}/call", {"messages": messages})).json()
        return {"error": None, "score": {"reward": 1}}

    async def run_group(request: web.Request) -> web.Response:
        body = await body_of(request)
        episodes["now"] += len(body["rollouts"])
        episodes["most"] = max(episodes["most"], episodes["now"])
        results = await asyncio.gather(*(episode(rollout, body["messages"]) for rollout in body["rollouts"]))
        await asyncio.sleep(EPISODE_S * random.uniform(0.5, 1.5))
        episodes["now"] -= len(body["rollouts"])
        return reply({"results": results, "together": False})

    try:
        async with serving([web.post("/run_group", run_group)], token=token) as own:
            while True:
                await run.post("/report", Report("simulated", "127.0.0.1", {"main": (own, 0)}, [], 0, []))
                await asyncio.sleep(REPORT_PERIOD_S)
    finally:
        await asyncio.gather(run.close(), gateway.close())


async def main() -> None:
    raise_file_limit()
    running = []
    while line := await asyncio.to_thread(sys.stdin.readline):
        variables = json.loads(line)
        running.append(asyncio.create_task(instance(variables[RUN_VARIABLE], variables[RUN_TOKEN_VARIABLE])))
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)
    print(episodes["most"])


if __name__ == "__main__":
    asyncio.run(main())

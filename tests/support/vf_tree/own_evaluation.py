"""The library's own evaluation, without Ramet: `own_evaluation.py URL JOBS` prints each job's reward and metrics.

A job has an environment's `name` and `config`, a `row`, and a `model` by which the endpoint knows its replies.
"""

import asyncio
import json
import sys
from itertools import groupby
from pathlib import Path

import verifiers


async def classic(url, name, config, jobs):
    environment = verifiers.load_environment(name, **config)
    client = verifiers.ClientConfig(api_base_url=url, api_key_var="NO_KEY", max_retries=0)
    for job in jobs:
        (output,) = (await environment.generate([job["row"]], client, job["model"]))["outputs"]
        yield output["reward"], output["metrics"]


async def v1(url, name, config, jobs):
    import verifiers.v1 as vf

    local = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    values = {"taskset": {"id": name}} | config
    roles = [role for role, value in vf.resolve_env_config(dict(values)) if isinstance(value, vf.AgentConfig)]
    environment = vf.load_environment(vf.resolve_env_config(values | {role: dict(local) for role in roles}))
    async with environment.serving():
        for job in jobs:
            task = next(task for task in environment.taskset if task.data.idx == job["row"]["idx"])
            context = vf.ModelContext(job["model"], vf.EvalClientConfig(base_url=url, api_key_var="NO_KEY"))
            episode = await environment.run_slot(*environment.slots(task), context)
            assert episode.ok, [episode.errors, episode.traces[0].errors]
            yield episode.traces[0].reward, episode.traces[0].metrics


async def main(url, jobs):
    evaluate = v1 if verifiers.__version__ >= "0.4" else classic
    parts = groupby(jobs, lambda job: (job["name"], job["config"]))
    print(json.dumps([result for key, part in parts async for result in evaluate(url, *key, list(part))]))


asyncio.run(main(sys.argv[1], json.loads(Path(sys.argv[2]).read_text())))

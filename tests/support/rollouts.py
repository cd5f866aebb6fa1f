"""A rollout manager with one environment."""

import asyncio

from ramet.engines.settings import GenerationSettings
from ramet.records import Prompt, Sampling, Task
from ramet.rollout.chat import ChatFormat
from ramet.rollout.episode import Route
from ramet.rollout.gate import Gate
from ramet.rollout.manager import RolloutManager
from support.engines import ScriptedEngine
from support.models import CONTEXT, tiny_tokenizer


def task(text="Hello", group_id="group", **row):
    return Task(group_id, "main", Prompt(({"role": "user", "content": text},)), {"prompt": text, **row})


def manager_for(environment, engine=None, *, context=CONTEXT, timeout_s=20.0, patience=20.0, seed=0, **generation):
    chat = ChatFormat(tiny_tokenizer(), templated=True)
    route = Route(environment, chat, GenerationSettings(**generation), context, timeout_s)
    return RolloutManager({"main": route}, Gate(engine or ScriptedEngine(), patience), seed)


def run(manager, one_task=None, count=4):
    return asyncio.run(manager.run(one_task or task(), count, Sampling()))


def stream(manager, tasks, count=4):
    async def collect():
        return [record async for record in manager.stream(tasks, count, Sampling())]

    return asyncio.run(collect())

"""A rollout manager with one environment."""

import asyncio
import json

from ramet.chat.format import ChatFormat
from ramet.engines.barrier import BatchBarrier
from ramet.engines.settings import GenerationSettings
from ramet.engines.token_model import TokenModel
from ramet.envs.base import Environment
from ramet.envs.class_runner import ClassRunner
from ramet.records import Prompt, Sampling, Task
from ramet.rollout.episode import Route
from ramet.rollout.manager import RolloutManager
from ramet.rollout.retries import Retries
from ramet.rollout.settings import FailureSettings
from ramet.runtime.coroutines import as_finished
from support.engines import ScriptedEngine
from support.models import CONTEXT, TEMPLATE, tiny_tokenizer


def task(text="Hello", group_id="group", **row):
    return Task(group_id, "main", Prompt(({"role": "user", "content": text},)), {"prompt": text, **row})


def model_for(engine=None, *, tokenizer=None, context=CONTEXT, batch_wait_s=20.0, **generation):
    tokenizer = tokenizer or tiny_tokenizer()
    barrier, chat = BatchBarrier(engine or ScriptedEngine(), batch_wait_s), ChatFormat(tokenizer, templated=True)
    return TokenModel(barrier, chat, GenerationSettings(**generation), context, len(tokenizer))


def manager_for(environment, engine=None, *, timeout_s=20.0, max_turns=8, seed=0, **model):
    if isinstance(environment, Environment):
        environment = ClassRunner(environment)
    return RolloutManager(
        {"main": Route(environment, model_for(engine, **model), max_turns, timeout_s)},
        seed,
        retries=Retries(FailureSettings(backoff_base_s=0), batch_wait_s=20),
    )


def run(manager, one_task=None, count=4):
    return asyncio.run(manager.run(one_task or task(), count, Sampling()))


def stream(manager, tasks, count=4):
    async def collect():
        return [
            record async for record in as_finished((manager.run(each, count, Sampling()) for each in tasks), len(tasks))
        ]

    return asyncio.run(collect())


def play(environment, *replies, one_task=None, template=TEMPLATE, tokenizer=None, **options):
    """One rollout in which the model gives these replies, the last of them for good."""
    tokenizer = tokenizer or tiny_tokenizer(template)
    engine = ScriptedEngine(lambda _, call: replies[min(call, len(replies) - 1)], tokenizer)
    manager = manager_for(environment, engine, **{"tokenizer": tokenizer, "context": 4000, **options})
    (completion,) = run(manager, one_task, count=1).completions
    return completion


def tool_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}</tool_call>"

"""A model entry of a Gym config that Ramet serves itself, from its local engine or in front of vLLM's."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

from ramet.chat.messages import mapping_of, text_of
from ramet.engines.base import ChatModel
from ramet.engines.endpoint.client import Endpoint
from ramet.engines.settings import GenerationSettings
from ramet.gateway.callers import Caller, UnrecordedCaller
from ramet.gateway.server import Gateway
from ramet.records import Message, Prompt, Reply, Sampling
from ramet.runtime.coroutines import run_async
from ramet.runtime.http.client import Client
from ramet.runtime.processes.jobs import run_job


@dataclass(frozen=True)
class _JudgeCaller(UnrecordedCaller):
    """A GenRM's template takes the candidates as messages, which Gym's requests carry in their metadata."""

    added: Sequence[Message] = ()
    variables: dict[str, Any] = field(default_factory=dict)

    async def choices(self, prompt: Prompt, count: int) -> list[Reply]:
        variables = {**self.variables, **prompt.variables}
        prompt = replace(prompt, messages=(*prompt.messages, *self.added), variables=variables)
        return await super().choices(prompt, count)


def _models(job: dict[str, Any], stack: AsyncExitStack) -> list[ChatModel]:
    if not job["urls"]:
        from ramet.engines.local.build import load_chat_model

        return [load_chat_model(job["model"], "auto", stack)]
    clients = [Client(url, "the engine", token=job["api_key"], timeout_s=None) for url in job["urls"]]
    for client in clients:
        stack.push_async_callback(client.close)
    return [Endpoint(client, job["model"], GenerationSettings()) for client in clients]


async def _serve(job: dict[str, Any]) -> None:
    async with AsyncExitStack() as stack:
        models = cycle(_models(job, stack))

        async def caller(body: dict[str, Any]) -> Caller:
            given = mapping_of(body.get("metadata"), "metadata")
            roles = [
                role for role in job["roles"] if given.get(role) is not None and (given[role] or role != "principle")
            ]
            added = [{"role": role, "content": text_of(given[role], f"metadata.{role}")} for role in roles]
            plain = _JudgeCaller.of(body, next(models).open(ordered=False), Sampling())
            return replace(plain, added=added, variables=job["variables"])

        await stack.enter_async_context(Gateway(job["model"], caller).serving(port=job["port"]))
        await asyncio.Event().wait()


if __name__ == "__main__":
    run_job(lambda job: run_async(_serve(job)))

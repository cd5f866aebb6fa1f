"""Whoever a request is made for. The caller decides the sampling, not the request."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeAlias

from ramet.engines.base import ChatClient
from ramet.gateway.requests import sampling_of
from ramet.records import Prompt, Reply, Sampling
from ramet.runtime.coroutines import all_of
from ramet.runtime.seeds import seed_of

Body: TypeAlias = dict[str, Any]


class Caller(Protocol):
    async def choices(self, prompt: Prompt, count: int) -> list[Reply]:
        """So many independent replies."""

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]: ...

    def close(self) -> None: ...


Aside: TypeAlias = Callable[[Body], Caller]


@dataclass(frozen=True, slots=True)
class UnrecordedCaller:
    """A caller for one request that names no rollout. `note` is told each reply."""

    chat_client: ChatClient
    sampling: Sampling
    seed: int
    note: Callable[[Reply, Sampling], None] = lambda *_: None

    @classmethod
    def of(cls, body: Body, chat_client: ChatClient, default: Sampling) -> Self:
        seed = abs(body["seed"]) if type(body.get("seed")) is int else secrets.randbits(62)
        return cls(chat_client, sampling_of(body, default), seed)

    async def choices(self, prompt: Prompt, count: int) -> list[Reply]:
        seeds = [self.seed, *(seed_of(self.seed, index) for index in range(1, count))]
        replies = await all_of(self.chat_client.reply(prompt, self.sampling, seed) for seed in seeds)
        for reply in replies:
            self.note(reply, self.sampling)
        return replies

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]:
        return self.chat_client.tokenize(prompt)

    def close(self) -> None:
        self.chat_client.close()

"""The episodes that the manager hands to an environment, which record every model call as it was sampled."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

from ramet.engines.base import Request
from ramet.engines.settings import GenerationSettings
from ramet.envs.base import Environment, OutOfContext
from ramet.errors import RunError, describe
from ramet.records import Sampling, Task, Turn
from ramet.rollout.chat import ChatFormat
from ramet.rollout.gate import Gate


@dataclass(frozen=True, slots=True)
class Route:
    """An environment, with the settings that hold wherever its rows are run."""

    environment: Environment
    chat: ChatFormat
    generation: GenerationSettings
    context_length: int
    timeout_s: float


class Group:
    """What the episodes of one task share. `deadline` runs only while none of them waits for the model."""

    def __init__(self, task: Task, route: Route, gate: Gate, sampling: Sampling, seed: int) -> None:
        self.task = task
        self.route = route
        self.gate = gate
        self.deadline = asyncio.timeout(route.timeout_s)
        self.engine_failure: RunError | None = None
        self.finished = False
        self._sampling = sampling
        self._seed = seed
        self._calls = 0

    def request(self, prompt_ids: tuple[int, ...], episode: int, turn: int) -> Request:
        generation = self.route.generation
        limits = (
            self.route.context_length - len(prompt_ids),
            generation.max_new_tokens,
            self.task.prompt.max_new_tokens,
        )
        digest = hashlib.blake2b(f"{self._seed}/{self.task.group_id}/{episode}/{turn}".encode(), digest_size=8).digest()
        return Request(
            prompt_ids,
            max_new_tokens=min(limit for limit in limits if limit is not None),
            sampling=self._sampling,
            seed=int.from_bytes(digest) >> 1,
            stop_strings=tuple(generation.stop_strings or ()),
            stop_token_ids=frozenset(generation.stop_token_ids or ()),
        )

    @contextmanager
    def calling_model(self) -> Iterator[None]:
        self._count_calls(+1)
        try:
            yield
        except RunError as failure:
            # Kept here, because the environment may swallow it.
            self.engine_failure = failure
            raise
        finally:
            self._count_calls(-1)

    def _count_calls(self, change: int) -> None:
        self._calls += change
        if not self.finished and not self.deadline.expired():
            self.deadline.reschedule(None if self._calls else asyncio.get_running_loop().time() + self.route.timeout_s)


class RecordedEpisode:
    """An `Episode`. `obstacle` says why its first model call could not be made, if so."""

    def __init__(self, group: Group, index: int) -> None:
        self.index = index
        self.row = deepcopy(group.task.row)
        self.messages = deepcopy(list(group.task.prompt.messages))
        self.turns: list[Turn] = []
        self.answer = ""
        self.truncated = False
        self.obstacle: str | None = None
        self._group = group
        self._ticket = group.gate.open()
        self._closed = False
        self._calling = False

    async def generate(self) -> str:
        if self._closed or self._calling:
            raise RuntimeError("this episode is closed" if self._closed else "an episode makes one call at a time")
        group = self._group
        request = group.request(self._prompt(), self.index, len(self.turns))
        self._calling = True
        try:
            with group.calling_model():
                turn = await group.gate.generate(self._ticket, request)
        finally:
            self._calling = False
        self.turns.append(turn)
        self.truncated |= turn.finish_reason == "length"
        self.answer = group.route.chat.reply(turn, request.stop_strings)
        self.messages.append({"role": "assistant", "content": self.answer})
        return self.answer

    def close(self) -> None:
        self._closed = True
        self._group.gate.close(self._ticket)

    def _prompt(self) -> tuple[int, ...]:
        route = self._group.route
        try:
            prompt_ids = route.chat.render(self.messages, self._group.task.prompt.tools)
            if not prompt_ids:
                raise ValueError("the prompt is empty")
        except Exception as error:
            self.obstacle = f"the prompt cannot be written out: {describe(error)}"
            raise
        if len(prompt_ids) >= route.context_length:
            self.truncated = bool(self.turns)
            self.obstacle = f"the prompt has {len(prompt_ids)} tokens, and the context holds {route.context_length}"
            raise OutOfContext(self.obstacle)
        return prompt_ids

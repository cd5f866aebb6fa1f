"""What the adapters of both APIs have in common."""

import asyncio
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol, TypeAlias

import aiohttp
from aiohttp import web

from ramet.errors import TRACEBACK, NotScored, RewardRaised, describe, is_outage
from ramet.records import Message, Row
from ramet.runtime.clock import Clock

logger = logging.getLogger(__name__)

Result: TypeAlias = dict[str, Any]

MODEL = "policy"
NO_HOSTED_MODEL = "/no-hosted-model"
LIMIT_CODES = ("context_length_exceeded", "max_turns_exceeded")
"""How the gateway says that the episode is over, by the model's doing."""

_reported: set[type] = set()


@dataclass(frozen=True, slots=True)
class WorkerJob:
    """`settings` are the entry's in `env.vf`. `own_url` is where the library reaches this worker once it serves."""

    name: str
    tokenizer: str
    settings: dict[str, Any]
    own_url: str


class Rollout:
    """One of the run's episodes. Calls to `url` are trained on, and calls to `aside_url` are not."""

    def __init__(self, gateway_url: str, http: aiohttp.ClientSession, rollout_id: str, *, ordered: bool) -> None:
        self.url = f"{gateway_url}/rollouts/{rollout_id}"
        self.aside_url = f"{self.url}/aside"
        self.closing: asyncio.Task[None] | None = None
        self._http = http
        self._ordered = ordered

    def close(self) -> None:
        """Tell the run, or its next batch would wait while this episode is scored."""
        if self._ordered and self.closing is None:
            self.closing = asyncio.create_task(self._tell())

    async def _tell(self) -> None:
        async with self._http.post(f"{self.url}/close", json={}) as response:
            await response.read()


@dataclass(frozen=True, slots=True)
class WorkerGroup:
    """`messages` are the row's prompt as the run reads it, with its source's system prompt."""

    member: str
    row: Row
    messages: list[Message]
    rollouts: Sequence[Rollout]


class Adapter(Protocol):
    members: dict[str, dict[str, Any]]
    """For each environment, whether it scores a group `together`, and the `required_fields` of its rows."""

    def rows(self, split: str) -> Iterator[tuple[str, Row]]:
        """The rows of `train` or `eval`, each with its member."""

    def serving(
        self, http: aiohttp.ClientSession, gateway_url: str
    ) -> AbstractAsyncContextManager[Sequence[web.RouteDef]]:
        """Groups are run within the block, while the worker also serves these routes."""

    async def run(self, group: WorkerGroup) -> list[Result]: ...


def deadline(job: WorkerJob, clock: Clock) -> AbstractAsyncContextManager[None]:
    return clock.limit(job.settings["timeout_s"], f"the environment {job.name!r} gave no result within its timeout_s")


def shown_as(messages: Sequence[Message]) -> Row:
    """The field that the run reads a prompt from before any other, for a row whose own `prompt` would mislead it."""
    return {"responses_create_params": {"input": list(messages) or [{"role": "user", "content": ""}]}}


def scored(reward: float | None, parts: Mapping[str, float], metrics: Mapping[str, Any], **details: Any) -> Result:
    """The parts are given as the reward's components, if they do add up to it."""
    if reward is not None and math.isnan(reward) and parts:
        reward = sum(parts.values())  # The library multiplies a NaN by its weight, even if that is 0.
    whole = reward is not None and math.isclose(sum(parts.values()), reward, abs_tol=1e-9)
    numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
    score = {"reward": reward, "components": parts if whole else {}, "metrics": numbers, "details": details}
    return {"error": None, "score": score}


def failed(error: BaseException) -> Result:
    cause = error.__cause__ if isinstance(error, NotScored) else error
    if cause is not None and type(cause) not in _reported:
        _reported.add(type(cause))
        logger.warning("Rollouts are not scored after %s.", describe(cause), exc_info=cause)
    message = str(error) if isinstance(error, NotScored) else describe(error)
    details = {TRACEBACK: error.traceback} if isinstance(error, RewardRaised) else {}
    return {"error": message, "fault": "infrastructure" if is_outage(error) else "data", "score": {"details": details}}

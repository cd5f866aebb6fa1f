"""What the code host does with reward functions, agents and judges. It imports no more than they need."""

import asyncio
import inspect
from contextlib import suppress
from typing import Any

from ramet.envs.calling import call
from ramet.envs.host.wire import Limit, Portable, plain, portable_reward, portable_rewards
from ramet.envs.host.worker import HostRequest, Worker
from ramet.envs.scores import checked
from ramet.envs.trl import TrlFunction, adapted, refuse_trl_style
from ramet.errors import NotScored
from ramet.records import Score


def build_function(worker: Worker, reference: str, expected: str, arguments: dict[str, Any]) -> tuple[Any, None]:
    refuse_trl_style(worker.finder.find(reference))
    function = worker.finder.function(reference, expected, arguments)
    worker.scorer.has_async_code |= inspect.iscoroutinefunction(function)
    return function, None


def build_trl_function(worker: Worker, reference: str) -> tuple[Any, TrlFunction]:
    """As in TRL, async ones leave the main thread to the others, which may use signals."""
    return adapted(worker.finder.find(reference))


def build_strategy(worker: Worker, reference: str, arguments: dict[str, Any]) -> tuple[Any, bool]:
    """The description is whether it has to be closed."""
    strategy = worker.finder.strategy(reference, arguments)
    worker.scorer.has_async_code = True
    return strategy, inspect.iscoroutinefunction(getattr(strategy, "close", None))


async def score_answers(request: HostRequest, handle: int, limit: Limit, answers: str | list[str], row: Any) -> Any:
    """For one answer, or for a group's."""
    count = len(answers)  # The function may change the list.
    result = await request.worker.scorer.score(request.worker.loaded(handle), (answers, row), limit, request.announce)
    return portable_reward(result) if isinstance(answers, str) else portable_rewards(result, count)


async def run_agent(request: HostRequest, handle: int, key: int, base_url: str, row: Any) -> tuple[Any, Any, bytes]:
    """Its result or its error, and the row, in which it may have left something for the reward function."""
    request.announce()
    try:
        # The run limits how many agents play at once.
        result = await call(request.worker.loaded(handle), base_url, row, threads=asyncio.Semaphore())
        result = plain(result) if isinstance(result, str) else portable_reward(result)
    except Exception as error:
        return None, Portable(error), request.worker.hold_row(key, row)
    return result, None, request.worker.hold_row(key, row)


async def compare(request: HostRequest, handle: int, conversation: Any, responses: Any, *more: Any) -> Any:
    request.announce()
    result = await request.worker.loaded(handle).compare(conversation, responses, *more)
    if isinstance(result, tuple) and len(result) == 2:
        rewards, metrics = result
        with suppress(NotScored):  # The run says what is wrong with it.
            return portable_rewards(rewards, len(responses)), checked(Score(0, metrics=metrics or {})).metrics
    return plain(result)


async def call_method(request: HostRequest, handle: int, method: str, *arguments: Any) -> Any:
    request.announce()
    result = getattr(request.worker.loaded(handle), method)(*arguments)
    return plain(await result) if inspect.isawaitable(result) else result

"""What the code host does with rewards, agents and judges. None of it imports more than they do."""

import asyncio
import inspect
from typing import Any

from ramet.envs.calling import call
from ramet.envs.host.wire import Limit, portable_reward, portable_rewards
from ramet.envs.host.worker import Request, Worker


def build_function(worker: Worker, reference: str, expected: str, arguments: dict[str, Any]) -> tuple[Any, None]:
    function = worker.finder.function(reference, expected, arguments)
    worker.scorer.has_async_code |= inspect.iscoroutinefunction(function)
    return function, None


def build_strategy(worker: Worker, reference: str, arguments: dict[str, Any]) -> tuple[Any, bool]:
    """Tells whether it has to be closed."""
    strategy = worker.finder.strategy(reference, arguments)
    worker.scorer.has_async_code = True
    return strategy, inspect.iscoroutinefunction(getattr(strategy, "close", None))


async def score_answer(request: Request, handle: int, limit: Limit, answer: str, row: Any) -> Any:
    worker = request.worker
    return portable_reward(await worker.scorer.score(worker.loaded(handle), (answer, row), limit, request.announce))


async def score_answers(request: Request, handle: int, limit: Limit, answers: list[str], row: Any) -> Any:
    worker, count = request.worker, len(answers)
    results = await worker.scorer.score(worker.loaded(handle), (answers, row), limit, request.announce)
    return portable_rewards(results, count)


async def run_agent(request: Request, handle: int, base_url: str, row: Any) -> tuple[Any, Any]:
    """Its result, and the row, in which it may have left something for the reward function."""
    request.announce()
    # The run limits how many agents play at once.
    result = await call(request.worker.loaded(handle), base_url, row, threads=asyncio.Semaphore())
    return str(result) if isinstance(result, str) else portable_reward(result), row


async def call_method(request: Request, handle: int, name: str, *arguments: Any) -> Any:
    request.announce()
    result = getattr(request.worker.loaded(handle), name)(*arguments)
    return await result if inspect.isawaitable(result) else result

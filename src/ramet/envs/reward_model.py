"""Gathers the conversations of many groups for one reward model, which runs off the event loop.

A batch's shape changes rounding. So if batches are `ordered`, none starts while a group is still being played, and
timing does not decide what they hold. Otherwise the model takes whatever waits as soon as it is free.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TypeAlias

from ramet.errors import Outage, describe
from ramet.records import Message, Score
from ramet.runtime.clock import deadlines_paused

NAME = "reward_model"

Conversations: TypeAlias = Sequence[Sequence[Message]]
Verdicts: TypeAlias = Sequence[float | Exception]


class RewardModel:
    def __init__(self, classify: Callable[[Conversations], Verdicts], *, ordered: bool) -> None:
        self._classify = classify
        self._ordered = ordered
        self._playing = 0
        self._waiting: list[tuple[Conversations, asyncio.Future[Verdicts]]] = []
        self._worker: asyncio.Task[None] | None = None

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """While a group is played. It must then ask for its scores before it awaits anything else."""
        self._playing += 1
        try:
            yield
        finally:
            self._playing -= 1
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())

    async def score(self, conversations: Conversations) -> list[Score | Exception]:
        verdicts: asyncio.Future[Verdicts] = asyncio.get_running_loop().create_future()
        self._waiting.append((conversations, verdicts))
        with deadlines_paused():
            return [each if isinstance(each, Exception) else Score(0.0, {NAME: each}) for each in await verdicts]

    async def _work(self) -> None:
        while self._waiting and not (self._ordered and self._playing):
            groups, self._waiting = self._waiting, []
            conversations = [each for group, _ in groups for each in group]
            try:
                found = iter(await asyncio.to_thread(self._classify, conversations))
            except Exception as error:  # Such as a lack of memory, for which no answer is to blame.
                found = iter([Outage(f"the reward model raised {describe(error)}")] * len(conversations))
            for group, verdicts in groups:
                own = list(islice(found, len(group)))
                if not verdicts.cancelled():
                    verdicts.set_result(own)

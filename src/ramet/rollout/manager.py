"""From a task to its scored group. Training, validation, evaluation, rescoring and serving all come through here.

Every task yields exactly one record, whatever its environment does: a rollout that raises, hangs or returns nonsense
becomes a completion with an error and no reward. Only a failure of the engine is raised. Every episode that was
started is released.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

from ramet.engines.base import Dialogue
from ramet.envs.base import Environment
from ramet.envs.scores import checked, one_each
from ramet.errors import BadInput, NotScored, describe
from ramet.records import Completion, PromptGroupRecord, Sampling, Score, Task
from ramet.rollout.episode import Group, RecordedEpisode, Route
from ramet.rollout.metrics import summarize

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RELEASE_TIMEOUT_S = 30


class RolloutManager:
    def __init__(self, routes: Mapping[str, Route], seed: int) -> None:
        self.routes = routes
        self._seed = seed
        self._reported: set[tuple[str, type]] = set()

    async def run(self, task: Task, count: int, sampling: Sampling) -> PromptGroupRecord:
        """Run `count` rollouts of one task. The seed, the group's id and a rollout's index decide what it draws."""
        return await self.run_on(task, [self.routes[task.env].model.open() for _ in range(count)], sampling)

    async def run_on(self, task: Task, dialogues: Sequence[Dialogue], sampling: Sampling) -> PromptGroupRecord:
        """Run one rollout on each dialogue, in place of the route's model."""
        return await self.conclude(*self.begin(task, dialogues, sampling))

    def begin(
        self, task: Task, dialogues: Sequence[Dialogue], sampling: Sampling
    ) -> tuple[Group, list[RecordedEpisode]]:
        group = Group(task, self.routes[task.env], sampling, self._seed)
        return group, [RecordedEpisode(group, index, dialogue) for index, dialogue in enumerate(dialogues)]

    async def conclude(self, group: Group, episodes: list[RecordedEpisode]) -> PromptGroupRecord:
        """Have the environment play those of the episodes that are not closed, score them all, and release them."""
        try:
            results = await _results(group, episodes)
        finally:
            group.deadline = None
            await self.release(group, episodes)
        if group.engine_failure is not None:
            raise group.engine_failure
        obstacle = next((episode.obstacle for episode in episodes if episode.obstacle), None)
        if obstacle and not any(episode.replies for episode in episodes):
            return PromptGroupRecord(group.task, (), summarize(()), skipped=obstacle)
        completions = tuple(self._completion(group.task, *pair) for pair in zip(episodes, results, strict=True))
        return PromptGroupRecord(group.task, completions, summarize(completions))

    async def release(self, group: Group, episodes: Sequence[RecordedEpisode]) -> None:
        environment = group.route.environment
        for episode in episodes:
            episode.close()
        if type(environment).release is not Environment.release:
            releases = (asyncio.wait_for(environment.release(e), _RELEASE_TIMEOUT_S) for e in episodes if e.started)
            for result in await asyncio.gather(*releases, return_exceptions=True):
                if isinstance(result, Exception):
                    self._report(group.task, result, "The score stands")
        for episode in episodes:
            episode.state.clear()

    def stream(self, tasks: Sequence[Task], count: int, sampling: Sampling) -> AsyncIterator[PromptGroupRecord]:
        """Run all the tasks at once, and yield their records as they finish."""
        return as_finished((self.run(task, count, sampling) for task in tasks), len(tasks))

    def _completion(self, task: Task, episode: RecordedEpisode, result: Any) -> Completion:
        try:
            if episode.fault:
                raise NotScored(episode.fault)
            if isinstance(result, NotScored | BadInput):
                raise NotScored(str(result))
            if isinstance(result, BaseException):
                self._report(task, result, "Such rollouts are not scored")
                raise NotScored(describe(result))
            if not episode.replies:
                raise NotScored(episode.obstacle or "the episode made no model call")
            return episode.completion(checked(result))
        except NotScored as reason:
            return episode.completion(Score(), str(reason))

    def _report(self, task: Task, error: BaseException, consequence: str) -> None:
        if (task.env, type(error)) not in self._reported:
            self._reported.add((task.env, type(error)))
            message = "The environment %r raised %s. %s; the log has the traceback."
            logger.warning(message, task.env, describe(error), consequence, exc_info=error)


async def as_finished(jobs: Iterable[Awaitable[T]], limit: int) -> AsyncGenerator[T, None]:
    """The jobs' results as they finish. At most `limit` run at once, and the next is made only when it can start."""
    waiting = iter(jobs)
    running: set[asyncio.Future[T]] = set()
    finished: asyncio.Queue[asyncio.Future[T]] = asyncio.Queue()
    try:
        while True:
            for started in map(asyncio.ensure_future, islice(waiting, limit - len(running))):
                running.add(started)
                started.add_done_callback(finished.put_nowait)
            if not running:
                return
            running.remove(job := await finished.get())
            yield job.result()
    finally:
        for job in running:
            job.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _results(group: Group, episodes: list[RecordedEpisode]) -> list[Any]:
    deadline = group.deadline = asyncio.timeout(group.route.timeout_s)
    try:
        async with deadline:
            return one_each(await group.route.environment.run_rollouts(tuple(episodes)), len(episodes))
    except Exception as error:
        late = f"the environment {group.task.env!r} gave no result within its timeout_s ({group.route.timeout_s} s)"
        return [NotScored(late) if deadline.expired() else error] * len(episodes)

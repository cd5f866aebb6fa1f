"""From a task to its scored group. Training, validation and evaluation all come through here.

Every task yields exactly one record, whatever its environment does: a rollout that raises, hangs or returns nonsense
becomes a completion with an error and no reward. Only a failure of the engine is raised.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from ramet.envs.scores import NotScored, checked, one_each
from ramet.errors import describe
from ramet.records import Completion, PromptGroupRecord, Sampling, Score, Task
from ramet.rollout.episode import Group, RecordedEpisode, Route
from ramet.rollout.gate import Gate
from ramet.rollout.metrics import summarize

logger = logging.getLogger(__name__)


class RolloutManager:
    def __init__(self, routes: Mapping[str, Route], gate: Gate, seed: int) -> None:
        self._routes = routes
        self._gate = gate
        self._seed = seed
        self._reported: set[tuple[str, type]] = set()

    async def run(self, task: Task, count: int, sampling: Sampling) -> PromptGroupRecord:
        """Run `count` rollouts of one task. The seed, the group's id and a rollout's index decide what it draws."""
        group = Group(task, self._routes[task.env], self._gate, sampling, self._seed)
        episodes = [RecordedEpisode(group, index) for index in range(count)]
        try:
            results = await _results(group, episodes)
        finally:
            group.finished = True
            for episode in episodes:
                episode.close()
        if group.engine_failure is not None:
            raise group.engine_failure
        obstacle = next((episode.obstacle for episode in episodes if episode.obstacle), None)
        if obstacle and not any(episode.turns for episode in episodes):
            return PromptGroupRecord(task, (), summarize(()), skipped=obstacle)
        completions = tuple(self._completion(task, *pair) for pair in zip(episodes, results, strict=True))
        return PromptGroupRecord(task, completions, summarize(completions))

    async def stream(self, tasks: Sequence[Task], count: int, sampling: Sampling) -> AsyncIterator[PromptGroupRecord]:
        """Run all the tasks at once, and yield their records as they finish."""
        running = [asyncio.create_task(self.run(task, count, sampling)) for task in tasks]
        try:
            for finished in asyncio.as_completed(running):
                yield await finished
        finally:
            for job in running:
                job.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def _completion(self, task: Task, episode: RecordedEpisode, result: Any) -> Completion:
        score, error = Score(), None
        try:
            if isinstance(result, BaseException):
                raise NotScored(self._explain(task, result))
            if not episode.turns:
                raise NotScored("the episode made no model call")
            score = checked(result)
        except NotScored as reason:
            error = str(reason)
        return Completion(
            tuple(episode.messages), tuple(episode.turns), episode.answer, score, episode.truncated, error
        )

    def _explain(self, task: Task, error: BaseException) -> str:
        if isinstance(error, NotScored):
            return str(error)
        if (task.env, type(error)) not in self._reported:
            self._reported.add((task.env, type(error)))
            message = "The environment %r raised %s. Such rollouts are not scored; the log has the traceback."
            logger.warning(message, task.env, describe(error), exc_info=error)
        return describe(error)


async def _results(group: Group, episodes: list[RecordedEpisode]) -> list[Any]:
    try:
        async with group.deadline:
            return one_each(await group.route.environment.run_rollouts(tuple(episodes)), len(episodes))
    except Exception as error:
        late = f"the environment gave no result within env.{group.task.env}.timeout_s ({group.route.timeout_s:g} s)"
        return [NotScored(late) if group.deadline.expired() else error] * len(episodes)

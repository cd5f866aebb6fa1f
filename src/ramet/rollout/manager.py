"""From a task to its scored group. Training, validation, evaluation, rescoring and serving all come through here.

Every task yields exactly one record, whatever its environment does: a rollout that raises, hangs or returns nonsense
becomes a completion with an error and no reward. Only a `RunError` of the engine or of `on_scoring` is raised.
Every episode that was started is released. Judges and shaping see a group once, after its last attempt.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ramet.engines.base import ChatClient
from ramet.envs.scores import checked, one_each
from ramet.errors import (
    MISSED,
    TRACEBACK,
    BadInput,
    Bystander,
    Declined,
    Missed,
    NotScored,
    RequestFailed,
    RewardRaised,
    Runaway,
    as_not_scored,
    complaint,
    describe,
    is_outage,
    own_traceback,
)
from ramet.judges.panel import judged
from ramet.records import Completion, PromptGroupRecord, Sampling, Score, Task
from ramet.rewards.shaping.pipeline import Shaper
from ramet.rollout.demonstration import demonstrate
from ramet.rollout.episode import EpisodeGroup, RecordedEpisode, Route, ScoringListener
from ramet.rollout.retries import Retries
from ramet.rollout.settings import FailureSettings
from ramet.runtime.coroutines import uninterrupted, within
from ramet.runtime.http import throttle

logger = logging.getLogger(__name__)

_RELEASE_TIMEOUT_S = 30
_WITHOUT_TOOLSETS = "the episode did not go through Environment.play, so it had no mcp_servers or workspace"
_MAX_FREE_ATTEMPTS = 32
"""Caps the uncharged retries of a rollout whose process another rollout crashed, or a long one might never end."""


class RolloutManager:
    def __init__(
        self, routes: Mapping[str, Route], seed: int, shaper: Shaper | None = None, retries: Retries | None = None
    ) -> None:
        self.routes = routes
        self.retries = retries or Retries(FailureSettings())
        self.on_scoring: ScoringListener = lambda *_: None
        self._seed = seed
        self._shaper = shaper or Shaper()
        self._running: dict[int, tuple[Task, float, Callable[[], str]]] = {}
        self._reported: set[tuple[str, type]] = set()

    async def run(
        self, task: Task, count: int, sampling: Sampling, infra_attempts: int | None = None
    ) -> PromptGroupRecord:
        """Run `count` rollouts of one task. The seed, the group's id and a rollout's index decide what it draws."""
        if self.routes[task.env].objective == "sft":
            return demonstrate(task, self.routes[task.env])
        return await self.score(await self.play(task, count, sampling, infra_attempts))

    def awaited(self) -> list[str]:
        """What each running group is waiting for, oldest first. Another thread may ask."""
        now = time.monotonic()
        return [
            f"{task.place} has run for {now - since:.0f} s: {what()}."
            for task, since, what in list(self._running.values())
        ]

    async def play(
        self, task: Task, count: int, sampling: Sampling, infra_attempts: int | None = None
    ) -> PromptGroupRecord:
        """The group with its environment's rewards alone.

        A rollout that is played again keeps its seed, so retries do not favour the answers that can be graded.
        """
        route = self.routes[task.env]
        count += -count % route.environment.seats
        await throttle.wait_for(_caller(task))
        group, episodes = self.begin(task, [route.model.open() for _ in range(count)], sampling)
        status = partial(_waiting_for, group, episodes)
        try:
            with self.retries.budget(infra_attempts) as budget, self._listed(task, status):
                latest = best = await self._attempt(group, episodes)
                while not _skip_reason(episodes) and (
                    _has_bystanders(group, episodes) or budget.allows_another(latest)
                ):
                    together = route.environment.scores_together
                    again = [index for index, each in enumerate(latest) if together or each.fault]
                    to_replay = [episodes[index] for index in again if not episodes[index].can_be_scored_again]
                    await self.release(group, to_replay)
                    await throttle.wait_for(_caller(task))
                    await budget.wait()
                    group.attempt += 1
                    for episode in to_replay:
                        episodes[episode.index] = RecordedEpisode(group, episode.index, route.model.open())
                    found = iter(await self._attempt(group, [episodes[index] for index in again]))
                    latest = [next(found) if index in again else each for index, each in enumerate(latest)]
                    best = min(latest, best, key=lambda attempt: sum(each.error is not None for each in attempt))
        finally:
            await self.release(group, episodes)
        retried = {f"num_{kind}_retries": float(number) for kind, number in budget.spent.items()}
        return _record(task, episodes, _with_worst_rewards(best, episodes), retried)

    def begin(
        self, task: Task, chat_clients: Sequence[ChatClient], sampling: Sampling
    ) -> tuple[EpisodeGroup, list[RecordedEpisode]]:
        group = EpisodeGroup(task, self.routes[task.env], sampling, self._seed, len(chat_clients), self.on_scoring)
        return group, [RecordedEpisode(group, index, chat_client) for index, chat_client in enumerate(chat_clients)]

    async def conclude(self, group: EpisodeGroup, episodes: list[RecordedEpisode]) -> PromptGroupRecord:
        """Have the environment play those of the episodes that are not closed, score them all, and release them."""
        try:
            return _record(group.task, episodes, await self._attempt(group, episodes), {})
        finally:
            await self.release(group, episodes)

    async def score(self, played: PromptGroupRecord) -> PromptGroupRecord:
        """A whole group as it was played, with its judges' rewards and shaped."""
        judges = self.routes[played.task.env].judges
        with self._listed(played.task, lambda: f"it is with the judge {' and '.join(judge.name for judge in judges)}"):
            completions, metrics = await judged(judges, played.task, played.completions)
        kept = tuple(_with_misses_lowest(completions))
        return self.shape(replace(played, completions=kept, metrics={**played.metrics, **metrics}))

    def shape(self, record: PromptGroupRecord) -> PromptGroupRecord:
        completions = self._shaper.shape(record.task, record.completions)
        return replace(record, completions=completions, objective=self.routes[record.task.env].objective)

    async def release(self, group: EpisodeGroup, episodes: Sequence[RecordedEpisode]) -> None:
        started = [episode for episode in episodes if episode.started]
        for episode in episodes:
            episode.close()
            episode.started = False
        if started and (group.route.environment.needs_release or group.route.environment.toolsets):
            with group.hiding_secrets():
                await uninterrupted(self._free(group, started))
        for episode in episodes:
            episode.state.clear()

    async def _free(self, group: EpisodeGroup, episodes: Sequence[RecordedEpisode]) -> None:
        releases = (within(_RELEASE_TIMEOUT_S, group.route.environment.finish(each)) for each in episodes)
        for result in await asyncio.gather(*releases, return_exceptions=True):
            if isinstance(result, Exception):
                self._report(group.task, result, "The score stands")

    @contextmanager
    def _listed(self, task: Task, what: Callable[[], str]) -> Iterator[None]:
        self._running[id(what)] = task, time.monotonic(), what
        try:
            yield
        finally:
            del self._running[id(what)]

    async def _attempt(self, group: EpisodeGroup, episodes: Sequence[RecordedEpisode]) -> list[Completion]:
        runner = group.route.environment
        with group.hiding_secrets():
            try:
                async with group.deadline():
                    results = one_each(await runner.run_rollouts(tuple(episodes)), len(episodes))
            except Exception as error:
                results = [error] * len(episodes)
            runaway = None
            if runner.scores_together:
                runaway = next((result for result in results if isinstance(result, Runaway)), None)
                group.report_scoring(episodes[0].answer, runaway)
            for episode, result in zip(episodes, results, strict=True):
                episode.close()
                episode.fault = episode.fault or episode.late_fault()
                # Such a group is played again as a whole, so its runaway would come again.
                episode.is_bystander = isinstance(result, Bystander) and runaway is None
            if group.failure is not None:
                raise group.failure
            return [self._completion(group, *pair) for pair in zip(episodes, results, strict=True)]

    def _completion(self, group: EpisodeGroup, episode: RecordedEpisode, result: Any) -> Completion:
        error = episode.fault or result
        if not isinstance(error, BaseException):
            is_idle = isinstance(result, Score) and bool(result.role) and not (episode.replies or episode.call_refusal)
            if is_idle and result.reward is None:
                return episode.completion(result)
            if not episode.replies and not is_idle:
                return episode.completion(Score(), episode.call_refusal or "the episode made no model call")
            if episode.runner.toolsets and not episode.started:
                return episode.completion(Score(), _WITHOUT_TOOLSETS)
            try:
                return episode.completion(checked(result))
            except NotScored as reason:
                return episode.completion(Score(), str(reason) if group.route.needs_reward else None)
        if isinstance(error, Missed):
            return _after_miss(episode, error, group.route)
        if isinstance(error, RequestFailed):
            error = as_not_scored(error)
        throttle.pause_for(_caller(group.task), error)
        is_of_reward = episode.played or episode.reward_failed
        if is_of_reward and not isinstance(error, NotScored) and not is_outage(error):
            self._report(group.task, error, "The environment's on_error says what such answers earn")
            error = RewardRaised(complaint(error), own_traceback(error))
        if isinstance(error, RewardRaised):
            completion = _after_reward_error(episode, error, error.traceback, group.route.on_error)
            return replace(completion, fault="data") if completion.error else completion
        if isinstance(error, Runaway) and episode.replies:
            completion = _after_reward_error(episode, error, str(error), group.route.on_error)
            outcome = "is not scored" if completion.error else "gets the reward of on_error"
            logger.warning("%s %s: %s.", group.task.place, outcome, error)
            return completion
        is_expected = isinstance(error, NotScored | BadInput)
        if not is_expected:
            self._report(group.task, error, "Such rollouts are not scored")
        failed = episode.completion(Score(), str(error) if is_expected else describe(error))
        if isinstance(error, Declined) or (episode.call_refusal and not episode.replies):
            return failed
        return replace(failed, fault="infrastructure" if is_outage(error) else "data")

    def _report(self, task: Task, error: BaseException, consequence: str) -> None:
        if (task.env, type(error)) not in self._reported:
            self._reported.add((task.env, type(error)))
            message = "The environment %r raised %s. %s; the log has the traceback."
            logger.warning(message, task.env, describe(error), consequence, exc_info=error)


def _caller(task: Task) -> str:
    """Which server an environment's own code calls is not known, so a `Retry-After` holds back all its episodes."""
    return f"the environment {task.env}"


def _after_reward_error(
    episode: RecordedEpisode, error: NotScored, traceback: str, on_error: float | str | None
) -> Completion:
    if isinstance(on_error, float):
        return episode.completion(Score(on_error, details={"error": str(error)}))
    details = {TRACEBACK: traceback} if on_error is None else {}
    return episode.completion(Score(details=details), str(error))


def _after_miss(episode: RecordedEpisode, miss: Missed, route: Route) -> Completion:
    """The reply is not graded: a right answer in the wrong form would earn as much as one that the agent can use."""
    reward = route.on_error if isinstance(route.on_error, float) else 0.0
    return episode.completion(Score(reward if route.needs_reward else None, details={MISSED: str(miss)}))


def _with_misses_lowest(completions: Sequence[Completion]) -> Iterator[Completion]:
    """Rewards may be below 0, and a judge may like an answer that the agent could not use."""
    worst = _worst_score(completions)
    for each in completions:
        if worst and each.reward is not None and MISSED in each.score.details:
            yield replace(each, score=replace(each.score, reward=worst.reward, components=worst.components))
        else:
            yield each


def _worst_score(completions: Sequence[Completion]) -> Score | None:
    scores = [each.score for each in completions if each.reward is not None]
    return min(scores, key=lambda score: score.reward or 0.0, default=None)


def _has_bystanders(group: EpisodeGroup, episodes: Sequence[RecordedEpisode]) -> bool:
    """Bystanders use up no retry, or a few answers that crash a reward would pass for an outage."""
    return group.attempt < _MAX_FREE_ATTEMPTS and any(episode.is_bystander for episode in episodes)


def _with_worst_rewards(completions: Sequence[Completion], episodes: Sequence[RecordedEpisode]) -> list[Completion]:
    """An agent that gives its own reward has none once it has given up at a limit. Giving up must not be rewarded."""
    worst = _worst_score(completions)
    amended = list(completions)
    for index, episode in enumerate(episodes):
        if episode.gave_up and completions[index].error and not completions[index].fault:
            ended = replace(completions[index], end_reason=episode.end_reason)
            if worst is None:
                reason = f"the agent gave up at a limit ({episode.end_reason}), and no sibling has a reward to go by"
                amended[index] = ended.unscored(reason)
            else:
                amended[index] = replace(ended, score=Score(worst.reward, worst.components), error=None)
    return amended


def _waiting_for(group: EpisodeGroup, episodes: Sequence[RecordedEpisode]) -> str:
    states = Counter(episode.activity for episode in list(episodes) if episode.activity)
    counts = ", ".join(f"{number} of its {len(episodes)} rollouts {state}" for state, number in states.items())
    counts = counts or "it is being scored as a group, or waits for a retry"
    return f"in attempt {group.attempt + 1} with the environment {group.task.env!r}, {counts}"


def _skip_reason(episodes: Sequence[RecordedEpisode]) -> str | None:
    """Why the prompt cannot be run at all, if so."""
    if any(episode.replies for episode in episodes):
        return None
    return next((episode.call_refusal for episode in episodes if episode.call_refusal), None)


def _record(
    task: Task, episodes: Sequence[RecordedEpisode], completions: Sequence[Completion], metrics: Mapping[str, float]
) -> PromptGroupRecord:
    skipped = _skip_reason(episodes)
    kept = () if skipped else tuple(_with_misses_lowest(completions))
    return PromptGroupRecord(task, kept, skipped=skipped, metrics=metrics)

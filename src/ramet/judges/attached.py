"""A strategy as a run uses it: under a timeout, and with its results checked."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ramet.envs.scores import checked, one_each
from ramet.errors import NotScored, RequestFailed, RunError, as_not_scored, describe, is_outage
from ramet.judges.base import Comparison, Response, Strategy
from ramet.judges.settings import GroupJudgeSettings
from ramet.records import Message, Row, Score, Task
from ramet.runtime.coroutines import all_of
from ramet.runtime.http import throttle

logger = logging.getLogger(__name__)

_REFERENCE_FIELDS = ("reference_answer", "expected_answer")


@dataclass(slots=True)
class Judge:
    name: str
    settings: GroupJudgeSettings
    strategy: Strategy
    for_duels: Strategy | None = None
    """Replaces the strategy in validation, where each rollout meets a fixed opponent."""
    listener: Callable[[Mapping[str, float]], None] = lambda _: None
    """Gets the metrics of each comparison."""
    _warnings: Counter[str] = field(default_factory=Counter)

    @property
    def needs_opponent(self) -> bool:
        return self.settings.validation == "win_rate"

    async def judge(self, task: Task, responses: Sequence[Response]) -> Comparison:
        """In validation, a reward is 1, 0.5 or 0 for a win, a tie or a loss against the task's opponent."""
        if task.validating and self.needs_opponent:
            if task.opponent is None:
                return Comparison([None] * len(responses), {}, error="there is no reference answer to compare with")
            return await self._duels(task, [response.answer for response in responses], task.opponent)
        if len(responses) < 2:
            return Comparison([None], {}, error="its group has no other rollout to compare it with")
        return await self.compare(task.prompt.messages, responses, task.row.get("principle"), _reference(task.row))

    async def _duels(self, task: Task, answers: Sequence[str], opponent: str) -> Comparison:
        """Compares the answers alone, as the opponent has no reasoning or token count."""
        conversation = task.prompt.messages
        principle = task.row.get("principle")
        reference = _reference(task.row, but=opponent)
        rivals = [answer for answer in dict.fromkeys(answers) if answer.strip() != opponent.strip()]
        pairs = ([Response(answer), Response(opponent)] for answer in rivals)
        duels = await all_of(self.compare(conversation, pair, principle, reference, self.for_duels) for pair in pairs)
        results = dict(zip(rivals, (_win(*duel.rewards) for duel in duels), strict=True))
        counts: Counter[str] = Counter()
        for duel in duels:
            counts.update({name: value for name, value in duel.metrics.items() if name.startswith("num_")})
        wins = [results.get(answer, 0.5) for answer in answers]
        decided = [win for win in wins if win is not None]
        metrics = {**counts, "num_duels": len(decided), "num_wins": sum(decided)}
        error = next((duel.error for duel in duels if duel.error), None)
        return Comparison(wins, metrics, error=error, met_outage=any(duel.met_outage for duel in duels))

    async def compare(
        self,
        conversation: Sequence[Message],
        responses: Sequence[Response],
        principle: object,
        reference: str | None,
        strategy: Strategy | None = None,
    ) -> Comparison:
        """Never raises, but for a fault that every comparison would meet."""
        caller = f"the judge {self.name}"
        await throttle.wait_for(caller)
        settings = self.settings
        deadline = asyncio.timeout(settings.timeout_s)
        principle = str(principle) if principle and settings.use_principle else settings.default_principle
        try:
            async with deadline:
                compare = partial((strategy or self.strategy).compare, conversation, responses, principle, reference)
                result = await _well_formed(compare, len(responses), settings.max_retries)
        except RunError as error:
            raise RunError(f"judges.{self.name}: {error}") from error
        except Exception as error:
            if isinstance(error, RequestFailed):
                error = as_not_scored(error)
            throttle.pause_for(caller, error)
            reason = str(error) if isinstance(error, NotScored) else describe(error)
            if deadline.expired():
                reason = f"it did not finish within its timeout_s ({settings.timeout_s:g} s)"
            elif not isinstance(error, NotScored) and self._first_time(type(error).__name__):
                logger.warning("The judge %r raised %s; the log has the traceback.", self.name, reason, exc_info=error)
            counts = {"num_comparisons": 1, "num_failed": 1}
            return Comparison([None] * len(responses), counts, error=reason, met_outage=is_outage(error))
        if result.error and self._first_time("error"):
            logger.warning("A comparison by the judge %r failed, and is left out: %s.", self.name, result.error)
        self.listener(result.metrics)
        return result

    def _first_time(self, topic: str) -> bool:
        self._warnings[topic] += 1
        return self._warnings[topic] == 1


def _reference(row: Row, but: str | None = None) -> str | None:
    given = (str(row[name]) for name in _REFERENCE_FIELDS if row.get(name) not in (None, ""))
    return next((text for text in given if text != but), None)


def _win(ours: float | None, theirs: float | None) -> float | None:
    if ours is None or theirs is None:
        return None
    return 0.5 if abs(ours - theirs) < 1e-9 else float(ours > theirs)


async def _well_formed(compare: Callable[[], Awaitable[object]], count: int, retries: int) -> Comparison:
    """A judge that gives the wrong number of rewards is asked again."""
    for _ in range(retries):
        result = await compare()
        with suppress(NotScored):
            return _checked(result, count)
    return _checked(await compare(), count)


def _checked(result: object, count: int) -> Comparison:
    if not isinstance(result, tuple) or len(result) not in (2, len(Comparison._fields)):
        raise NotScored(f"compare should return (rewards, metrics), not {result!r:.60}")
    comparison = Comparison(*result)
    rewards = list(map(_reward, one_each(comparison.rewards, count)))
    return comparison._replace(rewards=rewards, metrics=checked(Score(0, metrics=comparison.metrics or {})).metrics)


def _reward(value: object) -> float | None:
    try:
        return checked(value).reward
    except NotScored:
        return None

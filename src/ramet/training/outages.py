"""Holds groups back for as long as an outage lasts, so that it uses up no row and no step.

A group that has lost rollouts to the infrastructure, after all its retries, is not handed on yet. Probes show whether
its environment works for other rows. If it does, the group gets one more attempt, and what fails then is the row's own
trouble. If not, the group waits, and is played anew under the same id and seeds. Its prompt stays open meanwhile, so a
run that is stopped, by a signal or by `max_outage_s`, takes it up again when it resumes.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal, TypeAlias

from ramet.data.table import Table
from ramet.errors import RunError
from ramet.records import Completion, PromptGroupRecord, Reply, Task
from ramet.rollout.manager import RolloutManager
from ramet.rollout.rounds import Rounds
from ramet.runtime.seeds import seed_of
from ramet.training.health import Runaways
from ramet.training.observer import Observer

logger = logging.getLogger(__name__)

Play: TypeAlias = Callable[[Task, int | None], Awaitable[PromptGroupRecord]]
"""Runs a task, with this many attempts against infrastructure failures, or with the configured number."""

# A tool's HTTP 500 can be blamed on the model only in a second attempt.
_PROBE_ATTEMPTS = 2
# One slow probe may take all of `max_outage_s`, and may itself have met a row that always fails.
_MIN_FAILED_PROBES = 3
_MAX_UNCLEAR_PROBES = 8
_PROBE_DRAWS = 200


@dataclass(slots=True)
class _Status:
    """The state of one environment, with its judges."""

    has_worked: bool = False
    times_found_up: int = 0
    outages_ended: int = 0
    failed_probes: int = 0
    """In the present outage, which began `down_since`."""
    down_since: float = 0.0


class Outages:
    def __init__(self, manager: RolloutManager, observer: Observer, max_pauses: int = 8) -> None:
        """A group is held back at most `max_pauses` times."""
        self.manager = manager
        self._max_pauses = max_pauses
        manager.on_scoring = Runaways(manager.routes).observe
        self._observer = observer
        self._rounds = Rounds(manager.retries.batch_wait_s)
        self._statuses: defaultdict[str, _Status] = defaultdict(_Status)
        self._held: dict[int, Task] = {}
        self._probing = asyncio.Lock()

    async def run_until_up(self, play: Play, task: Task, tables: Sequence[Table]) -> PromptGroupRecord:
        """The task's record, once no outage stands in its way. Probes take their rows from the tables."""
        status = self._statuses[task.env]
        with self._rounds.member() as ticket:
            outages_before = status.outages_ended
            record = await play(task, None)
            for pauses in range(self._max_pauses):
                if not _lost_rollouts(record):
                    break
                await self._hold(ticket, play, record, tables, f"probe-{task.group_id}-{pauses}")
                met_outage = status.outages_ended > outages_before
                outages_before = status.outages_ended
                # Even if no probe failed, an outage may have ended just before the first.
                record = _better(record, await play(task, None if met_outage else 1))
                if not met_outage and status.outages_ended == outages_before and not status.failed_probes:
                    break
        status.has_worked |= bool(record.usable)
        return record

    async def _hold(
        self, ticket: int, play: Play, failed: PromptGroupRecord, tables: Sequence[Table], name: str
    ) -> None:
        """One group probes for all that wait with it. If it is cancelled, the next takes over."""
        status = self._statuses[failed.task.env]
        times_found_up = status.times_found_up
        self._held[ticket] = failed.task
        try:
            await self._rounds.next(ticket)
            async with self._probing:
                if status.times_found_up == times_found_up:
                    await self._probe_until_up(play, failed, tables, name)
            await self._rounds.next(ticket)
        finally:
            del self._held[ticket]

    async def _probe_until_up(self, play: Play, failed: PromptGroupRecord, tables: Sequence[Table], name: str) -> None:
        environment = failed.task.env
        unclear = 0
        status = self._statuses[environment]
        attempts = min(_PROBE_ATTEMPTS, self.manager.retries.settings.max_infra_attempts_per_prompt)
        tried: deque[Task] = deque(maxlen=_MAX_UNCLEAR_PROBES)
        for number in count():
            if not unclear:
                await self.manager.retries.back_off(status.failed_probes)
            task = _probe_for(failed.task, f"{name}-{number}", tables, [*self._held.values(), *tried])
            if unclear == _MAX_UNCLEAR_PROBES - 1:
                task = self._other_held_task(failed.task) or task
            tried.append(task)
            probe = await play(task, attempts)
            found = _finding(probe, failed)
            unclear = unclear + 1 if found == "unclear" else 0
            if found == "down":
                self._note_down(environment, str(_lost_rollouts(probe)[0].error))
            elif found == "up" or unclear == _MAX_UNCLEAR_PROBES:
                self._note_up(environment)
                return

    def _other_held_task(self, failed: Task) -> Task | None:
        """A task to probe with when few rows use the failing tool or judge, so that a random one would pass."""
        others = (task for task in self._held.values() if task.env == failed.env and task.place != failed.place)
        return next((task for task in others if task.validating == failed.validating), None)

    def _note_down(self, environment: str, cause: str) -> None:
        status = self._statuses[environment]
        limit = self.manager.retries.settings.max_outage_s
        allowance = "rollout_failure.max_outage_s"
        if not status.has_worked:  # A wrong address or a bug is then likelier than an outage.
            limit /= 10
            allowance = f"a tenth of {allowance}, as nothing has been scored yet"
        if not status.failed_probes:
            status.down_since = time.monotonic()
            message = "Paused by an outage in the environment %r: %s. No row is used up. Waiting for up to %g s (%s)."
            logger.warning(message, environment, cause, limit, allowance)
        status.failed_probes += 1
        waited = time.monotonic() - status.down_since
        if waited >= limit and status.failed_probes >= _MIN_FAILED_PROBES:
            raise RunError(
                f"an outage in the environment {environment!r} has lasted longer than {limit:g} s ({allowance}): "
                f"{cause}. Once that is fixed, the same command goes on with the prompts that were waiting"
            )
        self._observer.working(f"paused for {waited:.0f} s by an outage in {environment!r}")

    def _note_up(self, environment: str) -> None:
        status = self._statuses[environment]
        status.times_found_up += 1
        if status.failed_probes:
            status.failed_probes = 0
            status.outages_ended += 1
            waited = time.monotonic() - status.down_since
            logger.info("The environment %r works again, after a pause of %.0f s.", environment, waited)
            self._observer.working("sampling")


def _better(earlier: PromptGroupRecord, later: PromptGroupRecord) -> PromptGroupRecord:
    """The one with fewer unscored rollouts, with the retries of both."""
    record = min(later, earlier, key=lambda each: sum(rollout.error is not None for rollout in each.completions))
    retries = Counter(num_infrastructure_retries=1)
    for each in (earlier, later):
        retries.update({name: number for name, number in each.metrics.items() if name.endswith("_retries")})
    return replace(record, metrics={**record.metrics, **retries})


def _lost_rollouts(record: PromptGroupRecord) -> list[Completion]:
    """The rollouts that have no reward because the infrastructure failed."""
    return [completion for completion in record.completions if completion.fault == "infrastructure"]


def _probe_for(failed: Task, name: str, tables: Sequence[Table], suspects: Collection[Task]) -> Task:
    """Another row of the same environment, seeded by `name`. It is one of the `suspects` only if no other is found."""
    avoided = {task.place for task in suspects}
    chosen = failed
    for draw in range(_PROBE_DRAWS):
        rest, number = divmod(seed_of(name, draw), len(tables))
        other = tables[number].task(rest % len(tables[number]), name)
        if other.env == failed.env and other.place != failed.place:
            chosen = other
            if other.place not in avoided:
                break
    return replace(chosen, group_id=name, validating=failed.validating, opponent=failed.opponent)


def _finding(probe: PromptGroupRecord, failed: PromptGroupRecord) -> Literal["up", "down", "unclear"]:
    """A rollout that was scored shows nothing if it did without the tool or the judge that may be down."""
    calling = [reply for reply in _lost_rollouts(failed)[0].replies if reply.message.get("tool_calls")]
    needed = _tools_called(calling[-1:])
    scored = [each for each in probe.completions if each.error is None and needed <= _tools_called(each.replies)]
    lost = _lost_rollouts(probe)
    if lost and len(lost) >= len(scored):
        return "down"
    judge_failed = any(number for name, number in failed.metrics.items() if name.endswith("/num_failed"))
    if not scored or (judge_failed and _needs_no_judge(probe)):
        return "unclear"
    return "up"


def _needs_no_judge(record: PromptGroupRecord) -> bool:
    """Equal answers tie without a call."""
    answers = {completion.answer.strip() for completion in record.completions}
    if record.task.opponent is not None:
        answers.add(record.task.opponent.strip())
    return len(answers) < 2


def _tools_called(replies: Sequence[Reply]) -> set[str]:
    return {call["function"]["name"] for reply in replies for call in reply.message.get("tool_calls", ())}

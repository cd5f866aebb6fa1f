"""Tells an outage from a row that always fails, by playing another row of the same environment."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

from ramet.data.table import Table
from ramet.records import Completion, PromptGroupRecord, Reply, Task
from ramet.runtime.seeds import seed_of

_DRAWS = 200


def lost_rollouts(record: PromptGroupRecord) -> list[Completion]:
    """Those that the infrastructure has cost their reward."""
    return [completion for completion in record.completions if completion.fault == "infrastructure"]


def probe_for(failed: Task, name: str, tables: Sequence[Table], suspects: Collection[Task]) -> Task:
    """A row that follows from `name` alone. It is one of the `suspects` only if no other is found."""
    avoided = {task.place for task in suspects}
    chosen = failed
    for draw in range(_DRAWS):
        rest, number = divmod(seed_of(name, draw), len(tables))
        other = tables[number].task(rest % len(tables[number]), name)
        if other.env == failed.env and other.place != failed.place:
            chosen = other
            if other.place not in avoided:
                break
    return replace(chosen, group_id=name, validating=failed.validating, opponent=failed.opponent)


def finding(probe: PromptGroupRecord, failed: PromptGroupRecord) -> Literal["up", "down", "unclear"]:
    """A rollout that was scored shows nothing if it did without the tool or the judge that may be down."""
    calling = [reply for reply in lost_rollouts(failed)[0].replies if reply.message.get("tool_calls")]
    needed = _tools_called(calling[-1:])
    scored = [each for each in probe.completions if each.error is None and needed <= _tools_called(each.replies)]
    lost = lost_rollouts(probe)
    if lost and len(lost) >= len(scored):
        return "down"
    judge_failed = any(number for name, number in failed.figures.items() if name.endswith("/num_failed"))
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

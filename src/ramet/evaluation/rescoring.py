"""Grades saved rollouts again, ours or Gym's, by playing their replies back to the environment.

A group's lines need not be neighbours, so the file is read three times: to find the groups, to grade them, and to write
each line out in its place.
"""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ramet.data.rows import prompt_of, route
from ramet.data.table import Table
from ramet.encoding import dumps
from ramet.envs.base import Environment
from ramet.errors import BadInput, ConfigError, complaint, describe
from ramet.evaluation.resuming import line_at
from ramet.loop.saved_rollouts import completion_of, read_lines, score_fields
from ramet.records import Completion, Prompt, Row, Sampling, Score, Task
from ramet.rollout.gym_form import TASK_INDEX, gym_replies, verdict
from ramet.rollout.manager import RolloutManager, as_finished
from ramet.rollout.replay import Replay

_GROUPS_AT_ONCE = 64
_VERDICT_KEYS = ("reward", "reward_components", "mask_sample", "failure_kind", "failure_reason")


@dataclass(frozen=True, slots=True)
class Rescored:
    lines: int
    changed: int
    unscored: int
    first_error: str | None


class Rescorer:
    """Gym's rollouts drop most of their row, so it is looked up by its prompt in `tables`."""

    def __init__(self, manager: RolloutManager, names: Mapping[str, str], tables: Sequence[Table]) -> None:
        self._manager = manager
        self._names = names
        self._tables = tables
        self._rows: defaultdict[int, list[tuple[Table, int]]] | None = None

    async def run(self, source: Path, output: Path) -> Rescored:
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for number, offset, line in read_lines(source):
            try:
                groups[_group_key(line)].append(offset)
                _replay(line)
            except (BadInput, LookupError, TypeError, AttributeError) as error:
                reason = str(error) if isinstance(error, BadInput) else f"it is no whole rollout ({describe(error)})"
                raise ConfigError(f"{source}, line {number}: {reason}") from error
        if not groups:
            raise ConfigError(f"{source}: there are no rollouts")
        graded: dict[int, Completion] = {}
        with source.open("rb") as file:
            async for results in as_finished(
                (self._grade(file, offsets) for offsets in groups.values()), _GROUPS_AT_ONCE
            ):
                graded |= results
        changed, draft = 0, output.with_name(f".{output.name}.tmp")
        with draft.open("wb") as written:
            for _, offset, line in read_lines(source):
                changed += line.get("reward") != graded[offset].reward
                written.write(dumps(_with_score(line, graded[offset])) + b"\n")
        draft.replace(output)
        errors = [graded[offset].error for offset in sorted(graded) if graded[offset].error]
        return Rescored(len(graded), changed, len(errors), next(iter(errors), None))

    async def _grade(self, file: BinaryIO, offsets: list[int]) -> dict[int, Completion]:
        lines = [line_at(file, offset) for offset in offsets]
        try:
            task = self._task(lines[0])
            environment = self._manager.routes[task.env].environment
            environment.check_row(task.row)
        except Exception as error:
            return dict.fromkeys(offsets, Completion((), (), Score(), error=complaint(error)))
        if len(offsets) > 1 and type(environment).run_rollouts is Environment.run_rollouts:
            # It scores rollouts one by one, so each can have its own row, should their prompts merely be the same.
            alone = await asyncio.gather(*(self._grade(file, [offset]) for offset in offsets))
            return {offset: completion for graded in alone for offset, completion in graded.items()}
        record = await self._manager.run_on(task, list(map(_replay, lines)), Sampling())
        completions = record.completions or [Completion((), (), Score(), error=record.skipped)] * len(lines)
        return {
            offset: Completion((), (), c.score, error=c.error) for offset, c in zip(offsets, completions, strict=True)
        }

    def _task(self, line: dict[str, Any]) -> Task:
        if "turns" in line:
            # The environment adds to the prompt again, so this is the row's, not the saved conversation.
            row, named = line["row"], {"task_source": line["env"]}
            prompt = prompt_of(
                row, next((t.source.system_prompt for t in self._tables if t.source.name == line["source"]), None)
            )
        else:
            row = named = {key: value for key, value in line.items() if key != "response" and key not in _VERDICT_KEYS}
            if (task := self._row_of(prompt := prompt_of(row), row)) is not None:
                return task
        only = set(self._names.values())
        return Task("", only.pop() if len(only) == 1 else route(named, self._names), prompt, row)

    def _row_of(self, prompt: Prompt, kept: Row) -> Task | None:
        if self._rows is None:
            self._rows = defaultdict(list)
            for table in self._tables:
                for index in range(len(table)):
                    self._rows[_prompt_key(table.task(index, "").prompt)].append((table, index))
        tasks = [table.task(index, "") for table, index in self._rows.get(_prompt_key(prompt), ())]
        if any(task.row != tasks[0].row for task in tasks):
            # Rows with one prompt are told apart by what the rollout has kept of its own.
            agree = [
                t
                for t in tasks
                if all(kept[key] == t.row[key] for key in kept.keys() & t.row.keys() - {"responses_create_params"})
            ]
            tasks = [task for task in agree if task.row_index == kept.get(TASK_INDEX)] or agree
            if not tasks or any(task.row != tasks[0].row for task in tasks):
                raise BadInput(
                    "several rows of the data have this prompt, and the rollout does not say which is its own"
                )
        return next(iter(tasks), None)


def _prompt_key(prompt: Prompt) -> int:
    return hash(tuple((message["role"], message["content"]) for message in prompt.messages))


def _group_key(line: dict[str, Any]) -> Hashable:
    if "turns" in line:
        return line["split"], line["step"], line["group_id"], hash(dumps(line["row"]))
    if "response" not in line:
        raise BadInput("it has neither Ramet's `turns` nor Gym's `response`")
    # Without an index, only lines that also agree on their expected answer can be taken for siblings.
    origin = line.get(TASK_INDEX, str(line.get("expected_answer")))
    return origin, str(line.get("agent_ref")), _prompt_key(prompt_of(line))


def _replay(line: dict[str, Any]) -> Replay:
    replies = completion_of(line).replies if "turns" in line else gym_replies(line)
    return Replay(replies, failed=bool(line.get("error" if "turns" in line else "mask_sample")))


def _with_score(line: dict[str, Any], completion: Completion) -> dict[str, Any]:
    previous = {"previous_reward": line.get("reward")}
    if "turns" in line:
        # An advantage belongs to the old rewards.
        return line | score_fields(completion) | previous | ({"advantage": None} if "advantage" in line else {})
    kept = {key: value for key, value in line.items() if key not in _VERDICT_KEYS and not key.startswith("_ng_failure")}
    return kept | verdict(completion) | {"reward": completion.reward} | previous

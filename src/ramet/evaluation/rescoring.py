"""Grades saved rollouts again, ours or Gym's, by playing their replies back to the environment.

A group's lines need not be neighbours, so the file is read three times: to find the groups, to grade them, and to write
each line out in its place.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from ramet.chat.groups import GROUP_ID, OPPONENT, TASK_INDEX, group_key
from ramet.data.rows import prompt_of, route
from ramet.data.table import Table
from ramet.errors import REWARD_RAISED, BadInput, ConfigError, RunError, complaint, describe
from ramet.records import Completion, Metrics, Prompt, Reply, Row, Sampling, Score, Task
from ramet.redaction import MASK, masked
from ramet.rollout.manager import RolloutManager
from ramet.rollout.metrics import RolloutStatistics
from ramet.rollout.replay import Replay
from ramet.runs.finished_groups import line_at
from ramet.runs.saved_rollouts import completion_of, read_lines, saved_row, score_fields
from ramet.runtime.coroutines import as_finished
from ramet.runtime.encoding import dumps
from ramet.runtime.files import replacing

_GROUPS_AT_ONCE = 64
_JUDGED_BY = ("principle", "reference_answer")
_FAILURE_KEYS = (REWARD_RAISED, "mask_sample", "failure_kind", "failure_reason")
_VERDICT_KEYS = ("reward", "reward_components", "raw_reward", "shaping", "previous_reward", *_FAILURE_KEYS)


@dataclass(frozen=True, slots=True)
class Rescored:
    lines: int
    changed: int
    unscored: int
    first_error: str | None
    metrics: Metrics


@dataclass
class Rescorer:
    manager: RolloutManager
    names: Mapping[str, str]
    tables: Sequence[Table]
    """Gym's rollouts drop most of their row, so it is looked up here by its prompt."""
    gym_replies: Callable[[dict[str, Any]], Sequence[Reply]]
    gym_verdict: Callable[[Completion], dict[str, Any]]
    _summary: RolloutStatistics = field(default_factory=RolloutStatistics)

    async def run(self, source: Path, output: Path) -> Rescored:
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        latest: dict[Hashable, Hashable] = {}
        for number, offset, line in read_lines(source):
            try:
                groups[_group_key(line, latest)].append(offset)
                self._replay(line)
            except (BadInput, LookupError, TypeError, AttributeError) as error:
                reason = str(error) if isinstance(error, BadInput) else f"it is no whole rollout ({describe(error)})"
                raise ConfigError(f"{source}, line {number}: {reason}") from error
        if not groups:
            raise ConfigError(f"{source}: there are no rollouts")
        graded: dict[int, Completion] = {}
        with source.open("rb") as file:
            jobs = (self._grade(file, offsets) for offsets in groups.values())
            async for results in as_finished(jobs, _GROUPS_AT_ONCE):
                graded |= results
        errors = [graded[offset].error for offset in sorted(graded) if graded[offset].error]
        if len(errors) == len(graded):
            raise RunError(f"no rollout could be scored. The first: {errors[0]}")
        changed = 0
        with replacing(output) as written:
            for _, offset, line in read_lines(source):
                changed += line.get("reward") != score_fields(graded[offset])["reward"]
                written.write(dumps(masked(self._with_score(line, graded[offset]))) + b"\n")
        return Rescored(len(graded), changed, len(errors), next(iter(errors), None), self._summary.metrics())

    async def _grade(self, file: BinaryIO, offsets: list[int]) -> dict[int, Completion]:
        graded: dict[int, Completion] = {}
        members: dict[int, tuple[Task, Replay, Mapping[str, Any]]] = {}
        row = line_at(file, offsets[0]).get("row")
        for offset in offsets:
            line = line_at(file, offset)
            if "turns" in line:
                line.setdefault("row", row)
            try:
                task = self._task(line)
                self.manager.routes[task.env].environment.check_row(task.row)
                members[offset] = task, self._replay(line), line["details"] if "turns" in line else line
            except Exception as error:
                graded[offset] = Completion((), (), Score(), error=complaint(error))
        if members:
            tasks, replays, details = zip(*members.values(), strict=True)
            group, episodes = self.manager.begin(tasks[0], replays, Sampling())
            for episode, task, saved in zip(episodes, tasks, details, strict=True):
                # Lines that share a prompt may still come from different rows.
                episode.row = task.row
                episode.messages = list(task.prompt.messages)
                episode.runner.recall(episode, saved)
            record = await self.manager.score(await self.manager.conclude(group, episodes))
            self._summary.add(record)
            completions = record.completions or [Completion((), (), Score(), error=record.skipped)] * len(members)
            for offset, completion in zip(members, completions, strict=True):
                graded[offset] = replace(completion, messages=(), replies=())
        return graded

    def _replay(self, line: dict[str, Any]) -> Replay:
        if "turns" in line:
            return Replay(completion_of(line).replies, failed=bool(line.get("error")))
        return Replay(self.gym_replies(line), failed=bool(line.get("mask_sample")))

    def _with_score(self, line: dict[str, Any], completion: Completion) -> dict[str, Any]:
        fields = score_fields(completion)
        previous = {"previous_reward": line.get("reward")}
        if "turns" in line:
            # An advantage belongs to the old rewards.
            return line | fields | previous | ({"advantage": None} if "advantage" in line else {})
        kept = {key: line[key] for key in line if key not in _VERDICT_KEYS and not key.startswith("_ng_failure")}
        shaped = {key: fields[key] for key in ("reward", "raw_reward", "shaping")}
        components = {"reward_components": fields["components"]} if fields["components"] else {}
        return kept | self.gym_verdict(completion) | shaped | components | previous

    def _task(self, line: dict[str, Any]) -> Task:
        if "turns" not in line:
            return replace(self._gym_task(line), validating=line.get(OPPONENT) is not None, opponent=line.get(OPPONENT))
        validating = line.get("opponent") is not None or line["split"] == "validation"
        return replace(self._saved_task(line), validating=validating, opponent=line.get("opponent"))

    def _saved_task(self, line: dict[str, Any]) -> Task:
        # The environment adds to the prompt again, so this is the row's, not the saved conversation.
        tables = [table for table in self.tables if table.source.name == line["source"]]
        if MASK in line["answer"]:
            raise BadInput("a secret was masked in its answer")
        row = _with_secrets(line, tables) if MASK.encode() in dumps(line["row"]) else line["row"]
        prompt = tables[0].prompt(row) if tables else prompt_of(row)
        return Task("", self._route({"task_source": line["env"]}), prompt, row, line["source"], line["row_index"])

    def _gym_task(self, line: dict[str, Any]) -> Task:
        row = {key: value for key, value in line.items() if key != "response" and key not in _VERDICT_KEYS}
        prompt = prompt_of(row)
        task = self._row_of(prompt, row)
        if task is None:
            return Task("", self._route(row), prompt, row, "Gym's data", row.get(TASK_INDEX) or 0)
        return replace(task, row=task.row | {key: row[key] for key in _JUDGED_BY if row.get(key) is not None})

    def _route(self, row: Row) -> str:
        only = set(self.names.values())
        return only.pop() if len(only) == 1 else route(row, self.names)

    @cached_property
    def _rows(self) -> dict[int, list[tuple[Table, int]]]:
        rows = defaultdict(list)
        for table in self.tables:
            for index in range(len(table)):
                rows[_prompt_key(table.task(index, "").prompt)].append((table, index))
        return rows

    def _row_of(self, prompt: Prompt, kept: Row) -> Task | None:
        tasks = [table.task(index, "") for table, index in self._rows.get(_prompt_key(prompt), ())]
        if any(task.row != tasks[0].row for task in tasks):
            # Rows with one prompt are told apart by what the rollout has kept of its own.
            keys = kept.keys() - {"responses_create_params"}
            agree = [task for task in tasks if all(kept[key] == task.row[key] for key in keys & task.row.keys())]
            tasks = [task for task in agree if task.row_index == kept.get(TASK_INDEX)] or agree
            if not tasks or any(task.row != tasks[0].row for task in tasks):
                problem = "several rows of the data have this prompt, and the rollout does not say which is its own"
                raise BadInput(problem)
        return next(iter(tasks), None)


def _prompt_key(prompt: Prompt) -> int:
    return hash(tuple((message["role"], message["content"]) for message in prompt.messages))


def _with_secrets(line: dict[str, Any], tables: Sequence[Table]) -> Row:
    for table in tables:
        row = table.row_at(line["row_index"])
        if row is not None and saved_row(row) == line["row"]:
            return row
    raise BadInput("a secret was masked in its row, and the config's data no longer has that row in its place")


def _group_key(line: dict[str, Any], latest: dict[Hashable, Hashable]) -> Hashable:
    """`latest` has the key of the last row under each id, for the lines that leave theirs out."""
    if "turns" in line:
        place = line["split"], line["step"], line["group_id"]
        if "row" in line:
            latest[place] = place, hash(dumps(line["row"]))
        if place not in latest:
            raise BadInput("its row is saved in the first line of its group, which is missing")
        return latest[place]
    if "response" not in line:
        raise BadInput("it has neither Ramet's `turns` nor Gym's `response`")
    # Without an id or an index, only lines that also agree on their expected answer can be taken for siblings.
    named = any(line.get(key) is not None for key in (GROUP_ID, TASK_INDEX, "prompt_id"))
    routed = str(line.get("agent_ref")), str(line.get("task_source"))
    return group_key(line), routed, named or (str(line.get("expected_answer")), str(line.get("reference_answer")))

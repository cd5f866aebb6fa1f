"""Grades saved rollouts again, ours or Gym's, by playing their replies back to the environment.

A group's lines need not be neighbours, so the file is read three times: to find the groups, to grade them, and to write
each line out in its place.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from ramet.chat.groups import GROUP_ID, OPPONENT, TASK_INDEX, group_key
from ramet.data.rows import prompt_of, route
from ramet.data.table import Table
from ramet.errors import REWARD_RAISED, BadInput, ConfigError, RunError, complaint, describe
from ramet.integrations.gym.rollouts import gym_replies, verdict
from ramet.records import Completion, Metrics, Prompt, Row, Sampling, Score, Task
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
_VERDICT_KEYS = (
    REWARD_RAISED,
    "reward",
    "reward_components",
    "mask_sample",
    "failure_kind",
    "failure_reason",
    "raw_reward",
    "shaping",
    "previous_reward",
)


@dataclass(frozen=True, slots=True)
class Rescored:
    lines: int
    changed: int
    unscored: int
    first_error: str | None
    metrics: Metrics


class Rescorer:
    """Gym's rollouts drop most of their row, so it is looked up by its prompt in `tables`."""

    def __init__(self, manager: RolloutManager, names: Mapping[str, str], tables: Sequence[Table]) -> None:
        self._manager = manager
        self._names = names
        self._tables = tables
        self._summary = RolloutStatistics()
        self._rows: defaultdict[int, list[tuple[Table, int]]] | None = None

    async def run(self, source: Path, output: Path) -> Rescored:
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        latest: dict[Hashable, Hashable] = {}
        for number, offset, line in read_lines(source):
            try:
                groups[_group_key(line, latest)].append(offset)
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
        errors = [graded[offset].error for offset in sorted(graded) if graded[offset].error]
        if len(errors) == len(graded):
            raise RunError(f"no rollout could be scored. The first: {errors[0]}")
        changed = 0
        with replacing(output) as written:
            for _, offset, line in read_lines(source):
                changed += line.get("reward") != score_fields(graded[offset])["reward"]
                written.write(dumps(masked(_with_score(line, graded[offset]))) + b"\n")
        return Rescored(len(graded), changed, len(errors), next(iter(errors), None), self._summary.metrics())

    async def _grade(self, file: BinaryIO, offsets: list[int]) -> dict[int, Completion]:
        graded: dict[int, Completion] = {}
        members: dict[int, tuple[Task, Replay]] = {}
        row = line_at(file, offsets[0]).get("row")
        for offset in offsets:
            line = line_at(file, offset)
            if "turns" in line:
                line.setdefault("row", row)
            try:
                task = self._task(line)
                self._manager.routes[task.env].environment.check_row(task.row)
                members[offset] = task, _replay(line)
            except Exception as error:
                graded[offset] = Completion((), (), Score(), error=complaint(error))
        if members:
            tasks, replays = zip(*members.values(), strict=True)
            group, episodes = self._manager.begin(tasks[0], replays, Sampling())
            for episode, task in zip(episodes, tasks, strict=True):
                # Lines that share a prompt may still come from different rows.
                episode.row, episode.messages = task.row, list(task.prompt.messages)
            record = await self._manager.score(await self._manager.conclude(group, episodes))
            self._summary.add(record)
            completions = record.completions or [Completion((), (), Score(), error=record.skipped)] * len(members)
            graded |= {
                at: replace(each, messages=(), replies=()) for at, each in zip(members, completions, strict=True)
            }
        return graded

    def _task(self, line: dict[str, Any]) -> Task:
        task = self._saved_task(line) if "turns" in line else self._gym_task(line)
        opponent = line.get("opponent" if "turns" in line else OPPONENT)
        return replace(
            task,
            validating=opponent is not None or ("turns" in line and line["split"] == "validation"),
            opponent=opponent,
        )

    def _saved_task(self, line: dict[str, Any]) -> Task:
        # The environment adds to the prompt again, so this is the row's, not the saved conversation.
        tables = [table for table in self._tables if table.source.name == line["source"]]
        if MASK in line["answer"]:
            raise BadInput("a secret was masked in its answer")
        row = _with_secrets(line, tables) if MASK.encode() in dumps(line["row"]) else line["row"]
        prompt = tables[0].prompt(row) if tables else prompt_of(row)
        return Task("", self._route({"task_source": line["env"]}), prompt, row)

    def _gym_task(self, line: dict[str, Any]) -> Task:
        row = {key: value for key, value in line.items() if key != "response" and key not in _VERDICT_KEYS}
        if (task := self._row_of(prompt := prompt_of(row), row)) is None:
            return Task("", self._route(row), prompt, row)
        return replace(task, row=task.row | {key: row[key] for key in _JUDGED_BY if row.get(key) is not None})

    def _route(self, row: Row) -> str:
        only = set(self._names.values())
        return only.pop() if len(only) == 1 else route(row, self._names)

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


def _replay(line: dict[str, Any]) -> Replay:
    replies = completion_of(line).replies if "turns" in line else gym_replies(line)
    return Replay(replies, failed=bool(line.get("error" if "turns" in line else "mask_sample")))


def _with_score(line: dict[str, Any], completion: Completion) -> dict[str, Any]:
    previous = {"previous_reward": line.get("reward")}
    if "turns" in line:
        # An advantage belongs to the old rewards.
        return line | score_fields(completion) | previous | ({"advantage": None} if "advantage" in line else {})
    kept = {key: value for key, value in line.items() if key not in _VERDICT_KEYS and not key.startswith("_ng_failure")}
    fields = score_fields(completion)
    shaped = {key: fields[key] for key in ("reward", "raw_reward", "shaping")}
    components = {"reward_components": fields["components"]} if fields["components"] else {}
    return kept | verdict(completion) | shaped | components | previous

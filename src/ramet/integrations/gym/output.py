"""An evaluation's rollouts as the files of Gym's collector."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ramet.chat.groups import OPPONENT, TASK_INDEX
from ramet.integrations.gym.entries import AGENTS
from ramet.integrations.gym.rollouts import ROLLOUT_INDEX, aggregate, gym_rollout
from ramet.records import Task
from ramet.redaction import masked
from ramet.runs.saved_rollouts import completion_of, read_lines, saved_row
from ramet.runtime.encoding import dumps
from ramet.runtime.files import replacing


def write_gym_files(rollouts: Path, output: Path, tasks: Iterable[Task], model: str) -> None:
    known = {task.group_id: (index, task) for index, task in enumerate(tasks)}
    scores: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    with ExitStack() as stack:
        scored, failed, inputs, summary = (stack.enter_context(replacing(path)) for path in gym_paths(output))
        for _, _, line in read_lines(rollouts):
            index, task = known[line["group_id"]]
            task = replace(task, row=saved_row(task.row))
            place = {TASK_INDEX: index, ROLLOUT_INDEX: line["index"], "agent_ref": {"type": AGENTS, "name": task.env}}
            rollout = masked(gym_rollout(completion_of(line), task, model)) | place
            if line["opponent"] is not None:
                rollout[OPPONENT] = line["opponent"]
            (failed if line["error"] else scored).write(dumps(rollout) + b"\n")
            inputs.write(
                dumps(task.row | {"responses_create_params": rollout["responses_create_params"]} | place) + b"\n"
            )
            numbers = {
                key: value
                for key, value in rollout.items()
                if key not in task.row and not isinstance(value, dict | list)
            }
            scores[task.env].append(numbers | place | {"response": {"usage": rollout["response"]["usage"]}})
        metrics = [{"agent_ref": {"name": name}, **aggregate(lines)} for name, lines in scores.items()]
        summary.write(json.dumps(metrics, indent=1).encode())


def gym_paths(output: Path) -> list[Path]:
    endings = ("_failures.jsonl", "_materialized_inputs.jsonl", "_aggregate_metrics.json")
    return [output, *(output.with_name(output.stem + ending) for ending in endings)]

"""A rollout as a line of JSON, and back.

A turn's `prompt_ids` leave out the `kept` ids that it shares with the turn before, so a line grows with the turns and
not with their square. A large `row` is only in the first line of its group.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ramet.chat.messages import logprobs_of
from ramet.errors import BadInput, ConfigError
from ramet.ids import Ids
from ramet.records import Completion, PromptGroupRecord, Reply, Row, Score, Task, Turn
from ramet.redaction import masked, secrets_in_row
from ramet.runtime.encoding import dumps, loads

_LARGEST_REPEATED_ROW = 2048


def identity(task: Task) -> dict[str, Any]:
    return {name: getattr(task, name) for name in ("group_id", "env", "source", "row_index", "epoch")}


def saved_row(row: Row) -> Row:
    """As it reads when it has been saved."""
    saved: Row = loads(dumps(masked(row, secrets_in_row(row))))
    return saved


def rollout_lines(record: PromptGroupRecord, extras: Callable[[int], Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """`extras` gives further fields for the rollout of each index."""
    task = record.task
    row = {"row": masked(task.row, secrets_in_row(task.row))}
    repeats_row = len(dumps(row)) <= _LARGEST_REPEATED_ROW
    for index, completion in enumerate(record.completions):
        yield {
            **identity(task),
            "index": index,
            "answer": completion.answer,
            **score_fields(completion),
            **extras(index),
            "truncated": completion.truncated,
            "end_reason": completion.end_reason,
            "tool_errors": completion.tool_errors,
            "group_metrics": record.metrics,
            "opponent": task.opponent,
            **(row if repeats_row or index == 0 else {}),
            "messages": completion.messages,
            **({"tools": completion.tools} if completion.tools else {}),
            "turns": list(_turn_fields(completion)),
        }


def score_fields(completion: Completion) -> dict[str, Any]:
    score, shaped = completion.score, completion.shaped
    return {
        "reward": shaped and shaped.reward,
        "raw_reward": score.reward,
        "shaping": shaped.changes if shaped else {},
        "components": shaped.components if shaped else {},
        "raw_components": score.components,
        "turn_advantages": shaped.advantages if shaped else (),
        "metrics": score.metrics,
        "details": score.details,
        "error": completion.error,
        "fault": completion.fault,
        **({"role": score.role} if score.role else {}),
    }


def _turn_fields(completion: Completion) -> Iterator[dict[str, Any]]:
    earlier = None
    for reply in completion.replies:
        turn = reply.turn
        kept = turn.kept_from(earlier) if earlier else 0
        yield {
            "kept": kept,
            "prompt_ids": turn.prompt_ids[kept:].tolist(),
            "token_ids": turn.token_ids.tolist(),
            "logprobs": list(turn.logprobs),
            "versions": list(turn.versions),
            "finish_reason": turn.finish_reason,
            "usage": turn.usage,
            "message": reply.message,
        }
        earlier = turn


def completion_of(line: dict[str, Any]) -> Completion:
    """With its raw score, as it was before shaping."""
    replies: list[Reply] = []
    turn = None
    for saved in line["turns"]:
        before = turn.prompt_ids + turn.token_ids if turn else Ids()
        prompt_ids = before[: saved["kept"]] + saved["prompt_ids"]
        token_ids, logprobs = Ids(saved["token_ids"]), logprobs_of(saved["logprobs"])
        usage = saved["usage"] and tuple(saved["usage"])
        turn = Turn(prompt_ids, token_ids, logprobs, saved["versions"], saved["finish_reason"], usage).after(turn)
        replies.append(Reply(saved["message"], turn))
    metrics = {name: value for name, value in line["metrics"].items() if value is not None}
    score = Score(line["raw_reward"], line["raw_components"], metrics, line["details"], role=line.get("role"))
    ending = {name: line[name] for name in ("end_reason", "tool_errors", "error", "fault")}
    return Completion(tuple(line["messages"]), tuple(replies), score, **ending)


def read_lines(path: Path, *, torn_end: bool = False) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """(line number, offset, object) for each line that is not blank. A last line may be `torn` by a kill."""
    try:
        with path.open("rb") as file:
            offset = 0
            for number, text in enumerate(file, 1):
                if torn_end and not text.endswith(b"\n"):
                    return
                if text.strip():
                    yield number, offset, _object(text, f"{path}, line {number}")
                offset += len(text)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror or error}") from error


def _object(text: bytes, where: str) -> dict[str, Any]:
    try:
        line = loads(text)
    except BadInput as error:
        raise ConfigError(f"{where}: {error}") from error
    if not isinstance(line, dict):
        raise ConfigError(f"{where}: it should be an object")
    return line

"""Grades answers with a built-in environment, by the path that `ramet rescore` takes."""

import tempfile
from pathlib import Path

import pytest

import ramet
from ramet.runtime.encoding import dumps
from support.project import read_lines

GYM_DATA = Path(__file__).parents[3] / "shared" / "gym-data"
needs_gym_data = pytest.mark.skipif(
    not GYM_DATA.is_dir(), reason="needs NeMo Gym's example data, which is not ours to ship"
)


def said(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def rescored(environment, rollouts, **config):
    with tempfile.TemporaryDirectory() as scratch:
        source, output = Path(scratch, "in.jsonl"), Path(scratch, "out.jsonl")
        source.write_bytes(b"".join(dumps(rollout) + b"\n" for rollout in rollouts))
        ramet.rescore({"env": {"main": environment}, **config}, rollouts=source, output=output, quiet=True)
        return read_lines(output)


def grade(environment, cases):
    """Each case is a row, and an answer or a list of output items."""
    rollouts = (
        {"responses_create_params": {"input": "Question"}, "_ng_task_index": index, **row}
        | {"response": {"output": [said(answer)] if isinstance(answer, str) else answer}}
        for index, (row, answer) in enumerate(cases)
    )
    return rescored(environment, rollouts)


def assert_rewards(environment, cases):
    """Each case is a row, an answer and its reward. They share one environment, whose workers are slow to start."""
    found = grade(environment, [(row, answer) for row, answer, _ in cases])
    assert [
        (*case[:2], line["reward"], line.get("failure_reason"))
        for case, line in zip(cases, found, strict=True)
        if line["reward"] != case[2]
    ] == []
    return found

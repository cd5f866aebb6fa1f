"""Plays scripted replies to the environment, so no model is needed. Its tool really runs."""

import json
from pathlib import Path
from typing import Any

import pytest

import ramet

CONFIG = Path(__file__).with_name("config.yaml")
ROW = {"prompt": "Count the boxes on shelf 7.", "shelf": 7, "boxes": 34}


def call(name: str, **arguments: Any) -> list[dict[str, Any]]:
    return [
        {"type": "function_call", "call_id": "1", "name": name, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": "1", "output": ""},  # The tool's own result takes its place.
    ]


def say(text: str) -> list[dict[str, Any]]:
    return [{"role": "assistant", "content": text}]


def reward_of(replies: list[dict[str, Any]], folder: Path) -> Any:
    rollouts, scored = folder / "rollouts.jsonl", folder / "scored.jsonl"
    rollouts.write_text(json.dumps(ROW | {"response": {"output": replies}}))
    ramet.rescore(CONFIG, rollouts=rollouts, output=scored, quiet=True)
    return json.loads(scored.read_bytes())["reward"]


@pytest.mark.parametrize(
    ("replies", "reward"),
    [
        pytest.param(call("count", shelf=7) + say("We have 34."), 1.0, id="counts and answers"),
        pytest.param(call("count", shelf=7) + say("We have 43."), 0.3, id="misreads the count"),
        pytest.param(call("count", shelf=7) + say("33, 34 or 35."), 0.3, id="hedges"),
        pytest.param(call("count", shelf=41) + say("We have 52."), 0.0, id="counts another shelf"),
        pytest.param(say("We have 52."), 0.0, id="guesses"),
    ],
)
def test_the_reward(replies: list[dict[str, Any]], reward: float, tmp_path: Path) -> None:
    assert reward_of(replies, tmp_path) == pytest.approx(reward)

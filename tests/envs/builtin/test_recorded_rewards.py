"""The built-in graders on NeMo Gym's own example rollouts."""

import pytest

from support.grading import GYM_DATA, needs_gym_data, rescored
from support.project import read_lines

# Where the data's README says that a recorded reward is not what Gym's present rules give.
CORRECTED = {("mcqa", 2): 1.0, ("math_with_judge", 1): 1.0}


@needs_gym_data
@pytest.mark.parametrize(
    ("folder", "kind", "detail"),
    [
        ("mcqa", "mcqa", "expected_answer"),
        ("math_with_judge", "math", "library_reward"),
        ("string_match", "string_match", "extracted_answer"),
        ("reasoning_gym", "reasoning_gym", "task_name"),
        ("code_gen", "code", "result"),
        ("wmt_translation", "translation", "generation"),
        ("instruction_following", "instruction_following", "follow_instruction_list"),
        ("example_session_state_mgmt", "counter", "reward"),
    ],
)
@pytest.mark.slow
def test_the_recorded_rewards_are_reproduced(folder, kind, detail):
    recorded = read_lines(GYM_DATA / folder / "example_rollouts.jsonl")
    bare = [{key: line[key] for key in ("responses_create_params", "response")} for line in recorded]
    found = rescored({"type": kind}, bare, data={"train": {"path": GYM_DATA / folder / "example.jsonl", "env": "main"}})
    expected = [CORRECTED.get((folder, index), line["reward"]) for index, line in enumerate(recorded)]
    assert [line["reward"] for line in found] == pytest.approx(expected)
    assert [line[detail] for line in found] == [line[detail] for line in recorded]

"""Each kind of action, against a running server of the real `openenv`."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

import support
from ramet import RunError
from support.endpoint import last_text
from support.engines import script_replies
from support.vf import turn_of

pytestmark = [pytest.mark.slow, pytest.mark.peer("RAMET_OPENENV_VENV")]

FUNCTIONS = """
def show(observation, row):
    return f"{row['id']} is at {observation['position']}"

def parse(answer, observation):
    return {"direction": "right", "paces": 3 - observation["position"]} if answer == "run" else "say run"
"""


@pytest.fixture(scope="module")
def games():
    python = Path(os.environ["RAMET_OPENENV_VENV"], "bin", "python")
    script = Path(support.__file__).with_name("openenv_games.py")
    quiet = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    with subprocess.Popen([python, "-P", script], stdout=subprocess.PIPE, text=True, env=quiet) as server:
        try:
            yield f"ws://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@pytest.fixture
def play(project, endpoint, games):
    """One evaluated rollout, in which the model gives these replies, the last of them for good."""

    def play(game, *replies, **settings):
        project.write_rows("train.jsonl", [{"prompt": "Play.", "id": 7}])
        project.configure(env={"main": {"openenv": {"url": f"{games}/{game}", **settings}, "max_rollout_turns": 5}})
        project.ask(endpoint)
        endpoint.script = lambda request: replies[min(turn_of(request), len(replies) - 1)]
        (line,) = project.evaluate().rollouts("validation")
        return line

    return play


def calling(name, *arguments):
    functions = [{"name": name, "arguments": json.dumps(each)} for each in arguments]
    calls = [{"id": f"c{index}", "type": "function", "function": each} for index, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def told(line):
    return [message["content"] for message in line["messages"] if message["role"] != "assistant"]


def test_a_single_text_field_takes_the_reply_and_step_rewards_add_up(play, endpoint):
    line = play("guessing", "3", "many", "5", "0", reset={"top": 0})
    assert told(line)[:2] == ["Play.\n\nUp to 0, and it is 0.", "No."] and told(line)[3:] == ["No.", "Right."]
    assert told(line)[2].startswith("Error: invalid literal for int()")
    assert (line["reward"], line["tool_errors"], line["metrics"]) == (0.5, 1, {"steps": 3, "done": 1})
    assert not endpoint.requests[0].get("tools")


def test_an_episode_that_meets_a_limit_keeps_what_it_earned(play):
    line = play("guessing/ws", "3", reset={"top": 0})
    assert (line["reward"], line["end_reason"], line["metrics"]["done"]) == (-1.25, "max_turns", 0)


def test_other_actions_are_a_tool_or_json_and_an_invalid_one_is_the_models_to_read(play, endpoint):
    right = {"direction": "right", "paces": 2}
    replies = calling("act", right | {"paces": 9}), "Hm.", 'So: {"direction": "left"}', calling("act", *[right] * 3)
    line = play("corridor", *replies)
    assert told(line) == [
        'Play.\n\nposition: 0\nwalls: ["left"]',
        "Error: the action is not valid: paces: Input should be less than or equal to 3",
        "Error: your reply holds no action; call the tool act",
        "position: -1",
        "position: 1",
        "position: 3",
        "The episode is over.",
    ]
    assert (line["reward"], line["tool_errors"]) == (3, 2)
    (tool,) = (each["function"] for each in endpoint.requests[0]["tools"])
    assert tool["description"] == "Walk along the corridor." and [*tool["parameters"]["properties"]] == [*right]


def test_an_action_whose_validator_ends_the_session_is_still_the_models_fault(play):
    line = play("corridor", calling("act", {"direction": "right"}, {"direction": "right", "paces": 0}))
    assert (line["reward"], line["error"], line["tool_errors"]) == (1, None, 1)
    assert told(line)[-1] == "Error: the action is not valid"


def test_an_mcp_environment_offers_its_tools_until_the_model_answers(play, endpoint):
    line = play("till", calling("add", {"amount": 2}, {"amount": -1}), calling("add", {"amount": 3}), "Paid.")
    assert told(line)[:2] == ["Play.", "2 coins"] and told(line)[3:] == ["5 coins"]
    assert re.fullmatch("Error: .*no refunds", told(line)[2])
    assert (line["reward"], line["tool_errors"], line["answer"]) == (5, 1, "Paid.")
    assert [each["function"]["description"] for each in endpoint.requests[0]["tools"]] == ["Put coins in."]


def test_the_users_functions_show_observations_and_read_actions(project, play):
    project.write("words.py", FUNCTIONS)
    line = play("corridor", "walk", "run", observation="words.py:show", action="words.py:parse")
    assert told(line) == ["Play.\n\n7 is at 0", "Error: say run", "7 is at 3"] and line["reward"] == 3


def test_a_session_answers_the_servers_pings_during_a_long_model_call(project, endpoint, games):
    project.write_rows("train.jsonl", [{"prompt": "Play.", "reset": {"top": 0}}])
    project.configure(env={"main": {"openenv": {"url": f"{games}/guessing"}}})
    project.ask(endpoint)
    endpoint.script = lambda request: time.sleep(3) or "0"
    assert project.evaluate().column("reward", "validation") == [1] and len(endpoint.requests) == 1


def test_siblings_face_one_problem_each_draw_has_its_own_and_rescoring_finds_it_again(project, endpoint, games):
    project.write_rows("train.jsonl", [{"prompt": "Play.", "reset": {"top": 10**6}}] * 3)
    project.configure(env={"main": {"openenv": {"url": f"{games}/guessing", "reset": {"top": 1}}}})
    project.ask(endpoint)
    endpoint.script = lambda request: re.findall(r"it is (\d+)", last_text(request))[0]
    run = project.evaluate("grpo.val_num_generations_per_prompt=4")
    lines = run.rollouts("validation")
    assert len({(line["group_id"], line["answer"]) for line in lines}) == len({line["answer"] for line in lines}) == 3
    (saved,) = run.path.glob("rollouts/validation_*")
    assert (
        [line["reward"] for line in lines] == [line["reward"] for line in project.rescore(saved, "seed=5")] == [1] * 12
    )
    with pytest.raises(RunError, match="does not begin with the observation that the saved rollout answered"):
        project.rescore(saved, "env.main.openenv.reset.seed=1")


@pytest.mark.parametrize("game", ["guessing", "guessing-in-threes"])
def test_training_queues_for_sessions_and_no_batch_waits_for_the_queue(project, games, monkeypatch, game):
    script_replies(monkeypatch, ["0", "1"], then="0")
    openenv = {"url": f"{games}/{game}", "reset": {"top": 0}}
    project.configure(env={"main": {"openenv": openenv, "max_rollout_turns": 2}})
    run = project.train("grpo.max_num_steps=1")
    assert sorted(line["reward"] for line in run.rollouts()) == [0.75] * 6 + [1] * 6
    assert "kept a batch waiting" not in run.log() and "num_infrastructure_retries" not in run.metrics()[0]

"""Episodes with tools, state and a user who replies."""

import asyncio
import json
from dataclasses import replace
from typing import Literal

import pytest

import ramet
from ramet.chat.messages import tools_of
from ramet.envs.functions import RewardFunction
from support.engines import ScriptedEngine
from support.models import TEMPLATE, TOOL_TEMPLATE
from support.rollouts import manager_for, play, run, task, tool_call


def divide(a: float, b: float, rounding: Literal["down", "none"] = "none") -> float:
    """Divide one number by another.

    Args:
        b: The divisor.
    """
    return a // b if rounding == "down" else a / b


class Notebook(ramet.Environment):
    tools = (divide,)

    def __init__(self):
        self.released = []

    async def start(self, episode):
        episode.state["notes"] = []

    @ramet.tool
    async def note(self, text: str, episode: ramet.Episode) -> list[str]:
        """Write a note."""
        if text == "offline":
            raise RuntimeError("the notebook is away") from ConnectionError()
        if text == "hang":
            await asyncio.sleep(60)
        episode.state["notes"].append(text)
        return episode.state["notes"]

    def score(self, episode):
        return len(episode.state["notes"])

    async def release(self, episode):
        self.released.append(episode.state)


def results(completion):
    return [message["content"] for message in completion.messages if message["role"] == "tool"]


def test_a_function_describes_itself_to_the_model():
    engine = ScriptedEngine(lambda prompt, _: "ok" if prompts.append(prompt) is None else "")
    prompts = []
    run(manager_for(Notebook(), engine, context=4000), count=1)
    divide_schema, note_schema = map(json.loads, prompts[0].split("<end>")[0].splitlines()[1:])
    assert divide_schema == {
        "name": "divide",
        "description": "Divide one number by another.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "number"},
                "b": {"type": "number", "description": "The divisor."},
                "rounding": {"type": "string", "enum": ["down", "none"], "default": "none"},
            },
            "required": ["a", "b"],
        },
    }
    assert list(note_schema["parameters"]["properties"]) == ["text"]


@pytest.mark.parametrize("template", [TEMPLATE, TOOL_TEMPLATE], ids=["no tool support", "tool support"])
def test_an_episode_reaches_the_environment_in_openai_form(template):
    first = "<think>Two things.</think>" + tool_call("divide", a=7, b=2) + tool_call("note", text="x")
    completion = play(Notebook(), first, "3.5", template=template)
    _, asking, one, two, final = completion.messages
    assert (asking["content"], asking["reasoning_content"]) == ("", "Two things.")
    assert asking["tool_calls"][0]["function"] == {"name": "divide", "arguments": '{"a": 7, "b": 2}'}
    assert [one["tool_call_id"], two["tool_call_id"]] == [call["id"] for call in asking["tool_calls"]]
    assert results(completion) == ["3.5", '["x"]'] and final == {"role": "assistant", "content": "3.5"}
    assert (completion.reward, completion.end_reason, completion.branches) == (1, "completed", 0)


@pytest.mark.parametrize("template", [TEMPLATE, TOOL_TEMPLATE], ids=["no tool support", "tool support"])
@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ('<tool_call>{"name": "divide", "arguments": {"a": 1,</tool_call>', "not valid JSON"),
        ('<tool_call>{"name": "divide", "arguments": [1]}</tool_call>', "should be a JSON object"),
        ('<tool_call>{"arguments": {}}</tool_call>', 'with a "name"'),
        (tool_call("score"), "there is no tool 'score'; the tools are divide, note"),
        (tool_call("divide", a="one"), "a: Input should be a valid number"),
        (tool_call("note", text="x", episode=1), "episode: Extra inputs are not permitted"),
        (tool_call("divide", a=1, b=0), "ZeroDivisionError"),
    ],
)
def test_a_bad_call_is_an_error_that_the_model_can_read(reply, error, template):
    """Failure mode 6."""
    completion = play(Notebook(), reply, tool_call("note", text="x"), "Done", template=template)
    assert results(completion)[0].startswith("Error: ") and error in results(completion)[0]
    assert (completion.reward, completion.tool_errors, completion.branches) == (1, 1, 0)


def test_two_calls_are_an_error_where_the_template_takes_one():
    guard = "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('One call!') }}{% endfor %}"
    completion = play(Notebook(), 2 * tool_call("note", text="x"), "Done", template=guard + TOOL_TEMPLATE)
    assert (results(completion), completion.reward) == (["Error: make one tool call at a time"], 0)


def test_only_the_tools_that_a_row_declares_can_be_called():
    narrowed = replace(task(), prompt=replace(task().prompt, tools=tools_of([{"name": "divide"}])))
    completion = play(Notebook(), tool_call("note", text="x"), "Done", one_task=narrowed)
    assert completion.reward == 0 and "there is no tool 'note'" in results(completion)[0]


def test_a_call_drafted_in_the_reasoning_is_not_run():
    """Failure mode 15."""
    completion = play(Notebook(), f"<think>{tool_call('note', text='x')} No, 5.</think>6")
    assert (completion.answer, completion.reward, len(completion.turns)) == ("6", 0, 1)


@pytest.mark.parametrize(
    ("reply", "options", "reason", "reward"),
    [
        ("Done", {}, "completed", 0),
        (tool_call("note", text="x"), {"max_turns": 3}, "max_turns", 3),
        (tool_call("note", text="x") + " and more", {"max_new_tokens": 66}, "length", 0),
        (tool_call("note", text="x" * 300), {"context": 1200}, "context", 1),
        (tool_call("note", text="offline"), {}, "error", None),
        (tool_call("note", text="hang"), {"timeout_s": 0.1}, "error", None),
    ],
)
def test_every_ending_is_recorded_and_releases_the_state(reply, options, reason, reward):
    environment = Notebook()
    completion = play(environment, reply, **options)
    assert (completion.end_reason, completion.reward) == (reason, reward)
    assert environment.released == [{}] * (4 if reason == "error" else 1)  # One for each attempt.


def test_episodes_do_not_share_state():
    engine = ScriptedEngine(lambda prompt, _: "Done" if "<tool_response>" in prompt else tool_call("note", text="x"))
    assert run(manager_for(Notebook(), engine, context=4000)).rewards == [1] * 4


def test_the_environment_can_reply_as_the_user():
    class Insisting(Notebook):
        async def respond(self, episode):
            return None if episode.state["notes"] else "Please write it down."

    completion = play(Insisting(), "No", tool_call("note", text="x"), "Done")
    assert "".join(message["role"][0] for message in completion.messages) == "uauata"


@pytest.mark.parametrize("together", [False, True])
def test_a_reward_function_can_have_tools(together):
    environment = RewardFunction(
        lambda given, row: map(float, given) if together else float(given), [divide], together=together
    )
    completion = play(environment, tool_call("divide", a=7, b=2, rounding="down"), "3")
    assert (results(completion), completion.reward) == (["3.0"], 3)

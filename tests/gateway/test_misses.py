"""An agent that fails after a reply that missed its request is the model's fault, and is trained on."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

import ramet
from ramet.chat.messages import tools_of
from ramet.errors import Runaway
from ramet.gateway.agents import AgentRunner
from ramet.gateway.server import Gateway
from ramet.gateway.services import Services
from ramet.judges.attached import Judge
from ramet.judges.settings import GroupJudgeSettings
from ramet.records import Sampling
from ramet.redaction import hiding
from ramet.runtime.servers.launcher import Fleet
from support.gateway import HELLO, calling, played_by, scripted
from support.models import TOOL_TEMPLATE, tiny_tokenizer
from support.rollouts import manager_for, play, task, tool_call

SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
TYPED = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "final", "parameters": SCHEMA}}]}


def group_of(agent, replies, *, reward=lambda answer, row: 1.0, count=1, together=False, **route):
    async def play_at(url, _):
        async with calling(url) as http:
            return await agent(http)

    async def main():
        runner, gateway = AgentRunner(play_at, 1, reward, together=together), Gateway()
        async with gateway.serving() as url:
            await runner.connect(Services(gateway, url, {}, True, Fleet(), Path("logs")))
            manager = manager_for(runner, scripted(*replies), tokenizer=tiny_tokenizer(TOOL_TEMPLATE), context=1000)
            manager.routes["main"] = replace(manager.routes["main"], **route)
            return await manager.run(task(), count, Sampling(), infra_attempts=1)

    return asyncio.run(main())


def failing(request, error=None, calls=1):
    async def agent(http):
        for turn in range(calls):
            await http.post("chat/completions", {"messages": HELLO * (turn + 1), **request})
        raise error or ValueError("The agent cannot go on")

    return agent


@pytest.mark.parametrize(
    ("asked", "replies", "miss"),
    [
        (TYPED, ["42"], "does not fit the response format: $ breaks `type`"),
        (TYPED, ['```json\n{"sum": 42}\n```'], "is not JSON"),
        (TYPED, ['{"sum": "many"}'], "$.sum breaks `type`"),
        (TYPED | {"n": 2}, ["{}", '{"sum": 42}'], "$ breaks `required`"),
        ({"response_format": {"type": "json_object"}}, ["[]"], "$ breaks `type`"),
        (TOOLS, [tool_call("final", sum="many")], "the arguments of final do not fit its schema"),
        (TOOLS, [tool_call("made_up")], "invalid tool call"),
        (TOOLS | {"tool_choice": "required"}, ["42"], "invalid tool call"),
        ({}, [""], "the reply is empty"),
    ],
)
def test_a_miss_earns_nothing_although_the_reward_would_pay_it(asked, replies, miss):
    record = group_of(failing(asked), replies)
    (completion,) = record.usable.values()
    assert completion.reward == 0 and miss in completion.score.details["missed_request"]
    assert not any(record.metrics.values())


@pytest.mark.parametrize(
    ("agent", "replies"),
    [
        (failing(TYPED), ['{"sum": 42}']),
        (failing(TYPED | TOOLS), [tool_call("final", sum=42)]),
        (failing({}), ["42"]),
        (failing(TYPED, calls=2), ["42", '{"sum": 42}']),
        (failing(TYPED, ConnectionError()), ["42"]),
        (failing(TYPED, Runaway("It hangs")), ["42"]),
    ],
    ids=["fits", "calls", "asks nothing", "has recovered", "outage", "runaway"],
)
def test_any_other_failure_is_not_the_models(agent, replies):
    (completion,) = group_of(agent, replies).completions
    assert completion.reward is None and completion.error


async def reading_sums(http):
    (choice,) = (await http.post("chat/completions", {"messages": HELLO, **TYPED}))["choices"]
    return float(choice["message"]["content"].removeprefix('{"sum":').removesuffix("}"))


@pytest.mark.parametrize(
    ("sums", "options", "rewards"),
    [
        ((1, 1), {"reward": None}, [1, 1, 0]),
        ((-1, -3), {"reward": None}, [-1, -3, -3]),
        ((1, 2), {"reward": None, "on_error": -1.0}, [1, 2, -1]),
        ((1, 2), {"reward": lambda answers, row: [len(answers)] * len(answers), "together": True}, [2, 2, 0]),
    ],
)
def test_a_miss_never_earns_more_than_a_sibling(sums, options, rewards):
    record = group_of(reading_sums, [*(f'{{"sum": {each}}}' for each in sums), "Many"], count=3, **options)
    assert [shaped.reward for shaped in record.shaped] == rewards


class LikingProse:
    async def compare(self, conversation, responses, principle, reference):
        return [9 if each.answer == "Many" else 2 + index for index, each in enumerate(responses)], {}


@pytest.mark.parametrize(("alone", "rewards"), [(False, [3, 4, 3]), (True, [2, 3, 2])])
def test_no_judge_lifts_a_miss_above_a_sibling(alone, rewards):
    judge = Judge("style", GroupJudgeSettings.model_construct(alone=alone), LikingProse())
    record = group_of(reading_sums, ['{"sum": 1}', '{"sum": 1}', "Many"], count=3, judges=[judge])
    assert [shaped.reward for shaped in record.shaped] == rewards
    assert record.shaped[2].components == record.shaped[0].components


class Adding(ramet.Environment):
    @ramet.tool
    def add(self) -> str:
        """Adds."""
        return "2"

    def score(self, episode):
        return 1.0


def test_a_rows_call_is_forced_only_in_its_first_turn():
    forced = replace(task().prompt, tools=tools_of([{"name": "add"}]), forced_tools=("add",))
    completion = play(
        Adding(), "}}</tool_call>", "Two", one_task=replace(task(), prompt=forced), template=TOOL_TEMPLATE
    )
    assert [message["content"] for message in completion.messages] == ["Hello", "", "2", "Two"]
    assert completion.branches == 0


def test_a_secret_in_a_schema_stays_out_of_the_prompt():
    async def agent(http):
        wanted = {"type": "json_schema", "json_schema": {"schema": {"description": "Use hunter2hunter2"}}}
        await http.post("chat/completions", {"messages": HELLO, "response_format": wanted})

    with hiding(["hunter2hunter2"]):
        (turn,) = played_by(agent, scripted("{}"), context=1000).turns
    text = tiny_tokenizer().decode(turn.prompt_ids)
    assert '"description": "Use ' in text and "hunter2" not in text


@pytest.mark.slow
def test_a_rows_constraints_hold_in_an_environments_own_process(project):
    request = {"input": "Hi", "tools": [{"type": "function", "name": "add"}], "tool_choice": "required"}
    project.write_rows(
        "rows.jsonl", [{"responses_create_params": request | {"text": {"format": {"type": "json_object"}}}}]
    )
    project.write("chat.jinja", TOOL_TEMPLATE)
    settings = "data.validation=rows.jsonl", "policy.tokenizer.chat_template=chat.jinja", "env.main.server=true"
    (line,) = project.evaluate(*settings).rollouts("validation")
    text = tiny_tokenizer().decode(line["turns"][0]["prompt_ids"])
    assert "It must be an object." in text and text.endswith('"add", "arguments": {')

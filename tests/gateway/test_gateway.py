"""The official client on every route, within a rollout."""

import asyncio
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest

from ramet.envs.user_code import function_agent
from ramet.gateway.agents import AgentRunner
from ramet.gateway.server import Gateway
from ramet.gateway.services import Services
from ramet.records import Sampling
from ramet.runtime.servers.launcher import Fleet
from support.endpoint import fetch
from support.engines import ScriptedEngine
from support.models import TOOL_TEMPLATE, tiny_tokenizer
from support.rollouts import manager_for, task, tool_call

openai = pytest.importorskip("openai")

HELLO = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
CALLING = "<think>Hm</think>On it." + tool_call("add", a=1)


def within_a_rollout(agent, *replies, **options):
    """Run `agent(client)`, whose assertions are the test's, and give the rollout."""
    failures = []

    def play(base_url, row):
        http = openai.DefaultHttpxClient(verify=False)  # There is no TLS, and loading the certificates is slow.
        with openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0, http_client=http) as client:
            try:
                agent(client)
            except BaseException as failure:
                failures.append(failure)

    async def main():
        environment = AgentRunner(function_agent(play, 1), 1, lambda answer, row: 1.0, together=False)
        async with AsyncExitStack() as stack:
            gateway = Gateway()
            await environment.connect(
                Services(gateway, await stack.enter_async_context(gateway.serving()), {}, True, Fleet(), Path("logs"))
            )
            engine = ScriptedEngine(lambda _, call: replies[min(call, len(replies) - 1)])
            options.setdefault("tokenizer", tiny_tokenizer(TOOL_TEMPLATE))
            manager = manager_for(environment, engine, **options)
            return await manager.run(task(), 1, Sampling())

    record = asyncio.run(main())
    if failures:
        raise failures[0]
    return next(iter(record.completions), None)


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions(stream):
    def ask(client, messages):
        request = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if not stream:
            return client.chat.completions.create(**request)
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    def agent(client):
        (choice,) = (first := ask(client, HELLO)).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
            "tool_calls",
            "On it.",
            "Hm",
        )
        assert (call.function.name, call.function.arguments) == ("add", '{"a": 1}')
        assert first.usage.completion_tokens == len(choice.message.generation_token_ids) == len(CALLING) + 1
        second = ask(client, [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "2"}])
        assert (second.choices[0].finish_reason, second.choices[0].message.content) == ("stop", "Two")

    completion = within_a_rollout(agent, CALLING, "Two")
    assert (len(completion.turns), completion.branches, completion.answer) == (2, 0, "Two")
    assert [message["role"] for message in completion.messages] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("stream", [False, True])
def test_responses(stream):
    def ask(client, items):
        request = {
            "model": "any",
            "input": items,
            "instructions": "Be brief.",
            "tools": [{"type": "function", **FUNCTION}],
        }
        if not stream:
            return client.responses.create(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()

    def agent(client):
        reasoning, _, call = (first := ask(client, "Hello")).output
        assert (reasoning.summary[0].text, first.output_text, call.name) == ("Hm", "On it.", "add")
        assert call.generation_log_probs == [-1.0] * first.usage.output_tokens
        second = ask(
            client, [*HELLO, *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "2"}]
        )
        known = call.prompt_token_ids + call.generation_token_ids
        assert second.output_text == "Two" and second.output[-1].prompt_token_ids[: len(known)] == known

    completion = within_a_rollout(agent, CALLING, "Two")
    assert (len(completion.turns), completion.branches) == (2, 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_malformed_call_is_served_as_text_and_its_ids_go_on(api):
    broken = "On it." + tool_call("add", a=1) + '<tool_call>{"name": "add", "arguments": {</tool_call>'

    def ask(client, messages):
        if api == "responses":
            response = client.responses.create(model="any", input=messages, tools=[{"type": "function", **FUNCTION}])
            return response.output_text, [item.name for item in response.output if item.type == "function_call"]
        tools = [{"type": "function", "function": FUNCTION}]
        (choice,) = client.chat.completions.create(model="any", messages=messages, tools=tools).choices
        assert (choice.finish_reason == "tool_calls") == bool(choice.message.tool_calls)
        return choice.message.content, [call.function.name for call in choice.message.tool_calls or ()]

    def agent(client):
        assert ask(client, HELLO) == (broken, [])
        again = [*HELLO, {"role": "assistant", "content": broken}, *HELLO]
        assert ask(client, again) == ("", ["made_up"])

    completion = within_a_rollout(agent, broken, tool_call("made_up"), context=1000)
    first, second = completion.turns
    assert completion.tool_errors == 2 and second.kept_from(first) == len(first.prompt_ids + first.token_ids)


def test_completions_models_and_tokenize():
    tokenizer = tiny_tokenizer()

    def agent(client):
        assert [model.id for model in client.models.list()] == ["policy"]
        ids = client.post("/tokenize", body={"prompt": "Count: "}, cast_to=object)["tokens"]
        assert ids == tokenizer.encode("Count: ")
        (choice,) = client.completions.create(
            model="any", prompt=ids, logprobs=0, extra_body={"return_token_ids": True}
        ).choices
        assert (choice.text, choice.prompt_token_ids, choice.logprobs.token_logprobs) == ("1 2", ids, [-1.0] * 4)
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
        chunks = list(client.completions.create(model="any", prompt="Count: ", max_tokens=1, stream=True))
        assert [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in chunks] == [
            ("1", None),
            ("", "length"),
        ]

        chat = client.chat.completions.create(
            model="any", messages=HELLO, logprobs=True, extra_body={"return_token_ids": True}
        )
        root = str(client.base_url).removesuffix("v1/")
        assert fetch(f"{root}tokenize", {"messages": HELLO})[1]["tokens"] == chat.prompt_token_ids
        assert [entry.token for entry in chat.choices[0].logprobs.content] == choice.logprobs.tokens

    assert len(within_a_rollout(agent, "1 2").turns) == 3


def test_limits_are_refused_as_clients_expect_and_the_rollout_is_scored():
    def agent(client):
        client.chat.completions.create(model="any", messages=HELLO)
        with pytest.raises(openai.BadRequestError) as refused:
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": "x" * 300}])
        assert refused.value.code == "context_length_exceeded"
        client.chat.completions.create(model="any", messages=HELLO)
        response = client.responses.create(model="any", input="Hello")
        assert (response.status, response.output_text) == ("incomplete", "")

    completion = within_a_rollout(agent, "Hi", max_turns=3)
    assert (completion.reward, completion.end_reason, len(completion.turns)) == (1, "max_turns", 2)


def test_bad_requests_are_refused_and_harm_nothing():
    def agent(client):
        url = str(client.base_url)
        for path, body, status, message in [
            ("chat/completions", b"{", 400, "not valid JSON"),
            ("chat/completions", b"[]", 400, "should be a JSON object"),
            ("chat/completions", b'{"a":' * 70 + b"1" + b"}" * 70, 400, "nests more than 64 deep"),
            ("chat/completions", b"[" * 100_000, 400, "nests more than 64 deep"),
            ("chat/completions", {"messages": [{"role": "robot"}]}, 400, "has the role 'robot'"),
            ("chat/completions", {"messages": HELLO, "n": 0}, 400, "n should be a whole number"),
            ("chat/completions", {"messages": HELLO, "max_tokens": 0}, 400, "max_tokens should be"),
            ("chat/completions", {"messages": HELLO, "guided_choice": ["a"]}, 400, "guided_choice is not supported"),
            ("completions", {"prompt": [5, -1]}, 400, "token ids should be"),
            ("responses", {"input": "Hi", "previous_response_id": "r"}, 400, "names no stored response"),
            ("embeddings", {}, 404, "Not Found"),
        ]:
            found, reply, _ = fetch(url + path, body)
            assert (found, message in reply["error"]["message"]) == (status, True), reply
        assert fetch(url + "responses", b"{}", **{"Content-Length": str(33 << 20)})[0] == 413
        assert fetch(url + "responses", {"input": "Hi"}, Origin="http://localhost")[0] == 403
        assert fetch(url.replace("/rollouts/", "/rollouts/0") + "responses", {"input": "Hi"})[0] == 404
        assert client.responses.create(model="any", input="Hello").output_text == "Hi"

    assert len(within_a_rollout(agent, "Hi").turns) == 1


def test_an_agent_that_recovers_from_a_full_context_completes():
    def agent(client):
        assert client.responses.create(model="any", input="x" * 300).status == "incomplete"
        client.responses.create(model="any", input="In short")

    assert within_a_rollout(agent, "Hi").end_reason == "completed"


@pytest.mark.slow
def test_an_agent_that_never_gives_up_meets_the_deadline():
    def agent(client):
        client.responses.create(model="any", input="Hello")
        with suppress(openai.OpenAIError):
            for _ in range(100_000):
                client.responses.create(model="any", input="x" * 300)

    assert "timeout_s" in within_a_rollout(agent, "Hi", timeout_s=1.0).error


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_stop_string_and_raw_text_keep_the_ids_before_them():
    def chat(client):
        first = client.chat.completions.create(model="any", messages=HELLO, stop="Result:").choices[0].message
        assert first.content == "hi "
        client.chat.completions.create(model="any", messages=[*HELLO, first, *HELLO])

    def raw(client):
        text = client.completions.create(model="any", prompt="Q:").choices[0].text
        client.completions.create(model="any", prompt=f"Q:{text}Q:")

    tokenizer = tiny_tokenizer(TOOL_TEMPLATE, merges=[("h", "i")])
    for agent, said, rest in [(chat, "hi Result:", " <end><turn>u:Hello<end><turn>a:"), (raw, "hi", "Q:")]:
        first, second = within_a_rollout(agent, said, tokenizer=tokenizer).turns
        new = tokenizer.encode(rest, add_special_tokens=False)
        assert second.prompt_ids == (*first.prompt_ids, *first.token_ids[:2], *new)

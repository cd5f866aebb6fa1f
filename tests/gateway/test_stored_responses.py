"""`previous_response_id` and `item_reference`."""

import tracemalloc

import pytest

from ramet.chat import responses
from ramet.gateway import server
from ramet.gateway.stored_responses import StoredResponses
from ramet.records import Turn
from support.gateway import HELLO, continues, outside_a_rollout, played_by, scripted
from support.models import tiny_tokenizer
from support.rollouts import tool_call

TOOLS = [{"type": "function", "name": "add", "parameters": {"type": "object"}}]
CALLING = "<think>Hm</think>On it." + tool_call("add", a=1)


@pytest.mark.parametrize("run", [played_by, outside_a_rollout])
@pytest.mark.parametrize("by", ["previous_response_id", "item_reference"])
def test_what_is_referred_to_continues_the_sampled_ids(run, by):
    async def agent(http):
        response = await http.post("responses", {"input": "Hello", "tools": TOOLS})
        items = list(HELLO)
        for _ in range(2):
            last = response["output"][-1]
            result = {"type": "function_call_output", "call_id": last["call_id"], "output": "2"}
            items += [*({"type": "item_reference", "id": item["id"]} for item in response["output"]), result]
            request = {"input": items} if by == "item_reference" else {"input": [result], by: response["id"]}
            response = await http.post("responses", request | {"tools": TOOLS})
            known = last["prompt_token_ids"] + last["generation_token_ids"]
            added = tiny_tokenizer().encode("<turn>t:2<end><turn>a:", add_special_tokens=False)
            assert response["output"][-1]["prompt_token_ids"] == known + added

    run(agent, scripted(CALLING), context=1000)


def test_instructions_are_not_carried_over_and_a_response_can_be_continued_twice():
    async def agent(http):
        first = await http.post("responses", {"input": "Hello", "instructions": "Be brief."})
        for fields in ({"input": "One", "instructions": "Be brief."}, {"input": "Two"}):
            later = await http.post("responses", fields | {"previous_response_id": first["id"]})
            assert later["previous_response_id"] == first["id"]

    first, second, third = played_by(agent, scripted("Hi")).turns
    assert continues(second, first)
    assert (
        tiny_tokenizer().decode(third.prompt_ids).endswith("<turn>u:Hello<end><turn>a:Hi<end><turn>u:Two<end><turn>a:")
    )
    assert "brief" not in tiny_tokenizer().decode(third.prompt_ids)


def test_what_is_not_stored_is_a_clear_error():
    async def agent(http):
        unstored = await http.post("responses", {"input": "Hello", "store": False})
        for previous in (unstored["id"], "resp_unknown", ["a"]):
            body = await http.post("responses", {"input": "Hi", "previous_response_id": previous}, 400)
            assert body["error"]["code"] == "previous_response_not_found"
        for route, request, complaint in [
            ("responses", {"input": [{"id": unstored["output"][0]["id"]}]}, "item_reference"),
            ("responses", {"input": "Hi", "conversation": "conv_1"}, "conversation is not supported"),
            ("responses", {"input": "Hi", "include": ["message.output_text.logprobs"]}, "include"),
            ("chat/completions", {"messages": HELLO, "previous_response_id": "a"}, "previous_response_id"),
        ]:
            assert complaint in await http.complaint(route, request)

    assert len(played_by(agent, scripted("Hi")).turns) == 1


def test_a_rollouts_responses_are_its_own():
    async def agent(http):
        response = await http.post("responses", {"input": "Hello"})
        request = {"input": "Hi", "previous_response_id": response["id"]}
        with gateway.admitting(None) as other:
            url = http.url.rsplit("/", 2)[0]
            async with http.session.post(f"{url}/{other}/v1/responses", json=request) as answer:
                assert "names no stored response" in await answer.text()

    gateway = server.Gateway()
    played_by(agent, scripted("Hi"), gateway=gateway)


def test_outside_a_rollout_the_responses_used_longest_ago_are_dropped(monkeypatch):
    async def client(http):
        unused, used = [await http.post("responses", {"input": "Hello"}) for _ in range(2)]
        for _ in range(20):
            await http.post("responses", {"input": "Hi", "previous_response_id": used["id"]})
        assert "no stored" in await http.complaint("responses", {"input": "Hi", "previous_response_id": unused["id"]})
        assert "no output" in await http.complaint("responses", {"input": [{"id": unused["output"][0]["id"]}]})

    monkeypatch.setattr(server, "_STORED_OUTSIDE_ROLLOUTS", 4000)
    outside_a_rollout(client, scripted("Hi"))


def test_a_conversation_that_is_sent_whole_each_time_is_held_once():
    stored = StoredResponses()
    turns, length = 30, 10_000
    tracemalloc.start()
    for turn in range(1, turns + 1):
        whole_input = [{"role": "user", "content": str(number).ljust(length)} for number in range(turn)]
        output = responses.items_of([{"role": "assistant", "content": "Hi"}])
        stored.add({"id": str(turn), "output": output}, whole_input, Turn([1], [2], [0.0], [0], "end_token"))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 4 * turns * length

"""`n` above 1."""

import pytest

from support.engines import ScriptedEngine
from support.gateway import HELLO, outside_a_rollout, played_by, scripted
from support.models import TOOL_TEMPLATE, tiny_tokenizer

MERGING = tiny_tokenizer(TOOL_TEMPLATE, merges=[("h", "i")])
"""It would encode the script's `h` and `i` as one token."""


@pytest.mark.parametrize("kept", range(3))
@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_the_next_call_continues_the_ids_of_the_choice_that_is_kept(route, kept):
    async def agent(http):
        request = {"prompt": "Q:"} if route == "completions" else {"messages": HELLO}
        choice = (await http.post(route, request | {"n": 3, "return_token_ids": True}))["choices"][kept]
        sampled.extend(choice["token_ids"])
        if route == "completions":
            await http.post(route, {"prompt": f"Q:{choice['text']}Q:"})
        else:
            await http.post(
                route, {"messages": [*HELLO, {"role": "assistant", "content": choice["message"]["content"]}, *HELLO]}
            )

    sampled = []
    *choices, last = played_by(agent, scripted("hihihi", "hihi", "hi"), tokenizer=MERGING, max_turns=2).turns
    (chosen,) = [turn for turn in choices if list(turn.token_ids) == sampled]
    assert len(choices) == 3
    assert last.kept_from(chosen) >= chosen.num_prompt + chosen.num_sampled - 1  # Raw text leaves out the end token.


def test_each_choice_has_its_own_seed_and_the_first_is_the_answer():
    async def agent(http):
        events = await http.post(
            "chat/completions", request | {"stream": True, "stream_options": {"include_usage": True}}
        )
        choices = [choice for event in events for choice in event["choices"]]
        assert [(each["index"], each["finish_reason"]) for each in choices] == [
            (i, r) for i in range(3) for r in (None, "stop")
        ]
        assert events[-1]["usage"]["completion_tokens"] == 3 * (len("reply 0") + 1)
        body = await http.post("chat/completions", request)
        firsts.append(body["choices"][0]["message"]["content"])

    firsts = []
    request = {"messages": HELLO, "n": 3}
    engine = ScriptedEngine()
    completion = played_by(agent, engine, max_turns=2)
    assert sorted(reply.message["content"] for reply in completion.replies) == [f"reply {n}" for n in range(6)]
    assert len({each.seed for each in engine.requests}) == 6 and completion.end_reason == "completed"
    assert [completion.answer] == [completion.messages[-1]["content"]] == firsts


def test_outside_a_rollout_one_seed_gives_the_same_different_choices():
    async def client(http):
        for _ in range(2):
            body = await http.post("completions", {"prompt": "Q:", "n": 3, "seed": 7})
            assert len({choice["text"] for choice in body["choices"]}) == 3
        for count in (0, 129, 1.5, "2", True):
            assert "from 1 to 128" in await http.complaint("completions", {"prompt": "Q:", "n": count})
        assert "n is" in await http.complaint("responses", {"input": "Hi", "n": 2})

    engine = ScriptedEngine()
    outside_a_rollout(client, engine)
    seeds = [each.seed for each in engine.requests]
    assert seeds[:3] == seeds[3:] and len(set(seeds)) == 3

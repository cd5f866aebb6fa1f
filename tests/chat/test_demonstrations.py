"""A demonstration has the tokens that a sampler would see and draw, under every chat template."""

import json
from dataclasses import replace

import pytest

import ramet
from ramet.chat.demonstrations import demonstration_of
from ramet.chat.format import ChatFormat
from ramet.chat.messages import tool_call
from ramet.data.layouts import with_prompt_field
from ramet.data.rows import prompt_of
from ramet.errors import BadInput
from ramet.records import Prompt, Turn
from ramet.rollout.demonstration import demonstrate
from ramet.rollout.episode import Route
from support.engines import ScriptedEngine
from support.models import END, tiny_tokenizer
from support.rollouts import manager_for, model_for, run, task
from support.templates import FAMILIES, tokenizer_for, trl_templates

CONTEXT = 20_000
CALL = tool_call("call00001", "echo", json.dumps({"text": "é said", "times": 2}))


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


class Echo(ramet.Environment):
    @ramet.tool
    def echo(self, text: str, times: int) -> str:
        """Repeats a text."""
        return text * times

    async def respond(self, episode):
        return "And then?" if episode.answer.strip() == "42" else None

    def score(self, episode):
        return 1.0


class Reciting(ScriptedEngine):
    def __init__(self, turns):
        super().__init__()
        self.turns = iter(turns)

    async def generate(self, request):
        ids = next(self.turns).token_ids
        assert [token in request.stop_token_ids for token in ids].index(True) == len(ids) - 1
        return Turn(request.prompt_ids, ids, (0.0,) * len(ids), (0,) * len(ids), "end_token")


def assert_a_rollout_could_be_the_same(template):
    """A model that has learned the demonstration by heart plays the real environment."""
    tokenizer = tokenizer_for(template)
    messages = (
        user("Hello"),
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "tool_call_id": CALL["id"], "name": "echo", "content": "é saidé said"},
        assistant("42"),
        user("And then?"),
        assistant("43"),
    )
    manager = manager_for(Echo(), tokenizer=tokenizer, context=CONTEXT)
    tools = run(manager, task("Hello"), 1).completions[0].replies[0].prompt.tools
    row = replace(task("Hello"), prompt=Prompt(messages[:-1], tools, left_out=messages[-1:]))
    record = demonstrate(row, Route(None, model_for(tokenizer=tokenizer, context=CONTEXT), 8, 1))
    assert record.skipped is None
    shown = record.completions[0].turns

    manager = manager_for(Echo(), Reciting(shown), tokenizer=tokenizer, context=CONTEXT)
    (played,) = run(manager, task("Hello"), 1).completions
    assert played.error is None
    assert [each["content"].strip() for each in played.messages] == [each["content"] for each in messages]
    assert [turn.prompt_ids for turn in played.turns] == [turn.prompt_ids for turn in shown]


def assert_reasoning_is_read_back(template):
    tokenizer = tokenizer_for(template)
    model, prompt = model_for(tokenizer=tokenizer, context=CONTEXT), Prompt((user("Hello"),))
    opening = model.chat.text(prompt)
    try:
        turn = model.open(ordered=False).given(prompt, assistant("42", reasoning_content="Maybe 41? No.")).turn
    except BadInput as error:
        assert "switched reasoning off" in str(error)
        return False
    read = model.chat.read(model.chat.decode(turn), prompt, opening, cut_off=False)
    assert (read["content"].strip(), read["reasoning_content"].strip()) == ("42", "Maybe 41? No.")
    return True


@pytest.mark.parametrize("family", FAMILIES)
def test_a_demonstration_is_what_the_sampler_sees(family):
    assert_a_rollout_could_be_the_same(FAMILIES[family].template)
    assert assert_reasoning_is_read_back(FAMILIES[family].template)


@pytest.mark.slow
@pytest.mark.thorough
def test_also_under_every_template_of_trl():
    failures, with_reasoning = {}, 0
    for name, template in trl_templates().items():
        if name.startswith("diffusion_"):  # Not of a causal model: after a tool's result it writes no opening.
            continue
        try:
            assert_a_rollout_could_be_the_same(template)
            with_reasoning += assert_reasoning_is_read_back(template)
        except Exception as error:
            failures[name] = repr(error)[:400]
    assert failures == {} and with_reasoning > 150


def replies(prompt, row):
    return [(len(given.messages), message["content"]) for given, message in demonstration_of(prompt, row)]


def test_which_messages_are_trained():
    history = (user("a"), assistant("b"), user("c"))
    assert replies(Prompt(history, left_out=(assistant("d"),)), {}) == [(1, "b"), (3, "d")]
    assert replies(Prompt(history), {"completion": "d"}) == [(3, "d")]
    assert replies(Prompt(history), {"completion": [assistant("d"), user("e"), assistant("f")]}) == [(3, "d"), (5, "f")]
    assert replies(Prompt(history[:1]), {"instruction": "a", "output": 0}) == [(1, "0")]
    unweighted = (user("a"), assistant("b", weight=0), user("c"))
    assert replies(Prompt(unweighted, left_out=(assistant("d"),)), {}) == [(3, "d")]
    with pytest.raises(BadInput, match="no assistant message"):
        replies(Prompt(history[:1]), {"answer": "b"})


def said(*texts):
    return [{"from": speaker, "value": text} for speaker, text in zip(["human", "gpt"] * 2, texts, strict=True)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversations": [each | {"weight": int(each["value"] != "b")} for each in said(*"abcd")]}, [(3, "d")]),
        ({"conversations": said(*"abcd"), "instruction": "a", "response": "b"}, [(1, "b"), (3, "d")]),
        ({"prompt": json.dumps([user("a")]), "completion": json.dumps([assistant("b")])}, [(1, "b")]),
        ({"prompt": "A chat", "completion": '[{"role": "user"}]'}, [(1, '[{"role": "user"}]')]),
        ({"prompt": [user("a"), assistant("b"), user("c")], "completion": float("nan")}, []),
    ],
    ids=["ShareGPT's weights", "a first reply in a column too", "cells of text", "JSON as the answer", "NaN"],
)
def test_which_messages_of_a_row_are_trained(row, expected):
    row = with_prompt_field(row, {}, None)
    assert replies(prompt_of(row), row) == expected


def test_without_a_template_a_reply_ends_once_and_loses_no_reasoning():
    chat, prompt = ChatFormat(tiny_tokenizer(None), templated=False), Prompt((user("a"),))
    plain, ended = (chat.reply_ids(prompt, "a", assistant(text), CONTEXT, chat.text) for text in ("b", "b</s>"))
    assert plain == ended and plain[1:] == (END,)
    with pytest.raises(BadInput, match="need a chat template"):
        chat.reply_ids(prompt, "a", assistant("b", reasoning_content="c"), CONTEXT, chat.text)

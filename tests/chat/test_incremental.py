"""A long conversation is rendered and encoded by its end alone, with the result that the whole would give."""

from random import Random

import pytest

from ramet.chat.format import ChatFormat
from ramet.chat.incremental import Encoder, Renderer
from ramet.chat.messages import tool_call, tools_of
from ramet.envs.base import Environment
from ramet.records import Prompt
from support.engines import ScriptedEngine
from support.models import TEMPLATE, TOOL_TEMPLATE, tiny_tokenizer
from support.rollouts import manager_for, run
from support.templates import FAMILIES, tokenizer_for, trl_templates

TOOLS = tools_of([{"name": "echo"}])


def conversations(random, length, *, calls=0.6, edits=0.1):
    """One list as it grows, by tool loops and by questions, and is edited in place."""
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    while len(messages) < length:
        yield messages
        number = len(messages)
        said = {"role": "assistant", "content": random.choice(["same", f"said{number}"])}
        said |= random.choice([{}, {"reasoning_content": f"thought{number}"}])
        if random.random() < calls:
            messages.append(said | {"tool_calls": [tool_call(f"call{number:05}", "echo", '{"text": "a"}')]})
            yield messages
            messages.append({"role": "tool", "tool_call_id": f"call{number:05}", "content": f"heard{number}"})
        else:
            messages.append(said)
            yield messages
            messages.append({"role": "user", "content": random.choice(["More", f"asked{number} <end>"])})
        if random.random() < edits:
            random.choice([messages[-3], random.choice(messages)])["content"] += "!"


def assert_renders_as_whole(chat, growing, tools=TOOLS):
    render = Renderer(chat)
    for messages in growing:
        prompt, for_reply = Prompt(tuple(messages), tools), messages[-1]["role"] != "assistant"
        if len(messages) > 28:
            assert render(prompt, for_reply=for_reply) == chat.text(prompt, for_reply=for_reply)


def test_the_end_is_rendered_as_it_is_in_the_whole():
    chat = ChatFormat(tiny_tokenizer(TOOL_TEMPLATE), templated=True)
    for seed in range(3):
        assert_renders_as_whole(chat, conversations(Random(seed), 60))
    assert chat.can_splice


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_also_for_every_family(family):
    chat = ChatFormat(tokenizer_for(FAMILIES[family].template), templated=True)
    assert_renders_as_whole(chat, conversations(Random(family), 60))


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_also_for_every_template_of_trl():
    spliced = 0
    for name, template in trl_templates().items():
        chat = ChatFormat(tokenizer_for(template), templated=True)
        assert_renders_as_whole(chat, (messages[1:] for messages in conversations(Random(name), 50)))
        spliced += chat.can_splice
    assert spliced > 150


@pytest.mark.parametrize(
    "change",
    [
        ("in messages", "in messages[-40:]"),
        ("{{ message.content }}", "{{ loop.index }}. {{ message.content }}"),
        ("{{ message.content }}", "{{ message.content if loop.revindex < 40 or message.role == 'user' else '-' }}"),
    ],
    ids=["keeps the last messages", "numbers them", "hides old replies"],
)
def test_a_template_that_looks_far_back_gets_whole_conversations(change):
    template = TEMPLATE.replace(*change)
    assert template != TEMPLATE
    chat = ChatFormat(tiny_tokenizer(template), templated=True)
    assert_renders_as_whole(chat, conversations(Random(0), 50, calls=0, edits=0), tools=())


class Talkative(Environment):
    def __init__(self, turns):
        self.turns = turns

    async def respond(self, episode):
        return "More" if len(episode.messages) < 2 * self.turns else None

    def score(self, episode):
        return 1.0


@pytest.mark.parametrize("turns", [21, 30], ids=["at its end", "as it grows"])
def test_an_episode_on_a_template_that_the_trial_misses_is_played_again(turns):
    hiding = "{{ message.content if loop.revindex < 36 or 'said' not in message.content else '-' }}"
    tokenizer = tiny_tokenizer(TEMPLATE.replace("{{ message.content }}", hiding))
    engine = ScriptedEngine(lambda *_: "said", tokenizer)
    manager = manager_for(Talkative(turns), engine, tokenizer=tokenizer, context=4000, max_turns=turns)
    record = run(manager, count=1)
    (completion,) = record.completions
    assert completion.reward == 1 and record.metrics["num_infrastructure_retries"] == 1
    for number, reply in enumerate(completion.replies):
        messages = list(completion.messages[: 2 * number + 1])
        whole = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(list(reply.turn.prompt_ids)) == whole


def test_the_end_is_encoded_as_it_is_in_the_whole():
    tokenizer = tiny_tokenizer(TOOL_TEMPLATE, merges=[("s", "a"), ("a", ":")])
    chat = ChatFormat(tokenizer, templated=True)
    encode = Encoder(chat)
    for messages in conversations(Random(0), 60, edits=0.3):
        text = "filler " * 300 + chat.text(Prompt(tuple(messages), TOOLS))
        assert encode(text) == chat.encode(text)

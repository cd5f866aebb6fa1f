"""A long conversation is rendered and encoded by its end alone, with the result that the whole would give."""

from random import Random

import pytest

from ramet.chat.format import ChatFormat
from ramet.chat.incremental import Encoder, Renderer
from ramet.chat.messages import tool_call, tools_of
from ramet.records import Prompt
from support.models import TEMPLATE, TOOL_TEMPLATE, tiny_tokenizer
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


def test_a_template_that_the_trial_misses_is_found_out_on_the_conversation(caplog):
    hiding = "{{ message.content if loop.revindex < 36 or 'said' not in message.content else '-' }}"
    chat = ChatFormat(tiny_tokenizer(TEMPLATE.replace("{{ message.content }}", hiding)), templated=True)
    render = Renderer(chat)
    for messages in conversations(Random(0), 60, calls=0, edits=0):
        prompt = Prompt(tuple(messages))
        text = render(prompt)
    assert text == chat.text(prompt) and chat.can_splice is False
    assert caplog.text.count("has rewritten the middle") == 1


def test_the_end_is_encoded_as_it_is_in_the_whole():
    tokenizer = tiny_tokenizer(TOOL_TEMPLATE, merges=[("s", "a"), ("a", ":")])
    chat = ChatFormat(tokenizer, templated=True)
    encode = Encoder(chat)
    for messages in conversations(Random(0), 60, edits=0.3):
        text = "filler " * 300 + chat.text(Prompt(tuple(messages), TOOLS))
        assert encode(text) == chat.encode(text)

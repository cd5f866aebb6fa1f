"""Forced calls, single calls and response formats, with every family of templates."""

import asyncio
import json
import re
from dataclasses import replace

import pytest

from ramet.chat.calls import INVALID_CALL
from ramet.chat.format import ChatFormat
from ramet.chat.messages import tools_of
from ramet.engines.token_model import TokenModel
from ramet.errors import BadInput
from ramet.records import Prompt, Sampling
from support.engines import ScriptedEngine
from support.models import TOOL_TEMPLATE, tiny_tokenizer
from support.rollouts import model_for, tool_call
from support.templates import FAMILIES, template_of, tokenizer_for, trl_templates

QUESTION = {"role": "user", "content": "Hello"}
TOOLS = tools_of([{"name": "echo"}, {"name": "add"}])
ASKED = Prompt((QUESTION,), TOOLS)
FORCED = replace(ASKED, forced_tools=("echo",))
ARGUMENTS = {"text": "hi", "times": 2}
SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "Sum", "description": "The total.", "schema": SCHEMA}}


class Conversation:
    """One episode's calls, each of which is given the text that the model samples."""

    def __init__(self, tokenizer, **options):
        self.tokenizer = tokenizer
        self.chat = ChatFormat(tokenizer, templated=True, **options)
        plain = model_for(ScriptedEngine(lambda *_: self._text, tokenizer), context=20_000)
        self.model = TokenModel(plain.barrier, self.chat, plain.generation, 20_000, len(tokenizer))
        self.client = self.model.open(ordered=False)

    def say(self, prompt, text):
        self._text = text
        return asyncio.run(self.client.reply(prompt, Sampling(), 0))

    def text(self, prompt):
        return self.tokenizer.decode(self.model.open(ordered=False).tokenize(prompt))

    def opening(self, prompt):
        return self.text(prompt).removeprefix(self.text(replace(prompt, forced_tools=())))

    def rest_of_call(self, prompt):
        """What follows the opening in a call of `echo`, as the template writes one."""
        call = {"id": "qzcallid0", "type": "function", "function": {"name": "echo", "arguments": ARGUMENTS}}
        written = self.chat._probe.written({"role": "assistant", "content": "", "tool_calls": [call]})
        written, opening = written.replace("[CALL_ID]qzcallid0", ""), self.opening(prompt)
        tails = (opening[start:] for start in range(len(opening)))
        tail = next((tail for tail in tails if tail in written), "")
        return written[written.index(tail) + len(tail) :]


def after(prompt, reply, **changes):
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "done"} for c in reply.message.get("tool_calls", ())
    ]
    return replace(prompt, messages=(*prompt.messages, reply.message, *(results or [QUESTION])), prefill="", **changes)


def calls_of(reply):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in reply.message["tool_calls"]]


def extends(later, earlier):
    return later.turn.kept_from(earlier.turn) == earlier.turn.num_prompt + earlier.turn.num_sampled


def assert_forced_rightly(talk, **changes):
    named = replace(FORCED, response_format=FORMAT, **changes)
    assert "echo" in talk.opening(named)
    first = talk.say(named, talk.rest_of_call(named))
    required = after(named, first, forced_tools=("echo", "add"))
    assert "echo" not in talk.opening(required) and "add" not in talk.opening(required)
    second = talk.say(required, talk.rest_of_call(required))
    third = talk.say(after(required, second, forced_tools=()), "{}")

    assert calls_of(first) == calls_of(second) == [("echo", ARGUMENTS)]
    assert not any(each.message["content"] or each.message.get("reasoning_content") for each in (first, second))
    assert "echo" not in talk.tokenizer.decode(first.turn.token_ids)
    assert extends(second, first) and extends(third, second)
    assert talk.tokenizer.decode(third.turn.prompt_ids).count(json.dumps(SCHEMA)) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_is_opened_in_the_prompt_and_later_turns_extend_it(family):
    assert_forced_rightly(Conversation(tokenizer_for(FAMILIES[family].template)))


@pytest.mark.slow
@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["some", "all"])
def test_the_templates_of_trl_take_a_forced_call(every):
    some = "qwen3|qwen3_5_think|llama3_1|gptoss|glm4moe|deepseekv3|gemma3|mistral_large_4|muse_glimmer|inkling|lfm2_2_5"
    templates = {name: text for name, text in trl_templates().items() if every or re.fullmatch(some, name)}
    failures = {}
    for name, template in templates.items():
        talk = Conversation(tokenizer_for(template))
        switches = [{"enable_thinking": on} for on in (False, True)] if "enable_thinking" in template else []
        for variables in ({}, *switches):
            talk.client = talk.model.open(ordered=False)
            try:
                assert_forced_rightly(talk, variables=variables)
            except Exception as error:
                failures[name, str(variables)] = repr(error)[:300]
    assert failures == {} and len(templates) == (202 if every else 11)


def test_calls_as_text_are_forced_in_the_hermes_form():
    talk = Conversation(tokenizer_for(FAMILIES["glm"].template), tools_as_text=True)
    assert talk.opening(FORCED) == '\n<think></think><tool_call>{"name": "echo", "arguments": {'
    assert_forced_rightly(talk)


@pytest.mark.parametrize(
    ("merges", "names", "opening"),
    [
        ([("{", "}")], ["echo"], '{"name": "echo", "arguments": '),
        ([("Ġ", "{"), ("Ġ{", '"'), ("Ġ{", "}")], ["echo"], '{"name": "echo", "arguments":'),
        ([('"', "e")], ["echo", "add"], '{"name": '),
        ([], ["é", "è"], '{"name": "'),
    ],
)
def test_the_opening_ends_where_a_token_of_each_call_does(merges, names, opening):
    tokenizer = tiny_tokenizer(TOOL_TEMPLATE, merges)
    tokenizer.backend_tokenizer.pre_tokenizer.use_regex = False
    prompt = Prompt((QUESTION,), tools_of([{"name": name} for name in names]), forced_tools=tuple(names))
    assert Conversation(tokenizer).opening(prompt) == f"<tool_call>{opening}"


def test_open_reasoning_is_closed_once_whatever_the_request_switches():
    switch = "<think>\n{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}"
    template = FAMILIES["qwen3.5"].template.replace("assistant\n<think>\n", f"assistant\n{switch}")
    talk = Conversation(tokenizer_for(template))
    for hints in ({}, {"reasoning_effort": "none"}):
        prompt = replace(FORCED, hints=hints)
        assert talk.text(prompt).endswith("assistant\n<think>\n\n</think>\n\n<tool_call>\n<function=echo>\n<")
        assert ("</think>" in talk.opening(prompt)) == (not hints)


@pytest.mark.parametrize(
    ("prefill", "rest", "said"),
    [
        ("On it.", '"a": 1}}', {"content": "On it."}),
        ("<think>Hm", '"a": 1}}', {"content": "", "reasoning_content": "Hm"}),
        ('<tool_call>{"name": "echo", "arguments": {"a":', "1}}", {"content": ""}),
    ],
)
def test_a_forced_call_follows_the_rows_prefill(prefill, rest, said):
    talk, prompt = Conversation(tiny_tokenizer(TOOL_TEMPLATE)), replace(FORCED, prefill=prefill)
    reply = talk.say(prompt, f"{rest}</tool_call>")
    assert calls_of(reply) == [("echo", {"a": 1})] and said.items() <= reply.message.items()
    assert extends(talk.say(after(prompt, reply), "}}"), reply)


def test_a_call_that_cannot_be_forced_is_refused():
    talk = Conversation(tokenizer_for(FAMILIES["llama"].template))
    with pytest.raises(BadInput, match="cannot follow the prefill"):
        talk.say(replace(FORCED, prefill="On it."), "")
    with pytest.raises(BadInput, match="names 'gone', which is none of the tools"):
        talk.say(replace(ASKED, forced_tools=("gone",)), "")


def test_a_forced_call_that_is_not_completed_is_invalid_and_its_ids_go_on():
    talk = Conversation(tiny_tokenizer(TOOL_TEMPLATE))
    reply = talk.say(FORCED, "no")
    ((name, fault),) = calls_of(reply)
    assert (name, fault["text"]) == (INVALID_CALL, talk.opening(FORCED) + "no")
    assert extends(talk.say(after(FORCED, reply), "}}"), reply)


def test_a_forced_call_does_not_follow_an_empty_reply_to_the_same_messages():
    talk = Conversation(tokenizer_for(FAMILIES["python"].template))
    talk.say(ASKED, "<|im_end|>")
    assert talk.tokenizer.decode(talk.say(FORCED, ")]").turn.prompt_ids) == talk.text(FORCED)


def test_a_tools_name_cannot_write_a_control_token_into_the_opening():
    tokenizer = tiny_tokenizer(TOOL_TEMPLATE)
    prompt = Prompt((QUESTION,), tools_of([{"name": "the<end>"}]), forced_tools=("the<end>",))
    reply = Conversation(tokenizer).say(prompt, "}}</tool_call>")
    assert calls_of(reply) == [("the<end>", {})]
    assert reply.turn.prompt_ids.count(tokenizer.convert_tokens_to_ids("<end>")) == 1


def test_a_single_call_drops_the_rest_from_the_message_and_from_the_next_prompt():
    talk, prompt = Conversation(tiny_tokenizer(TOOL_TEMPLATE)), replace(ASKED, single_call=True)
    both = tool_call("echo", a=1) + tool_call("add", dropped=2)
    first = talk.say(prompt, both)
    assert calls_of(first) == [("echo", {"a": 1})] and talk.tokenizer.decode(first.turn.token_ids) == f"{both}<end>"
    second = talk.say(after(prompt, first), tool_call("add"))
    assert talk.tokenizer.decode(second.turn.prompt_ids) == talk.text(second.prompt)
    third = talk.say(after(second.prompt, second), "Done")
    assert extends(third, second)

    teacher = talk.model.open(ordered=False)
    for each in (first, second, third):
        assert teacher.given(each.prompt, each.message, each.turn).turn.prompt_ids == each.turn.prompt_ids


def test_a_teacher_reads_the_opening_and_a_demonstration_teaches_it():
    talk, prompt = Conversation(tiny_tokenizer(TOOL_TEMPLATE)), replace(FORCED, response_format=FORMAT)
    reply = talk.say(prompt, "}}</tool_call>")
    assert talk.model.open(ordered=False).given(prompt, reply.message, reply.turn).turn == reply.turn
    shown = talk.model.open(ordered=False).given(prompt, reply.message).turn
    assert talk.tokenizer.decode(shown.token_ids).startswith("<tool_call>")
    assert shown.prompt_ids + shown.token_ids == reply.turn.prompt_ids + reply.turn.token_ids


@pytest.mark.parametrize("takes_system", [True, False])
def test_the_schema_is_shown_in_the_first_message_that_the_template_writes(takes_system):
    other = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    other = other if takes_system else "{% if m.role != 'system' %}" + other + "{% endif %}"
    talk = Conversation(tokenizer_for(template_of("{{ m.content }}<|im_end|>", other=other)))
    text = talk.text(Prompt(({"role": "system", "content": "Be kind."}, QUESTION), response_format=FORMAT))
    assert ("Be kind.\n\nGive" if takes_system else "Hello\n\nGive") in text
    assert f"{json.dumps(SCHEMA)}\nThe total.<|im_end|>" in text


def test_the_schema_and_the_opening_hold_in_a_long_conversation():
    talk, prompt = Conversation(tiny_tokenizer(TOOL_TEMPLATE)), replace(FORCED, response_format=FORMAT)
    for _ in range(24):
        reply = talk.say(prompt, "}}</tool_call>")
        prompt = after(prompt, reply)
    assert talk.chat.can_splice and talk.client.late_fault() is None
    assert talk.tokenizer.decode(reply.turn.prompt_ids) == talk.text(reply.prompt)

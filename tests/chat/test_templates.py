"""Whatever its template, what a model writes is read rightly, or the template is refused in words."""

import asyncio
import json
import re
from dataclasses import replace

import pytest

import ramet
from ramet.chat.format import ChatFormat
from ramet.chat.messages import tool_call, tools_of
from ramet.records import Prompt, Sampling
from support.engines import ScriptedEngine
from support.models import tiny_tokenizer
from support.rollouts import model_for, play, task
from support.templates import FAMILIES, ONLY_IN_TRL, each_call, template_of, tokenizer_for, trl_templates

TEXT = "é </tool_call> </think> </parameter> </arg_value> <tool_call|> [TOOL_CALLS] </TOOLCALL> {x}, ) 3.10"
TOOLS = tools_of([{"name": "echo"}])
QUESTION = {"role": "user", "content": "Hello"}
CALLS = [tool_call(f"call0000{n}", "echo", f'{{"text": "said{n}"}}') for n in (1, 2)]
RESULTS = [{"role": "tool", "tool_call_id": f"call0000{n}", "content": f"heard{n}"} for n in (1, 2)]
HISTORY = (QUESTION, {"role": "assistant", "content": "", "tool_calls": CALLS}, *RESULTS)


class Echo(ramet.Environment):
    @ramet.tool
    def echo(self, episode: ramet.Episode, text: str, times: int) -> str:
        """Repeats a text."""
        episode.state["got"] = [text, times]
        return "echoed"

    def score(self, episode):
        return float(episode.answer.strip() == "42" and episode.state["got"] == [TEXT, 2])


def assert_read_rightly(template, answer, call):
    tokenizer = tokenizer_for(template)
    chat = ChatFormat(tokenizer, templated=True)
    call = call.replace("TEXT", TEXT)
    if chat.text(Prompt((QUESTION,))).rstrip().endswith("<think>"):
        answer, call = answer.removeprefix("<think>"), f"</think>\n{call}"

    completion = play(Echo(), call, answer, tokenizer=tokenizer, context=20_000)
    assert completion.reward == 1 and completion.tool_errors == 0, completion.messages
    assert completion.messages[-1]["reasoning_content"] == "Maybe 41? No."
    first, second = completion.turns
    assert "echo" in tokenizer.decode(first.prompt_ids)
    sampled = first.prompt_ids + first.token_ids
    assert second.prompt_ids[: len(sampled)] == sampled
    assert "echoed" in tokenizer.decode(second.prompt_ids[len(sampled) :])

    if call.startswith(("<tool_call>", "<|tool_call", "[TOOL_CALLS]")):
        first, second = play(Echo(), f"Let me check.{call}", answer, tokenizer=tokenizer, context=20_000).turns
        assert tokenizer.decode(second.prompt_ids).count("Let me check.") == 1

    history = chat.text(Prompt(HISTORY, TOOLS))
    assert [history.count(word) for word in ("said1", "said2", "heard1", "heard2")] == [1] * 4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answer_is_graded_the_tool_runs_and_the_next_prompt_extends_the_sampled_ids(family):
    assert_read_rightly(*FAMILIES[family][:3])


@pytest.mark.slow
def test_every_template_of_trl_is_read_rightly():
    replies = {family.in_trl: family[1:3] for family in FAMILIES.values()} | ONLY_IN_TRL
    templates, failures = trl_templates(), {}
    for name, template in templates.items():
        found = [each for pattern, each in replies.items() if re.match(pattern, name.removesuffix("_training"))]
        if re.match("deepseek_r1|deepseekv3_v3", name):
            # These show calls only beside a null content, which transformers hands to some of them.
            is_native = "<tool_call>" not in ChatFormat(tokenizer_for(template), templated=True).text(Prompt(HISTORY))
            found = [ONLY_IN_TRL["deepseekv3(_v[24])?$"] if is_native else FAMILIES["hermes"][1:3]]
        try:
            assert_read_rightly(template, *found[0])
        except Exception as error:
            failures[name] = repr(error)[:300]
    assert failures == {} and len(templates) == 202


@pytest.mark.parametrize(
    ("family", "answer_end", "call_end"),
    [
        ("hermes", "<|im_end|>", "<|im_end|>"),
        ("glm", "<|user|>", "<|observation|>"),
        ("gpt-oss", "<|return|>", "<|call|>"),
        ("gemma-4", "<turn|>", "<|tool_response>"),
        ("nemotron-nano-v2", "<SPECIAL_12>", "<SPECIAL_12>"),
    ],
)
def test_a_turn_ends_at_the_templates_token_although_none_declares_it(family, answer_end, call_end):
    template, answer, call, _ = FAMILIES[family]
    tokenizer, call = tokenizer_for(template), call.replace("TEXT", TEXT)
    call = f"</think>{call}" if "nemotron" in family else call
    completion = play(Echo(), f"{call}{call_end}more", f"{answer}{answer_end}2", tokenizer=tokenizer)
    assert completion.reward == 1
    ends = tokenizer.convert_ids_to_tokens([turn.token_ids[-1] for turn in completion.turns])
    assert ends == [call_end, answer_end]
    first, second = completion.turns
    new = tokenizer.decode(second.prompt_ids[len(first.prompt_ids + first.token_ids) :])
    assert call_end not in new.partition("echoed")[0]


def test_a_role_token_is_kept_after_a_turn_that_ended_with_another():
    template, answer, call, _ = FAMILIES["glm"]
    tokenizer = tokenizer_for(template)
    _, second = play(Echo(), call + "<|user|>", answer, tokenizer=tokenizer).turns
    assert "<|observation|>echoed" in tokenizer.decode(second.prompt_ids)


@pytest.mark.parametrize(
    ("reply", "answer"), [("<answer>7</answer>", None), ("4<|im_start|>2", None), ("4<|im_end|>2", "4")]
)
def test_special_tokens_within_a_reply_reach_the_grader(reply, answer):
    tokenizer = tokenizer_for(FAMILIES["hermes"].template, "<answer>", "</answer>")
    assert play(Echo(), reply, tokenizer=tokenizer).messages[-1]["content"] == (answer or reply)


def test_tools_reach_a_template_that_takes_them_on_the_system_message():
    other = "<|im_start|>{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|im_end|>"
    template = template_of("{{ m.content }}<|im_end|>", other=other, tools="")
    assert_read_rightly(template, *FAMILIES["hermes"][1:3])
    tokenizer = tokenizer_for(template, "<|tool_call|>", "<|/tool_call|>")
    own_form = json.dumps([{"name": "echo", "arguments": {"text": TEXT, "times": 2}}])
    completion = play(Echo(), f"<|tool_call|>{own_form}<|/tool_call|>", "42", tokenizer=tokenizer)
    assert completion.reward == 1 and '<|tool|>[{"name": "echo"' in tokenizer.decode(completion.turns[0].prompt_ids)


def test_calls_stay_in_the_history_of_a_template_that_shows_only_tools():
    tools = "{% if tools %}Call {{ tools | tojson }} within <tool_call> tags.{% endif %}"
    template = template_of("{{ m.content }}<|im_end|>", tools=tools)
    assert_read_rightly(template, *FAMILIES["hermes"][1:3])
    assert "To use a tool" not in ChatFormat(tokenizer_for(template), templated=True).text(Prompt(HISTORY, TOOLS))


def test_a_word_in_a_templates_prose_is_no_variable():
    template = template_of("{{ m.content }}<|im_end|>", tools="You have no tools or effort. {# reasoning_content #}")
    assert_read_rightly(template, *FAMILIES["hermes"][1:3])
    assert ChatFormat(tokenizer_for(template), templated=True, variables={"effort": 1}).unread_variables() == ["effort"]


def test_calls_may_be_numbered_and_a_template_may_close_reasoning_that_it_never_writes():
    calls = each_call("<|call|>{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}")
    template = template_of("</think>{{ m.content }}" + calls + "<|im_end|>", prompt="<think>")
    call = '<|call|>echo:17<|with|>{"text": "TEXT", "times": 2}'
    assert_read_rightly(template, FAMILIES["hermes"].answer, call)


UNREADABLE_CALLS = [
    template_of("{{ m.content }}" + each_call("{{ [].append(c) }}") + "<end>"),
    template_of("{{ m.content }}" + each_call("CALL {{ f.name }} {{ f.arguments.values() | join(' ') }}") + "<end>"),
    template_of(
        "{{ m.content }}"
        + each_call("<f {{ f.name }}>{% for k, v in f.arguments.items() %}<a {{ k }}>{{ v | e }}</a>{% endfor %}</f>")
        + "<end>"
    ),
]


@pytest.mark.parametrize("template", UNREADABLE_CALLS, ids=["raises", "no-keys", "escaped"])
def test_calls_that_cannot_be_read_back_are_refused_where_there_are_tools(template, project):
    (project.path / "chat.jinja").write_text(template)
    own = ["policy.tokenizer.chat_template=chat.jinja", "policy.generation.max_new_tokens=1"]
    ramet.evaluate(project.config, [*own, "run_dir=plain"])
    (project.path / "tools.jsonl").write_text(json.dumps({"prompt": "Hi", "answer": "a", "tools": [{"name": "f"}]}))
    own += ["data.validation=tools.jsonl"]
    with pytest.raises(ramet.ConfigError, match=r"tool calls cannot be read: it .*tools_as_text: true"):
        ramet.evaluate(project.config, own)
    ramet.evaluate(project.config, [*own, "policy.tokenizer.tools_as_text=true"])

    chat_client = model_for(ScriptedEngine(), tokenizer=tiny_tokenizer(template)).open(ordered=False)
    with pytest.raises(ramet.RunError, match="tool calls cannot be read"):
        asyncio.run(chat_client.reply(replace(task().prompt, tools=TOOLS), Sampling(), 0))


def test_reasoning_that_cannot_be_told_from_the_answer_is_refused():
    tokenizer = tiny_tokenizer(template_of("{{ m.reasoning_content }} {{ m.content }}<end>"))
    assert "parse_reasoning: false" in ChatFormat(tokenizer, templated=True).problem(with_tools=False)
    assert ChatFormat(tokenizer, templated=True, reasoning=False).problem(with_tools=False) is None

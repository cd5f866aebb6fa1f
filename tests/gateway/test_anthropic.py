"""The Messages API, by plain HTTP."""

import json
from dataclasses import replace

import pytest

from ramet.chat.last_reply import with_last_assistant_as
from ramet.records import Prompt
from ramet.redaction import MASK, hiding
from support.engines import ScriptedEngine
from support.gateway import HELLO, continues, outside_a_rollout, played_by, scripted
from support.models import TEMPLATE, TOOL_TEMPLATE, tiny_tokenizer
from support.rollouts import task, tool_call

ASK = {"model": "any", "max_tokens": 200, "messages": HELLO}
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("add", "sub")]
THINKING = {"type": "enabled", "budget_tokens": 1024}
CALLING = "<think>Hm</think>On it." + tool_call("add", a=1) + tool_call("sub", b="é")


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def said(content, role="assistant"):
    return {"role": role, "content": content}


def prompts_of(engine):
    return [tiny_tokenizer().decode(request.prompt_ids) for request in engine.requests]


def assembled(events):
    """The message that a client builds from a stream."""
    start, *middle, ending, stop = events
    assert [each["type"] for each in (start, ending, stop)] == ["message_start", "message_delta", "message_stop"]
    blocks = start["message"]["content"]
    for event in middle:
        delta = event.get("delta", {})
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif "partial_json" in delta:
            blocks[event["index"]]["input"] = json.loads(delta["partial_json"])
        elif delta:
            key = delta["type"].removesuffix("_delta")
            blocks[event["index"]][key] += delta[key]
    return start["message"] | ending["delta"] | {"usage": ending["usage"]}


@pytest.mark.parametrize(
    ("stream", "thinking", "shown"),
    [
        (False, THINKING, "Hm"),
        (True, THINKING, "Hm"),
        (True, {"type": "adaptive", "display": "omitted"}, ""),
        (False, None, "Hm"),
    ],
)
def test_thinking_and_tool_use_come_back_as_the_sampled_ids(stream, thinking, shown):
    system = [text("Be brief.", cache_control={"type": "ephemeral"}), text("Be kind.")]
    request = ASK | {"system": system, "tools": TOOLS, "thinking": thinking, "stream": stream}
    read = assembled if stream else dict

    async def agent(http):
        first = read(await http.post("messages", request))
        thought, words, add, sub = first["content"]
        assert (thought["thinking"], words, add["name"], sub["input"]) == (shown, text("On it."), "add", {"b": "é"})
        assert first["stop_reason"] == "tool_use"
        results = [
            {"type": "tool_result", "tool_use_id": add["id"], "content": [text("2")]},
            {"type": "tool_result", "tool_use_id": sub["id"], "content": "no b", "is_error": True},
        ]
        history = [*HELLO, said(first["content"]), said(results, "user")]
        # As Anthropic's client asks when it is given an agent function's base URL.
        second = read(await http.post("v1/messages", request | {"messages": history}))
        assert (second["content"][-1], second["stop_reason"]) == (text("Two"), "end_turn")
        assert len(second["content"]) == (2 if thinking else 1)
        usages.extend(each["usage"] for each in (first, second))

    usages = []
    engine = scripted(CALLING, "<think>So</think>Two")
    completion = played_by(agent, engine, context=1000)
    first, second = completion.turns
    assert continues(second, first) and completion.answer == "Two"
    assert usages == [{"input_tokens": each.num_prompt, "output_tokens": each.num_sampled} for each in (first, second)]
    assert "s:Be brief.\n\nBe kind.<end>" in prompts_of(engine)[0]
    assert prompts_of(engine)[1].endswith("<turn>t:2<end><turn>t:Error: no b<end><turn>a:")


def test_tool_choice_and_the_output_format_take_effect():
    schema = {"type": "object", "required": ["total"]}

    async def agent(http):
        async def ask(**fields):
            return (await http.post("messages", ASK | {"tools": TOOLS} | fields))["content"]

        (forced,) = await ask(tool_choice={"type": "tool", "name": "sub"})
        assert (forced["name"], forced["input"]) == ("sub", {"a": 1})
        await ask(tool_choice={"type": "any"})
        blocks = await ask(tool_choice={"type": "auto", "disable_parallel_tool_use": True})
        assert [block["name"] for block in blocks if block["type"] == "tool_use"] == ["add"]
        assert [block["type"] for block in await ask(tool_choice={"type": "none"})] == ["text"]
        await ask(output_config={"format": {"type": "json_schema", "schema": schema}})

    def script(prompt, call):
        whole = '<tool_call>{"name": "sub", "arguments": {"a": 1}}</tool_call>'
        return CALLING if call else whole.removeprefix(prompt.rpartition("<turn>a:")[2])

    engine = ScriptedEngine(script)
    played_by(agent, engine, context=1000)
    named, any_tool, _, no_tool, typed = prompts_of(engine)
    assert '<turn>a:<tool_call>{"name": "sub"' in named and "<turn>a:<tool_call>" in any_tool
    assert "[add]" not in no_tool and json.dumps(schema) in typed


def test_a_last_assistant_message_is_continued_and_not_trained():
    async def agent(http):
        start = [*HELLO, said('{"sum":')]
        first = await http.post("messages", ASK | {"messages": start})
        assert first["content"] == [text(" 5}")]
        await http.post("messages", ASK | {"messages": [*start, said(first["content"]), *HELLO]})

    engine = scripted(" 5}")
    completion = played_by(agent, engine)
    first, second = completion.turns
    assert prompts_of(engine)[0].endswith('<turn>a:{"sum":') and first.num_sampled == len(" 5}") + 1
    assert continues(second, first) and completion.replies[0].message["content"] == '{"sum": 5}'


def test_a_secret_in_a_prefill_is_masked():
    secret = "correct-horse-battery"

    async def agent(http):
        await http.post("messages", ASK | {"messages": [*HELLO, said(f"The key {secret} is")]})

    engine = scripted(" mine")
    with hiding([secret]):
        played_by(agent, engine)
    assert prompts_of(engine)[0].endswith(f"The key {MASK} is")


def test_a_rows_reference_answer_does_not_become_a_prefill():
    messages = (*HELLO, said("4"))

    async def agent(http):
        assert (await http.post("messages", ASK | {"messages": messages}))["content"] == [text("42")]

    engine = scripted("42")
    played_by(agent, engine, one_task=replace(task(), prompt=with_last_assistant_as("reference", Prompt(messages))))
    assert prompts_of(engine)[0].endswith("Hello<end><turn>a:")


def test_the_stop_reason_names_the_limit_or_the_stop_sequence():
    async def agent(http):
        for fields, expected in [
            ({"stop_sequences": ["END", "STOP"]}, ("one ", "stop_sequence", "STOP")),
            ({"max_tokens": 2}, ("on", "max_tokens", None)),
            ({"stop_sequences": ["END"]}, ("one STOP", "end_turn", None)),
        ]:
            message = await http.post("messages", ASK | fields)
            assert (message["content"][0]["text"], message["stop_reason"], message["stop_sequence"]) == expected

    played_by(agent, scripted("one STOP"))


ALWAYS_THINKS = TOOL_TEMPLATE.replace("<turn>a:{% endif %}", "<turn>a:<think>{% endif %}")
THINKS_BY_EFFORT = TEMPLATE.replace("enable_thinking is false", "reasoning_effort != 'high'")
NEVER_THINKS = TEMPLATE.replace("{% if enable_thinking is false %}[brief]{% endif %}", "")


@pytest.mark.parametrize(
    ("template", "endings"),
    [
        (TEMPLATE, {"enabled": "a:", "adaptive": "a:", "disabled": "a:[brief]"}),
        (THINKS_BY_EFFORT, {"enabled": "a:", "disabled": "a:[brief]"}),
        (ALWAYS_THINKS, {"enabled": "a:<think>", "adaptive": "a:<think>", "disabled": None}),
        (NEVER_THINKS, {"enabled": None, "adaptive": "a:", "disabled": "a:"}),
    ],
    ids=["switch", "effort", "always", "never"],
)
def test_thinking_takes_effect_or_is_refused(template, endings):
    async def client(http):
        for kind, ending in endings.items():
            request = ASK | {"thinking": {"type": kind}}
            if ending is None:
                assert "thinking cannot be switched" in await http.complaint("messages", request)
            else:
                await http.post("messages", request)
                assert prompts_of(engine)[-1].endswith(ending)

    engine = scripted("Hi")
    outside_a_rollout(client, engine, tokenizer=tiny_tokenizer(template))


def test_what_cannot_take_effect_is_refused_by_name_in_anthropics_form():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    use = {"type": "tool_use", "id": "a", "name": "add", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    forged = {"type": "thinking", "thinking": "", "signature": "ramet:!"}

    async def agent(http):
        for fields, complaint in [
            ({"messages": [said([image], "user")]}, "the type 'image'"),
            ({"messages": [*HELLO, said([use]), said([result], "user")]}, "the type 'image'"),
            ({"messages": [*HELLO, said([use])]}, "end with a tool_use"),
            ({"messages": [*HELLO, said([use | {"input": "1"}]), *HELLO]}, "an object as its input"),
            ({"messages": [*HELLO, said([forged]), *HELLO]}, "signature"),
            ({"messages": [said("Hi")]}, "start with a user message"),
            ({"messages": [said("Hi", "tool")]}, "the role user or assistant"),
            ({"messages": []}, "messages should be"),
            ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
            ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "tools[0].defer_loading"),
            ({"tools": [{"name": "add"}]}, "input_schema"),
            ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "mul"}}, "'mul'"),
            ({"tool_choice": {"type": "any"}}, "no tools"),
            ({"tool_choice": {"type": "some"}}, "auto, any, tool or none"),
            ({"output_config": {"format": {"type": "regex"}}}, "output_config.format"),
            ({"thinking": {"type": "between_tools"}}, "between_tools"),
            ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
            ({"messages": [said("x" * 300, "user")], "stream": True}, "prompt is too long"),
        ]:
            body = await http.post("messages", ASK | fields, 400)
            assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
            assert complaint in body["error"]["message"]
        # By this code, the client's tool runner knows to go on without a thread.
        refused = await http.post("messages", ASK | {"thread": {"type": "create"}}, 400)
        assert refused["error"]["details"] == {"error_code": "thread_unsupported_request"}
        assert (await http.post("messages/batches", {}, 404))["error"]["type"] == "not_found_error"
        await http.post("messages", ASK | {"metadata": {"user_id": "a"}, "service_tier": "auto"})

    assert len(played_by(agent, scripted("Hi")).turns) == 1


def test_a_served_model_takes_its_token_as_an_api_key_and_counts_tokens():
    key = {"x-api-key": "open sesame", "anthropic-version": "2023-06-01"}

    async def client(http):
        for wrong in ({}, {"x-api-key": "guess"}):
            assert (await http.post("messages", ASK, 401, **wrong))["error"]["type"] == "authentication_error"
        usage = (await http.post("messages", ASK, **key))["usage"]
        assert await http.post("messages/count_tokens", ASK, **key) == {"input_tokens": usage["input_tokens"]}
        async with http.session.get(f"{http.url}/models", headers=key) as response:
            assert (await response.json())["first_id"] == "policy"

    outside_a_rollout(client, scripted("Hi"), token="open sesame")

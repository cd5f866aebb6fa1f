"""What a request may demand of its reply, and each other field that it may have, on every kind of model."""

import pytest

from ramet.data.rows import prompt_of
from ramet.errors import BadInput
from ramet.gateway.requests import chat_prompt, completion_prompt, generate_prompt, response_prompt
from support.gateway import HELLO, continues, played_by, scripted
from support.models import TOOL_TEMPLATE, tiny_module, tiny_tokenizer

FLAT = [{"type": "function", "name": name} for name in ("add", "sub", "mul")]
NESTED = [{"type": "function", "function": {"name": tool["name"]}} for tool in FLAT]
SUM = {"name": "Sum", "schema": {"type": "object", "required": ["sum"]}, "strict": True}
FORMAT = {"type": "json_schema", "json_schema": SUM}
BUILDERS = {
    "chat": lambda **fields: chat_prompt({"messages": HELLO, "tools": NESTED, **fields}),
    "responses": lambda **fields: response_prompt({"input": "Hello", "tools": FLAT, **fields}),
    "text": lambda **fields: completion_prompt({"prompt": "Hello", **fields}),
    "generate": lambda **fields: generate_prompt({"token_ids": [5], **fields}),
}
ALL = ("add", "sub", "mul")


@pytest.mark.parametrize(
    ("chat", "responses", "offered", "forced"),
    [
        ("auto", "auto", ALL, ()),
        ("none", "none", (), ()),
        ("required", "required", ALL, ALL),
        (NESTED[1], FLAT[1], ALL, ("sub",)),
        *(
            (
                {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": NESTED[1:]}},
                {"type": "allowed_tools", "mode": mode, "tools": FLAT[1:]},
                ALL[1:],
                forced,
            )
            for mode, forced in [("auto", ()), ("required", ALL[1:])]
        ),
    ],
)
def test_both_apis_and_a_row_ask_for_the_same(chat, responses, offered, forced):
    request = {
        "tool_choice": responses,
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", **SUM}},
    }
    prompt = BUILDERS["chat"](tool_choice=chat, parallel_tool_calls=False, response_format=FORMAT)
    assert (prompt.tool_names, prompt.forced_tools, prompt.single_call) == (offered, forced, True)
    assert prompt.response_format == FORMAT
    assert prompt == BUILDERS["responses"](**request)
    assert prompt == prompt_of({"responses_create_params": {"input": "Hello", "tools": FLAT, **request}})


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("chat", {"tool_choice": "required", "tools": []}, "there are no tools"),
        ("chat", {"tool_choice": "any"}, "tool_choice should be auto, none"),
        ("chat", {"tool_choice": {"type": "function", "function": {"name": ["x"]}}}, "none of the tools"),
        ("chat", {"tool_choice": {"type": "allowed_tools", "allowed_tools": {}}}, "the mode auto or required"),
        ("chat", {"parallel_tool_calls": "no"}, "should be true or false"),
        ("chat", {"response_format": {"type": "grammar"}}, "should be text, json_object or json_schema"),
        ("chat", {"response_format": {"type": "json_schema", "json_schema": {}}}, "an object as its schema"),
        ("chat", {"functions": [{"name": "add"}]}, "functions is not supported: send tools"),
        ("chat", {"messages": [{"role": "assistant", "function_call": {"name": "add"}}]}, "function_call is not"),
        ("chat", {"max_token": 5}, "max_token is not supported"),
        ("chat", {"add_special_tokens": True}, "add_special_tokens is not supported"),
        ("chat", {"guided_json": SUM}, "guided_json is not supported: decoding is never constrained"),
        ("responses", {"tool_choice": {"type": "file_search"}}, "tool_choice should be auto, none"),
        ("responses", {"tools": [{"type": "custom", "name": "add"}]}, "has the type 'custom'"),
        ("responses", {"truncation": "auto"}, "truncation is not supported"),
        ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode is not supported"),
        ("responses", {"metadata": {"extra_body": '{"min_p": 0.1}'}}, "min_p is not supported"),
        ("text", {"tool_choice": "required"}, "tool_choice is not supported"),
        ("text", {"add_special_tokens": False}, "add_special_tokens is not supported"),
        ("generate", {"stream": True}, "stream is not supported"),
        ("generate", {"stop_token_ids": "1"}, "should be a list of token ids"),
    ],
)
def test_a_bad_field_is_refused_by_its_name(route, fields, message):
    with pytest.raises(BadInput, match=message):
        BUILDERS[route](**fields)


def test_what_asks_for_nothing_passes():
    vllm = {"top_logprobs": 0, "return_tokens_as_token_ids": True, "skip_special_tokens": False, "logit_bias": {}}
    neutral = {"frequency_penalty": 0.0, "repetition_penalty": 1.0, "audio": None, "unheard_of": None, **vllm}
    for build in BUILDERS.values():
        assert build(**neutral) == build()


TAKE_EFFECT = {
    "messages": HELLO * 2,
    "input": "Hi",
    "instructions": "Be brief.",
    "tools": FLAT[:1],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "response_format": {"type": "json_object"},
    "text": {"verbosity": "low"},
    "reasoning": {"effort": "low"},
    "stop": "x",
    **dict.fromkeys(("reasoning_effort", "verbosity"), "low"),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), 3),
}
OF_THE_ROUTES = {"n", "logprobs", "stream_options", "store", "include", "previous_response_id", "conversation"}
OF_THE_RUN = {"model", "temperature", "top_p", "seed"}
HARMLESS = {
    *("user", "safety_identifier", "metadata", "service_tier", "prediction", "max_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_each_field_of_the_sdk_takes_effect_or_is_harmless_or_is_refused(route):
    module = "chat.completion_create_params" if route == "chat" else "responses.response_create_params"
    params = pytest.importorskip(f"openai.types.{module}")
    names = (params.CompletionCreateParamsBase if route == "chat" else params.ResponseCreateParamsBase).__annotations__
    build = BUILDERS[route]
    assert len(names) > 25
    for name in names:
        if name in TAKE_EFFECT:
            assert build(**{name: TAKE_EFFECT[name]}) != build(), name
        elif name in OF_THE_ROUTES | OF_THE_RUN | HARMLESS:
            assert build(**{name: {"a": "b"}}) == build(), name
        else:
            with pytest.raises(BadInput, match=f"^{name} is not supported"):
                build(**{name: {"a": "b"}})


def test_a_served_conversation_keeps_its_ids_through_a_forced_call_and_an_answer():
    async def agent(http):
        request = {"messages": HELLO, "tools": NESTED, "response_format": FORMAT, "parallel_tool_calls": False}
        (choice,) = (await http.post("chat/completions", request | {"tool_choice": NESTED[1]}))["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]) == ("tool_calls", {"name": "sub", "arguments": '{"a": 1}'})
        result = {"role": "tool", "tool_call_id": call["id"], "content": "2"}
        await http.post("chat/completions", request | {"messages": [*HELLO, choice["message"], result]})

    completion = played_by(agent, scripted('"a":1}}</tool_call>', '{"sum": 2}'), context=1000)
    first, second = completion.turns
    assert continues(second, first) and completion.answer == '{"sum": 2}'


def test_the_effort_and_the_verbosity_reach_the_template_or_are_warned_of(caplog):
    async def agent(http):
        for effort in ("none", "high"):
            await http.post("responses", {"input": "Hi", "reasoning": {"effort": effort}, "text": {"verbosity": "low"}})

    tokenizer = tiny_tokenizer(TOOL_TEMPLATE + "{{ enable_thinking }}/{{ reasoning_effort }}")
    turns = played_by(agent, scripted("Hi"), tokenizer=tokenizer).turns
    assert [tokenizer.decode(turn.prompt_ids).rpartition(":")[2] for turn in turns] == ["False/", "/high"]
    assert caplog.text.count("reads no verbosity") == 1 and "reads no reasoning_effort" not in caplog.text


def test_an_endpoint_gets_a_rows_fields_as_they_are_and_rescoring_agrees(project, endpoint):
    request = {"input": "Hello", "tools": FLAT, "parallel_tool_calls": False, "tool_choice": FLAT[1]}
    rows = [request, {"input": "Hi", "parallel_tool_calls": False, "text": {"format": {"type": "json_schema", **SUM}}}]
    project.write_rows("rows.jsonl", [{"responses_create_params": row} for row in rows])
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("sub", "add")]
    endpoint.script = lambda asked: {"role": "assistant", "tool_calls": calls} if "tools" in asked else '{"sum": 2}'
    project.ask(endpoint)
    project.score_in_process()
    run = project.evaluate("data.validation=rows.jsonl")

    forced, typed = sorted(endpoint.requests, key=lambda asked: "tools" not in asked)
    assert (forced["tool_choice"], forced["parallel_tool_calls"], forced["messages"]) == (NESTED[1], False, HELLO)
    assert typed["response_format"] == FORMAT and "parallel_tool_calls" not in typed
    assert typed["messages"] == [{"role": "user", "content": "Hi"}]
    lines = sorted(run.rollouts("validation"), key=lambda line: line["row_index"])
    assert [call["id"] for call in lines[0]["messages"][-1]["tool_calls"]] == ["sub"]
    assert lines[1]["answer"] == '{"sum": 2}'
    (saved,) = run.path.glob("rollouts/*.jsonl")
    assert all(line["reward"] == line["previous_reward"] for line in project.rescore(saved))


AGENT = """
import openai

def play(base_url, row):
    tools = [{"type": "function", "function": {"name": name}} for name in ("add", "sub")]
    request = {"model": "any", "tools": tools, "parallel_tool_calls": False, "response_format": {"type": "json_object"}}
    messages = [{"role": "user", "content": row["prompt"]}]
    with openai.OpenAI(base_url=base_url, api_key="unused") as client:
        for choice in (tools[1], "required", "auto"):
            reply = client.chat.completions.create(**request, messages=messages, tool_choice=choice)
            messages += [reply.choices[0].message, {"role": "user", "content": "Again"}]
        schema = {"type": "json_schema", "name": "Sum", "schema": {"type": "object"}}
        flat = {"type": "function", "name": "add"}
        return client.responses.create(
            model="any", input=row["prompt"], tools=[flat], tool_choice=flat, text={"format": schema}
        ).output_text
"""


@pytest.mark.slow
def test_a_real_model_is_trained_on_exactly_what_it_sampled_for_the_official_client(project):
    tokenizer = tiny_tokenizer(TOOL_TEMPLATE)
    tokenizer.save_pretrained(project.path / "model")
    tiny_module(max_position_embeddings=1024).save_pretrained(project.path / "model")
    project.write("agent.py", AGENT)
    project.configure(env={"main": {"agent": "agent.py:play", "reward": "rewards.py:noise"}})
    run = project.train("policy.model_name=model", "grpo.num_prompts_per_step=1")

    assert all(error < 1.001 for error in run.column("token_mult_prob_error")) and len(run.metrics()) == 2
    assert all(norm > 0 for norm in run.column("grad_norm"))
    for line in run.rollouts():
        named, required, _, flat = (tokenizer.decode(turn["prompt_ids"]) for turn in line["turns"])
        assert named.endswith('<tool_call>{"name": "sub", "arguments": {') and "It must be an object." in named
        assert required.endswith('{"name": "') and flat.endswith('"add", "arguments": {')
        assert all(0 < len(turn["token_ids"]) <= 4 for turn in line["turns"])

import pytest

from ramet.chat.format import ChatFormat
from ramet.chat.messages import tool_call
from ramet.chat.transcript import Transcript
from ramet.records import Prompt, Turn
from support.models import END_OF_TURN, START, tiny_tokenizer

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich"}]


def render(tokenizer, messages, **options):
    return Transcript(ChatFormat(tokenizer, **options)).prompt(Prompt(tuple(messages)))[1]


def test_a_template_renders_as_in_transformers():
    tokenizer = tiny_tokenizer()
    for variables in ({}, {"enable_thinking": False}):
        expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, **variables)["input_ids"]
        assert list(render(tokenizer, MESSAGES, templated=True, variables=variables)) == expected


@pytest.mark.parametrize(("templated", "text"), [(True, "Hi"), (False, "Hi"), (False, "<s>Hi")])
def test_a_prompt_has_exactly_one_start_token(templated, text):
    """Failure mode 4."""
    ids = render(tiny_tokenizer(), [{"role": "user", "content": text}], templated=templated)
    assert ids[0] == START and ids.count(START) == 1


def test_a_model_that_expects_no_start_token_gets_none():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = None
    assert tokenizer.decode(render(tokenizer, MESSAGES, templated=False)) == "Be brief.\n\nGrüß dich"


def test_a_reply_ends_before_its_end_token_and_with_its_stop_string():
    tokenizer = tiny_tokenizer()
    chat, ids = ChatFormat(tokenizer, templated=True), tokenizer.encode("a . b</x> c", add_special_tokens=False)
    assert chat.decode(Turn((), (*ids, END_OF_TURN), (), (), "end_token")) == "a . b</x> c"
    assert chat.decode(Turn((), tuple(ids), (), (), "stop_string"), ["c", "</x>"]) == "a . b</x>"


def test_a_template_without_tools_gets_them_as_text():
    tool = {"type": "function", "function": {"name": "add", "description": "Adds."}}
    calls = [tool_call(name, "add", '{"a":1}') for name in "xy"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "xy"]
    messages = (*MESSAGES, {"role": "assistant", "content": "", "tool_calls": calls}, *results)
    system, _, reply, result, _ = (
        ChatFormat(tiny_tokenizer(), templated=True).text(Prompt(messages, (tool,))).split("<end>")
    )
    assert system.startswith("<s><turn>s:Be brief.\n\n") and system.endswith('{"name": "add", "description": "Adds."}')
    assert reply.count('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>') == 2
    assert result == "<turn>u:<tool_response>x</tool_response>\n<tool_response>y</tool_response>"

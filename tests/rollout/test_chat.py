import pytest

from ramet.records import Turn
from ramet.rollout.chat import ChatFormat
from support.models import END_OF_TURN, START, tiny_tokenizer

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich"}]


def test_a_template_renders_as_in_transformers():
    tokenizer = tiny_tokenizer()
    for variables in ({}, {"enable_thinking": False}):
        expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, **variables)["input_ids"]
        assert list(ChatFormat(tokenizer, templated=True, variables=variables).render(MESSAGES)) == expected


@pytest.mark.parametrize(("templated", "text"), [(True, "Hi"), (False, "Hi"), (False, "<s>Hi")])
def test_a_prompt_has_exactly_one_start_token(templated, text):
    """Failure mode 4."""
    ids = ChatFormat(tiny_tokenizer(), templated=templated).render([{"role": "user", "content": text}])
    assert ids[0] == START and ids.count(START) == 1


def test_a_model_that_expects_no_start_token_gets_none():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = None
    assert tokenizer.decode(ChatFormat(tokenizer, templated=False).render(MESSAGES)) == "Be brief.\n\nGrüß dich"


def test_a_reply_ends_before_its_end_token_and_with_its_stop_string():
    tokenizer = tiny_tokenizer()
    chat, ids = ChatFormat(tokenizer, templated=True), tokenizer.encode("a . b</x> c", add_special_tokens=False)
    assert chat.reply(Turn((), (*ids, END_OF_TURN), (), (), "end_token")) == "a . b</x> c"
    assert chat.reply(Turn((), tuple(ids), (), (), "stop_string"), ["c", "</x>"]) == "a . b</x>"


def test_tools_that_the_template_would_drop_get_a_warning(caplog):
    ChatFormat(tiny_tokenizer(), templated=True).render(MESSAGES, [{"type": "function", "function": {"name": "f"}}])
    assert "no place for them" in caplog.text

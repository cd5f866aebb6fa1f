"""What an endpoint's server leaves unparsed is read as on the local engine."""

import json

import pytest

from support.endpoint import last_text
from support.templates import FAMILIES, tokenizer_for

pytestmark = pytest.mark.usefixtures("one_row")


@pytest.fixture
def one_row(project, endpoint):
    project.ask(endpoint)
    project.write_rows("train.jsonl", [{"prompt": "Hello", "answer": "42"}])


def cut_off(text, **more):
    message = {"role": "assistant", "content": text, **more}
    return 200, json.dumps({"choices": [{"message": message, "finish_reason": "length"}]})


def answer_of(project, *overrides):
    (line,) = project.evaluate(*overrides).rollouts("validation")
    return line["turns"][-1]["message"]["content"]


@pytest.mark.parametrize("key", ["policy.model_name", "policy.tokenizer.name"])
@pytest.mark.parametrize(("family", "answer"), [("qwen3.5", ""), ("hermes", "Maybe 41")])
def test_the_template_tells_whether_a_reply_was_cut_off_in_its_reasoning(project, endpoint, key, family, answer):
    tokenizer_for(FAMILIES[family].template).save_pretrained("served")
    endpoint.script = lambda request: cut_off("Maybe 41")
    assert answer_of(project, f"{key}=served") == answer and len(endpoint.requests) == 1


@pytest.mark.parametrize(
    ("whole", "answer"), [("Easy.</think>2", ""), ("<think>Easy.</think>2", "Maybe 41"), ("2", "Maybe 41")]
)
def test_without_a_tokenizer_one_whole_reply_tells(project, endpoint, whole, answer):
    project.write_rows("train.jsonl", [{"prompt": "Hello", "answer": str(n)} for n in range(5)])
    endpoint.script = lambda request: cut_off("Maybe 41") if last_text(request) == "Hello" else whole
    lines = project.evaluate().rollouts("validation")
    assert [line["turns"][0]["message"]["content"] for line in lines] == [answer] * 5 and len(endpoint.requests) == 6


def test_reasoning_that_the_server_has_parsed_is_not_looked_for_again(project, endpoint):
    tokenizer_for(FAMILIES["qwen3.5"].template).save_pretrained("served")
    endpoint.script = lambda request: cut_off("4", reasoning="Hm.")
    assert answer_of(project, "policy.tokenizer.name=served") == "4"


@pytest.mark.parametrize("family", ["ministral", "gemma-4", "gpt-oss"])
def test_a_server_is_asked_for_the_special_tokens_that_mark_reasoning(project, endpoint, family):
    tokenizer = tokenizer_for(FAMILIES[family].template)
    tokenizer.save_pretrained("served")
    ids = tokenizer.encode(FAMILIES[family].answer, add_special_tokens=False)
    endpoint.script = lambda request: tokenizer.decode(
        ids, skip_special_tokens=request.get("skip_special_tokens", True)
    )
    assert answer_of(project, "policy.tokenizer.name=served") == "42"


def test_a_service_that_refuses_vllms_options_is_asked_without_them(project, endpoint):
    tokenizer_for(FAMILIES["hermes"].template).save_pretrained("served")
    refusal = 400, '{"error": "unknown field skip_special_tokens"}'
    endpoint.script = lambda request: refusal if "skip_special_tokens" in request else "42"
    assert answer_of(project, "policy.tokenizer.name=served") == "42"


@pytest.mark.parametrize(("whole", "answer"), [("Easy.</think>2", ""), ("2", "Maybe 41")], ids=["unparsed", "parsed"])
def test_reasoning_that_ends_without_its_closing_is_no_answer_unless_the_server_parses(
    project, endpoint, whole, answer
):
    tokenizer_for(FAMILIES["qwen3.5"].template).save_pretrained("served")
    endpoint.script = lambda request: "Maybe 41" if last_text(request) == "Hello" else whole
    assert answer_of(project, "policy.tokenizer.name=served", "policy.generation.stop_token_ids=[7]") == answer
    assert len(endpoint.requests[0]["stop_token_ids"]) == 2


def test_each_prompt_says_for_itself_whether_it_opens_reasoning(project, endpoint):
    switch = "{% if add_generation_prompt and '/think' in messages[-1].content %}<think>{% endif %}"
    tokenizer_for(FAMILIES["hermes"].template + switch).save_pretrained("served")
    project.write_rows("train.jsonl", [{"prompt": "Hello /think"}, {"prompt": "Hello"}])
    endpoint.script = lambda request: cut_off("Maybe 41")
    lines = project.evaluate("policy.tokenizer.name=served", "eval.num_repeats=2").rollouts("validation")
    assert {(line["row"]["prompt"], line["answer"]) for line in lines} == {("Hello /think", ""), ("Hello", "Maybe 41")}

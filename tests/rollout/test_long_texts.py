"""A text that is far too long is turned away before a tokenizer has to hold it."""

import asyncio
from dataclasses import replace

import pytest

import ramet
from ramet.errors import OutOfContext
from ramet.records import Prompt, Sampling
from support.engines import ScriptedEngine
from support.models import tiny_tokenizer
from support.rollouts import manager_for, model_for, play, run, task, tool_call

HUGE = "word <end> " * 3_000_000
QUESTION = {"role": "user", "content": "Hello"}


@pytest.fixture
def tokenizer():
    """Fails the test if it was given more than a sliver of the text."""
    tokenizer, lengths = tiny_tokenizer(), []

    class Counting(type(tokenizer)):
        def _encode_plus(self, text, *arguments, **options):
            lengths.append(len(text))
            assert len(text) < 100_000
            return super()._encode_plus(text, *arguments, **options)

    tokenizer.__class__ = Counting
    yield tokenizer
    assert 0 < sum(lengths) < 500_000


def test_a_huge_prompt_is_skipped(tokenizer):
    record = run(manager_for(ramet.Environment(), tokenizer=tokenizer), task(HUGE))
    assert "33,000,000 characters, and the context holds" in record.skipped


def test_a_huge_tool_result_ends_the_episode_as_truncated(tokenizer):
    class Reading(ramet.Environment):
        @ramet.tool
        def read(self) -> str:
            """Reads the file."""
            return HUGE

        def score(self, episode):
            return 0.5

    completion = play(Reading(), tool_call("read"), tokenizer=tokenizer)
    assert (completion.end_reason, completion.reward, len(completion.turns)) == ("context", 0.5, 1)


@pytest.mark.parametrize(
    "changes",
    [
        {"raw": HUGE},
        {"messages": (QUESTION | {"content": "word " * 1000},) * 1000},
        {"tools": ({"type": "function", "function": {"name": "word_" * 1_000_000}},)},
        {"prefill": "word " * 1_000_000},
    ],
    ids=["completion", "many messages", "tool", "prefill"],
)
def test_a_huge_request_is_out_of_context(tokenizer, changes):
    chat_client = model_for(tokenizer=tokenizer).open(ordered=False)
    with pytest.raises(OutOfContext):
        asyncio.run(chat_client.reply(replace(Prompt((QUESTION,)), **changes), Sampling(), 0))


def test_a_long_text_of_few_tokens_still_fits():
    tokenizer = tiny_tokenizer(merges=[("a" * 2**n, "a" * 2**n) for n in range(7)])
    chat_client = model_for(ScriptedEngine(tokenizer=tokenizer), tokenizer=tokenizer, context=2020).open(ordered=False)
    assert 2000 < len(chat_client.tokenize(Prompt((QUESTION | {"content": "a" * 128 * 2000},)))) < 2020

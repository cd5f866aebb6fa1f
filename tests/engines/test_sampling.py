"""The engine must sample what the stock model would."""

import math
from random import Random

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ramet.model import distribution
from ramet.records import Sample, Sampling
from support.engines import GREEDY, engine_for, generate, request
from support.models import ARCHITECTURES, VOCABULARY, plain_logprobs, tiny_module, tiny_policy, tiny_tokenizer
from support.samples import learner_for, train

SAMPLINGS = [Sampling(), Sampling(0.5), Sampling(1.5, top_k=5), Sampling(top_p=0.6), Sampling(0.8, 0.7, 20)]


def warped(logits, sampling):
    """The distribution that `transformers` would sample from."""
    logits = TemperatureLogitsWarper(float(sampling.temperature))(None, logits)
    logits = TopKLogitsWarper(sampling.top_k)(None, logits) if sampling.top_k else logits
    return TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)


def assert_frequencies(draws, probabilities):
    """Pearson's test, with rare outcomes pooled, at five standard deviations."""
    counts = np.bincount(draws, minlength=len(probabilities))
    expected = np.asarray(probabilities, dtype=np.float64) * len(draws)
    assert not counts[expected == 0].any()
    common = expected >= 10
    statistic = ((counts - expected)[common] ** 2 / expected[common]).sum()
    statistic += (counts - expected)[~common].sum() ** 2 / max(10, expected[~common].sum())
    assert common.sum() > 1 and statistic < common.sum() + 5 * math.sqrt(2 * common.sum())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_sampling_equals_generate(architecture, device):
    random = Random(architecture)
    system = random.choices(range(4, VOCABULARY), k=9)
    prompts = [system[:n] + random.choices(range(4, VOCABULARY), k=m) for n, m in [(9, 1), (9, 7), (4, 0), (0, 3)]]
    module = tiny_module(architecture, eos_token_id=None, tie_word_embeddings=False).to(device)
    expected = [
        module.generate(torch.tensor([prompt], device=device), max_new_tokens=12, do_sample=False)[0].tolist()
        for prompt in prompts
    ]
    assert len({token for ids in expected for token in ids[-12:]}) > 8

    for settings in ({}, {"max_batch_tokens": 5, "max_batch_sequences": 3}):
        engine = engine_for(tiny_policy(architecture, device=device, tie_word_embeddings=False), **settings)
        turns = generate(engine, [request(prompt, 12, GREEDY) for prompt in prompts])
        assert [[*turn.prompt_ids, *turn.token_ids] for turn in turns] == expected


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
def test_sampled_frequencies_match_the_distribution(sampling, device):
    module = tiny_module(scale=0.4)
    engine = engine_for(tiny_policy(scale=0.4, device=device))
    turns = generate(engine, [request([5, 6], 2, sampling, seed) for seed in range(4000)])

    with torch.no_grad():
        logits = module(torch.tensor([[5, 6, token] for token in range(VOCABULARY)])).logits
    first = warped(logits[:1, 1], sampling)[0]
    both = (first[:, None] * warped(logits[:, 2], sampling)).flatten()

    pairs = [turn.token_ids[0] * VOCABULARY + turn.token_ids[1] for turn in turns]
    assert_frequencies([turn.token_ids[0] for turn in turns], first)
    assert_frequencies(pairs, both)
    assert [sum(turn.logprobs) for turn in turns] == pytest.approx(both[pairs].log().tolist(), abs=1e-4)


def test_frequencies_over_a_vocabulary_of_several_buckets():
    logits = 2 * torch.randn(1, 1000, generator=torch.Generator().manual_seed(0))
    counters = torch.arange(10_000) * distribution.COUNTERS_PER_DRAW
    tokens = distribution.draw(logits, 1.0, torch.zeros_like(counters), counters)[:, 0]
    assert_frequencies(tokens.long(), logits.softmax(-1)[0])


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.99])
def test_a_wide_nucleus_is_found(top_p):
    logits = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0)).double()
    excluded = distribution.excluded(logits.log_softmax(-1), Sampling(top_p=top_p))
    assert torch.equal(excluded, warped(logits, Sampling(top_p=top_p)) == 0)


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=str)
@pytest.mark.parametrize("architecture", ["llama", "half-sliding", "recurrent"])
def test_sampler_and_learner_use_one_distribution(architecture, sampling, device):
    """Failure modes 17 and 18."""
    policy = tiny_policy(architecture, device=device)
    turns = generate(engine_for(policy), [request([5, 6, 7], 8, sampling, seed) for seed in range(6)])
    update, _ = train(learner_for(policy, sampling=sampling), [Sample((turn,), 1.0, 1.0) for turn in turns])
    assert update.metrics["max_seq_mult_prob_error"] < 1.0001


def test_sampler_and_learner_agree_in_bfloat16(device):
    policy = tiny_policy(dtype=torch.bfloat16, device=device, scale=0.05)
    turns = generate(engine_for(policy), [request([5, 6, 7], 8, seed=seed) for seed in range(6)])
    expected = plain_logprobs(tiny_module(scale=0.05), turns[0].prompt_ids, turns[0].token_ids)
    assert turns[0].logprobs == pytest.approx(expected.tolist(), abs=0.02)
    update, _ = train(learner_for(policy), [Sample((turn,), 1.0, 1.0) for turn in turns])
    assert update.metrics["token_mult_prob_error"] < 1.02


def test_any_end_token_finishes_a_turn_and_is_kept():
    """Failure mode 5."""
    policy = tiny_policy()
    (free,) = generate(engine_for(policy), [request([5, 6])])
    third, last = free.token_ids[2], free.token_ids[-1]
    assert free.finish_reason == "length" and free.token_ids.count(third) == free.token_ids.count(last) == 1

    for engine_ends, request_ends, length in [({1, third}, (), 3), ({1}, {third}, 3), ({1, last}, (), 8)]:
        engine = engine_for(policy, end_ids=engine_ends)
        (turn,) = generate(engine, [request([5, 6], stop_token_ids=frozenset(request_ends))])
        assert (turn.token_ids, turn.finish_reason) == (free.token_ids[:length], "end_token")


def test_a_stop_string_may_span_tokens_but_not_reach_into_the_prompt():
    tokenizer, engine = tiny_tokenizer(), engine_for(tiny_policy())
    prompt = tokenizer.encode("hello")
    turns = generate(engine, [request(prompt, 6, seed=seed) for seed in range(1000)])
    texts = [tokenizer.decode(turn.token_ids) for turn in turns]
    seed, text = next((seed, text) for seed, text in enumerate(texts) if text.isascii() and len(text) == 6)

    stops = [(text[2:4], "never"), ("o" + text[0], "hello")]
    stopped, unstopped = generate(engine, [request(prompt, 6, seed=seed, stop_strings=stop) for stop in stops])
    assert (stopped.token_ids, stopped.finish_reason) == (turns[seed].token_ids[:4], "stop_string")
    assert (unstopped.token_ids, unstopped.finish_reason) == (turns[seed].token_ids, "length")

"""A prefix tree must give what separate plain passes give, and compute each distinct token once."""

import asyncio
import logging
from itertools import product
from random import Random

import pytest
import torch

from ramet.learner.tree import cut, pack
from ramet.model import products
from support.models import (
    ARCHITECTURES,
    OPEN_MODELS,
    SHARING,
    UNSHARED,
    plain_logprobs,
    relative_error,
    tiny_module,
    tiny_policy,
)
from support.samples import learner_for, plain_gradient, random_samples, sample, train


def plain(architecture, samples):
    """Each sample's log-probabilities and the policy gradient, from one stock pass for each turn."""
    module = tiny_module(architecture)
    logprobs = [torch.cat([plain_logprobs(module, t.prompt_ids, t.token_ids) for t in s.turns]) for s in samples]
    return torch.cat(logprobs).detach(), plain_gradient(module, samples)


def measured(learner, samples):
    return torch.tensor([value for sample in asyncio.run(learner.measure(samples)) for value in sample.prev_logprobs])


def distinct_prefixes(samples):
    sequences = [turn.prompt_ids + turn.token_ids for sample in samples for turn in sample.turns]
    return {sequence[:end] for sequence in sequences for end in range(1, len(sequence))}


def seeded_architectures():
    """Further seeds are left to the slower suites."""
    for architecture, seed in product(ARCHITECTURES, range(5)):
        marks = [pytest.mark.slow] if seed > 1 else []
        if seed and architecture in OPEN_MODELS:
            marks = [pytest.mark.slow, pytest.mark.thorough]
        yield pytest.param(architecture, seed, marks=marks)


@pytest.mark.parametrize(("architecture", "seed"), list(seeded_architectures()))
def test_values_and_gradients_equal_plain_passes_however_the_batch_is_cut(architecture, seed, device):
    random = Random(f"{architecture}{seed}")
    samples = random_samples(random)
    expected_logprobs, expected_gradient = plain(architecture, samples)

    for budget in (1, random.randint(15, 50), 10_000):
        policy = tiny_policy(architecture, device=device)
        learner = learner_for(
            policy,
            micro_batch_tokens=budget,
            logprob_chunk_size=random.choice([1, 5, 1024]),
            activation_checkpointing=random.random() < 0.3,
        )
        assert policy.network.runs_trees == (architecture in SHARING)
        torch.testing.assert_close(measured(learner, samples), expected_logprobs, atol=1e-4, rtol=0)
        _, (found_gradient,) = train(learner, samples)
        assert relative_error(found_gradient, expected_gradient) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
def test_paths_longer_than_an_attention_block(architecture, device):
    random = Random(0)
    prompt = [random.randrange(200) for _ in range(170)]
    samples = [sample(prompt[: 170 - 30 * (n % 2)], random.choices(range(200), k=60), n - 1.5) for n in range(4)]
    _, (found,) = train(learner_for(tiny_policy(architecture, device=device)), samples)
    assert relative_error(found, plain(architecture, samples)[1]) < 1e-4


@pytest.mark.parametrize("architecture", UNSHARED)
def test_a_model_that_cannot_share_says_so(architecture, caplog):
    with caplog.at_level(logging.WARNING, "ramet"):
        tiny_policy(architecture)
    assert "cannot run on a prefix tree" in caplog.text


def test_a_sibling_cannot_be_seen():
    """Failure mode 19."""
    learner = learner_for(tiny_policy())
    other = sample([5, 6, 7], [20, 21, 22])
    first, second = (measured(learner, [sample([5, 6, 7], [token, 11, 12]), other]) for token in (9, 10))
    assert not torch.allclose(first[1:3], second[1:3], atol=1e-2)
    assert torch.equal(first[3:], second[3:])


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_logits_are_made_only_at_trained_positions_and_in_chunks(architecture, monkeypatch):
    """Failure mode 21."""
    policy, linear, rows = tiny_policy(architecture), torch.nn.functional.linear, []
    learner = learner_for(policy, logprob_chunk_size=8)

    def counted(inputs, weight, *bias):
        if len(weight) == policy.network.vocabulary:
            rows.append(inputs.shape[:-1].numel())
        return linear(inputs, weight, *bias)

    monkeypatch.setattr(products, "_PREFERS_ONEDNN", False)
    monkeypatch.setattr(torch.nn.functional, "linear", counted)
    measured(learner, [sample(range(200), range(20))])
    assert (sum(rows), max(rows)) == (20, 8)


@pytest.mark.parametrize("seed", range(100))
def test_a_tree_has_one_node_for_each_distinct_prefix(seed):
    samples = random_samples(Random(seed))
    tree = pack(samples, share=True)
    prefixes = [
        tuple(tree.token_ids[run.path[: depth + 1]].tolist()) for run in tree.runs for depth in run.depths.tolist()
    ]
    assert sorted(prefixes) == sorted(distinct_prefixes(samples))
    contexts = [t.prompt_ids + t.token_ids[:n] for s in samples for t in s.turns for n in range(len(t.token_ids))]
    assert [prefixes[node] for node in tree.predictors] == contexts


@pytest.mark.parametrize("seed", range(100))
def test_micro_batches_hold_every_sample_once_within_the_budget(seed):
    random = Random(seed)
    samples, budget = random_samples(random), random.randint(1, 80)
    batches = cut(samples, budget, share=True)
    assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
    for batch in batches:
        assert len(batch) == 1 or len(distinct_prefixes([samples[index] for index in batch])) <= budget


@pytest.mark.parametrize("seed", range(30))
def test_without_sharing_the_budget_counts_the_padding(seed):
    random = Random(seed)
    samples, budget = random_samples(random), random.randint(1, 150)
    batches = cut(samples, budget, share=False)
    assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
    for batch in batches:
        chains = pack([samples[index] for index in batch], share=False).runs
        assert len(batch) == 1 or len(chains) * max(chain.length for chain in chains) <= budget


def test_cuts_fall_between_groups():
    samples = [sample([group] * 100, [rollout, 1, 2]) for rollout in range(4) for group in range(3)]
    batches = cut(samples, 215, share=True)
    assert [{samples[index].turns[0].prompt_ids[0] for index in batch} for batch in batches] == [{0}, {1}, {2}]

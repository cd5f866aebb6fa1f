"""Every rank's schedule has the same passes in the same order, and together they compute little twice."""

from random import Random

import pytest

from ramet.learner.schedule import deal
from ramet.learner.sharing import size_of
from ramet.learner.tree import common_prefix
from support.samples import random_samples, sample


def passes_of(samples, schedule):
    """Each pass of a rank as its kind and its tokens. A prefix's backward pass comes once it is no longer listed."""
    passes, held = [], []
    for batch, prefixes in [*zip(schedule.batches, schedule.prefixes, strict=True), (None, [])]:
        while held != prefixes[: len(held)]:
            held.pop()
            passes.append(("prefix, backward", 0))
        kept = max((len(prefix.token_ids) for prefix in held), default=0)
        for prefix in prefixes[len(held) :]:
            held.append(prefix)
            passes.append(("prefix, forward", max(0, len(prefix.token_ids) - kept)))
            kept = max(kept, len(prefix.token_ids))
        if batch is not None:
            passes.append(("tree", size_of(*(samples[index] for index in batch), share=True) - kept if batch else 0))
    return passes


def groups(random, count, size, system, prompt, reply):
    """Replies vary in length, between groups and within them."""
    samples = []
    for group in range(count):
        prompt_ids = [1] * system + [2 + group] * (prompt - system)
        usual = reply * random.uniform(0.5, 1.5)
        samples += [sample(prompt_ids, [index] * int(1 + usual * random.uniform(0.5, 1.5))) for index in range(size)]
    return samples


@pytest.mark.parametrize("seed", range(40))
def test_ranks_get_every_sample_once_and_stay_in_lockstep(seed):
    random = Random(seed)
    samples = random_samples(random) + groups(random, random.randint(0, 6), 4, random.choice([0, 9]), 20, 5)
    samples = random.choice([samples, [each for each in samples if len(each.turns[0].prompt_ids) == 20] or samples])
    budget, ranks, share = random.randint(1, 60), random.randint(1, 5), random.random() < 0.9
    schedules = deal(samples, budget, ranks, share=share, keep_prefixes=share)

    assert len(schedules) == ranks
    assert sorted(index for own in schedules for batch in own.batches for index in batch) == list(range(len(samples)))
    assert len({tuple(kind for kind, _ in passes_of(samples, own)) for own in schedules}) == 1
    for own in schedules:
        for batch, prefixes in zip(own.batches, own.prefixes, strict=True):
            members = [samples[index] for index in batch]
            assert len(batch) <= 1 or size_of(*members, share=share) <= budget
            assert share or not prefixes
            for token_ids, _ in prefixes if batch else ():
                assert tuple(common_prefix(members)[: len(token_ids)]) == token_ids


def test_ranks_are_balanced_by_distinct_tokens_and_not_by_rollouts():
    shared = [sample([1] * 80, [rollout, 1, 2]) for rollout in range(10)]
    apart = [sample([2 + rollout] * 48, [1, 2, 3]) for rollout in range(2)]
    assert sorted(own.batches for own in deal(shared + apart, 1000, 2)) == [[list(range(10))], [[10, 11]]]


def test_one_group_keeps_all_ranks_busy_though_each_computes_its_prompt():
    samples = groups(Random(0), 1, 16, 0, 60, 30)
    assert all(any(own.batches) for own in deal(samples, 200, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("system", "budget"), [(0, 8192), (0, 12_288), (0, 32_768), (5800, 12_288)])
def test_eight_ranks_compute_little_more_than_the_distinct_tokens_of_long_prompts(system, budget):
    samples = groups(Random(0), 32, 16, system, 6000, 1024)
    distinct = size_of(*samples, share=True)
    tokens = [[size for _, size in passes_of(samples, own)] for own in deal(samples, budget, 8)]
    computed, waited_for = sum(map(sum, tokens)), 8 * sum(map(max, zip(*tokens, strict=True)))
    print(f"computed {computed / distinct:.3f}, with idle time {waited_for / distinct:.3f}")
    assert distinct <= computed <= 1.1 * distinct
    assert waited_for <= 1.35 * distinct

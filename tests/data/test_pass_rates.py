"""`ramet.PassRateSampler`."""

import json
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest
import torch

from ramet import ConfigError, PassRateSampler


class Rows(list):
    def __init__(self, *sizes_and_weights):
        self.sources = []
        for size, weight in sizes_and_weights:
            self.sources.append(SimpleNamespace(weight=weight, indices=range(len(self), len(self) + size)))
            self.extend([{}] * size)


def started(rows, seed=0, **args):
    sampler = PassRateSampler(**args)
    sampler.start(rows, seed)
    return sampler


def steps(sampler, passes, count):
    """The rows of so many steps of four, where `passes(index)` of a row's eight rollouts pass."""
    drawn = []
    for _ in range(count):
        drawn += sampler.next_rows(4)
        for index in drawn[-4:]:
            completions = [SimpleNamespace(reward=float(number < passes(index))) for number in range(8)]
            sampler.observe(index, SimpleNamespace(rollouts=[SimpleNamespace(completion=c) for c in completions]))
    return drawn


def test_every_row_comes_once_and_later_those_without_signal_come_less_often():
    drawn = steps(started(Rows((60, 1))), lambda index: (0, 4, 8)[index % 3], 600)
    assert sorted(drawn[:60]) == list(range(60)) != drawn[:60]
    never, sometimes, always = (sum(index % 3 == kind for index in drawn[60:]) for kind in range(3))
    assert (never / sometimes, always / sometimes) == pytest.approx((0.2, 0.2), abs=0.03)


@pytest.mark.parametrize("share", [0, 0.25, 0.5])
def test_rows_that_seldom_pass_are_revisited_within_their_share(share):
    drawn = steps(started(Rows((1000, 1)), revisit_share=share), lambda index: 1 if index % 2 else 6, 50)
    repeats = Counter(drawn) - Counter(set(drawn))
    assert all(index % 2 for index in repeats) and 200 * share - 6 <= repeats.total() <= 200 * share


def test_the_sources_keep_their_weights_whatever_their_pass_rates():
    drawn = steps(started(Rows((10, 3), (0, 5), (50, 1))), lambda index: 8 if index < 10 else 2, 500)
    assert sum(index < 10 for index in drawn) / len(drawn) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_it_goes_on_alike_from_a_saved_state(seed):
    random = Random(seed)
    rows = Rows((random.randint(1, 9), 1), (random.randint(1, 30), 2))
    passes = [random.randint(0, 8) for _ in rows].__getitem__
    first, second = started(rows, seed), started(rows, seed)
    steps(first, passes, random.randint(0, 20))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert steps(first, passes, 20) == steps(second, passes, 20)


def test_a_run_revisits_rows_and_resumes_exactly(project):
    project.score_in_process()
    sampler = "data={sampler: 'ramet:PassRateSampler', args: {success_reward: 0.75}}", "grpo.max_num_steps=4"
    whole = project.train(*sampler, "run_dir=whole")
    project.train(*sampler, "grpo.max_num_steps=2")
    resumed = project.train(*sampler)
    assert len({line["row_index"] for line in whole.accounted()}) < 12
    assert whole.ledger() == resumed.ledger() and torch.equal(whole.weights(4), resumed.weights(4))
    with pytest.raises(ConfigError, match="revisit_share should be at least 0 and below 1"):
        project.train(*sampler, "data.args.revisit_share=1", "run_dir=other")

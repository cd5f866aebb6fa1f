"""Every way to attend over a tree, against one dense mask."""

from random import Random

import numpy as np
import pytest
import torch

from ramet.engines.local.decoders import write_entries
from ramet.engines.local.gathered import GatheredAttention
from ramet.learner.tree import pack
from ramet.model import attention, tiles
from ramet.model.attention import AttentionOptions, Reach, Segment, TreeAttention
from ramet.model.tiles import TiledAttention
from support.attention import decoding_plan, dense_attention
from support.memory import Peak
from support.samples import random_samples

CPU = torch.device("cpu")


def inputs_for(runs, random):
    keys, queries = 1 + max(run.path.max() for run in runs), sum(run.length for run in runs)
    torch.manual_seed(random.randrange(1000))
    shapes = (queries, 4, 8), (keys, 2, 8), (keys, 2, random.choice([8, 6]))
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def random_options(random):
    reach = random.choice(
        [Reach(), Reach(), *(Reach(**{name: n}) for name in ("window", "chunk") for n in (1, 5, 1000))]
    )
    sinks = random.choice([None, torch.tensor([-3.0, 0.0, 1.0, 4.0], requires_grad=True)])
    return AttentionOptions(0.4, reach, random.choice([None, None, 1.5]), sinks)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", ["tiles", "blocks", "blocks made again"])
def test_values_and_gradients_over_a_tree(kind, seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(tiles, "_CALL_COST", random.choice([0, 30, 2048]))
    monkeypatch.setattr(tiles, "_MAX_MASKED", random.choice([3, 16, 256]))
    monkeypatch.setattr(attention, "_KEPT_KEYS", 1 << 14 if kind == "blocks" else -(1 << 30))
    monkeypatch.setattr(attention, "_MAX_SCORES", random.choice([500, 1 << 26]))
    samples = random_samples(random)
    tree = pack(samples, share=True)
    common = min(attention.common_length(tree.runs[0].path[:-1], run.path) for run in tree.runs)
    runs = tree.after(random.choice([0, random.randint(0, common)])).runs
    inputs = inputs_for(runs, random)

    options = random_options(random)
    found = (TiledAttention(runs) if kind == "tiles" else TreeAttention(runs, CPU))(None, *inputs, options)
    expected = dense_attention(runs, *inputs, options)
    torch.testing.assert_close(found, expected)
    direction = torch.randn_like(found)
    inputs += [] if options.sinks is None else [options.sinks]
    gradients = [torch.autograd.grad(each, inputs, direction) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(40))
def test_one_new_token_on_each_path(seed):
    random = Random(seed)
    plan, paths = decoding_plan(random, random.choice([2, 10, 100]), random.choice([3, 12]))
    runs, table = [Segment(path, 1) for path in paths], torch.full((len(plan.ready), 300), -1, dtype=torch.int32)
    write_entries(table, plan)
    query, key, value = inputs_for(runs, random)
    options = random_options(random)
    found = GatheredAttention(plan, table, lambda *_: (key, value))(None, query, key[:1], value[:1], options)
    torch.testing.assert_close(found, dense_attention(runs, query, key, value, options))


def test_scores_that_are_written_out_are_not_kept_for_the_backward_pass():
    tokens, heads = 512, 16
    inputs = [torch.randn(tokens, heads, 2, requires_grad=True) for _ in range(3)]
    with Peak() as seen:
        result = TreeAttention([Segment(np.arange(tokens), tokens)], CPU)(None, *inputs, AttentionOptions(softcap=1.0))
        held = seen.restart()
    score_bytes = 4 * heads * tokens**2 // 2
    assert result.requires_grad and held < score_bytes / 4

"""Each kernel against float64, at the widths of real models."""

from dataclasses import replace
from functools import partial
from itertools import product
from random import Random

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, silu

pytest.importorskip("triton")

from ramet.engines.local.decoders import write_entries
from ramet.engines.local.graphs import bucket_for
from ramet.engines.local.paged import PagedAttention, describe
from ramet.engines.local.pools import Pools
from ramet.learner.tree import pack
from ramet.model import distribution, flash
from ramet.model.attention import AttentionOptions, Reach, Segment, common_length
from ramet.model.devices import upload
from ramet.model.kernels import draw, head, norm, paged, rotary, swiglu
from ramet.model.layers import rotated
from ramet.model.network import AttentionShape
from ramet.model.trial import random_tensor, row_error
from support.attention import decoding_plan, dense_attention
from support.samples import random_samples

HEADS = {
    "qwen3-0.6b": (16, 8, 128),
    "smollm2": (9, 3, 64),
    "phi3": (2, 2, 96),
    "gemma3": (4, 1, 256),
    "qwen2.5": (14, 2, 64),
}


def assert_agree(gpu, fast, exact, *shapes):
    inputs = [random_tensor(shape, gpu.device, gpu.dtype, seed).requires_grad_() for seed, shape in enumerate(shapes)]
    doubles = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = fast(*inputs), exact(*doubles)
    direction = random_tensor(found.shape, gpu.device, gpu.dtype, 99)
    gradients = torch.autograd.grad(found, inputs, direction.to(found.dtype))
    expected_gradients = torch.autograd.grad(expected, doubles, direction.double())
    assert found.shape == expected.shape
    for pair in zip((found, *gradients), (expected, *expected_gradients), strict=True):
        assert row_error(*pair) < gpu.tolerance


@pytest.mark.parametrize(
    ("shape", "offset"), [((1, 7, 1024), 0.0), ((1, 9, 8, 128), 0.0), ((5, 2560), 1.0), ((1, 576), 0.0)]
)
def test_rms_norm(gpu, shape, offset, monkeypatch):
    monkeypatch.setattr(norm, "_BACKWARD_PROGRAMS", 3)
    fast = partial(norm.rms_norm, epsilon=0.1, offset=offset)
    assert_agree(gpu, fast, lambda rows, weight: rms_norm(rows, weight.shape, offset + weight, 0.1), shape, shape[-1:])


@pytest.mark.parametrize("model", HEADS)
def test_rotary_embedding(gpu, model):
    heads, _, width = HEADS[model]
    cos, sin = (random_tensor((1, 5, width), gpu.device, gpu.dtype, seed) for seed in (7, 8))

    def transposed(rotate):
        return lambda each: rotate(each.transpose(1, 2), cos, sin)

    assert_agree(gpu, transposed(rotary.rotate), transposed(rotated), (1, 5, heads, width))


def test_swiglu_on_halves_of_one_tensor(gpu):
    def exact(both):
        gate, up = both.chunk(2, -1)
        return silu(gate) * up

    assert_agree(gpu, lambda both: swiglu.swiglu(*both.chunk(2, -1)), exact, (1, 3, 2 * 1000))


@pytest.mark.parametrize(("vocabulary", "temperature"), [(151_936, 1.0), (50_257, 0.6), (260, 0.0)])
def test_target_logprobs(gpu, vocabulary, temperature):
    rows, targets = upload([[0, 1, 1], [vocabulary - 1, 0, 257]], gpu.device)
    fast = partial(head.target_logprobs, temperature=temperature, rows=rows, targets=targets)
    assert_agree(
        gpu, fast, lambda logits: (logits / (temperature or 1)).log_softmax(-1)[rows, targets], (2, vocabulary)
    )


def test_a_nearly_certain_token_keeps_its_small_gradient_in_half_precision(gpu):
    dtype = torch.float16 if gpu.device.type == "cpu" else gpu.dtype
    logits = torch.tensor([[7.0, 0.0, 0.0]], dtype=dtype, device=gpu.device, requires_grad=True)
    head.target_logprobs(logits, 1.0, *upload([[0], [0]], gpu.device)).backward()
    rest = 1 / (np.exp(7) + 2)
    assert logits.grad[0].tolist() == pytest.approx([2 * rest, -rest, -rest], rel=0.01)


@pytest.mark.parametrize("vocabulary", [151_936, 50_257, 260])
def test_the_kernel_draws_the_tokens_of_the_plain_path(gpu, vocabulary):
    logits = 3 * random_tensor((2, vocabulary), gpu.device, gpu.dtype, 0)
    logits[1, 3:-3] = -torch.inf  # As top-k leaves it.
    rows, counters = upload([np.arange(24) % 2, np.arange(24) * 5**24], gpu.device)
    found, expected = (each(logits, 0.8, rows, counters) for each in (draw.draw, distribution.draw))
    assert found[:, 0].tolist() == expected[:, 0].tolist() and len(set(found[:, 0].tolist())) > 6
    exact = (logits.double() / 0.8).log_softmax(-1)[rows, found[:, 0].long()]
    torch.testing.assert_close(found[:, 1].double(), exact, atol=1e-4, rtol=0)


def test_a_logit_that_is_no_number_is_not_drawn_around(gpu):
    logits = random_tensor((1, 600), gpu.device, gpu.dtype, 0)
    logits[0, 300] = torch.nan
    assert draw.draw(logits, 1.0, *upload([[0], [5]], gpu.device))[0, 1].isnan()


@pytest.mark.parametrize("seed", range(24))
def test_flash_attention_over_a_tree(gpu, seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(flash, "MAX_GATHERED_KEYS", random.choice([5, 40, 1 << 16]))
    monkeypatch.setattr(flash, "_SHORT_RUN", random.choice([0, 0.3, 2]))
    tree, window = pack(random_samples(random), share=True), random.choice([None, None, 1, 4, 1000])
    common = min(common_length(tree.runs[0].path[:-1], run.path) for run in tree.runs)
    runs = tree.after(random.choice([0, random.randint(0, common)])).runs
    heads, kv_heads, width = random.choice(list(HEADS.values()))
    queries, keys = (sum(run.length for run in runs), heads, width), (len(tree.token_ids), kv_heads, width)
    options = AttentionOptions(width**-0.5 / 2, Reach(window))
    fast = partial(flash.flash_attention(runs, gpu.device), None, options=options)
    if window == 1:  # Queries and keys then have no gradient to compare.
        query, key = (random_tensor(shape, gpu.device, gpu.dtype, 5) for shape in (queries, keys))
        exact = partial(dense_attention, runs, query.double(), key.double(), options=options)
        assert_agree(gpu, partial(fast, query, key), exact, keys)
    else:
        assert_agree(gpu, fast, partial(dense_attention, runs, options=options), queries, keys, keys)


@pytest.mark.parametrize("seed", range(8))
def test_flash_attention_with_sinks_chunks_and_a_cap(gpu, seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(flash, "MAX_GATHERED_KEYS", [5, 1 << 16][seed % 2])
    monkeypatch.setattr(flash, "_SHORT_RUN", 0.3)
    tree = pack(random_samples(random), share=True)
    reach = [Reach(), Reach(window=4), Reach(chunk=3), Reach(chunk=7)][seed // 2]
    options = AttentionOptions(0.1, reach, softcap=1.0 if seed == 5 else None)

    def with_sinks(attend):
        return lambda query, key, value, sinks: attend(query, key, value, replace(options, sinks=sinks))

    fast, exact = partial(flash.flash_attention(tree.runs, gpu.device), None), partial(dense_attention, tree.runs)
    queries, keys = (len(tree.token_ids), 8, 64), (len(tree.token_ids), 2, 64)
    assert_agree(gpu, with_sinks(fast), with_sinks(exact), queries, keys, keys, (8,))


def test_flash_attention_over_paths_of_many_blocks_and_single_queries(gpu):
    prompt = np.arange(300)
    long = [Segment(np.arange(430), 430), Segment(np.r_[prompt, 430:560], 130)]
    single = [Segment(np.r_[prompt, end], 1) for end in (300, 301)]
    for runs, keys in ((long, 560), (single, 302)):
        options, queries = AttentionOptions(), sum(run.length for run in runs)
        fast, exact = (
            partial(flash.FlashAttention(runs, gpu.device), None, options=options),
            partial(dense_attention, runs, options=options),
        )
        assert_agree(gpu, fast, exact, (queries, 4, 128), (keys, 2, 128), (keys, 2, 128))


@pytest.mark.parametrize(
    ("model", "seed"),
    [*product(HEADS, range(2)), *(pytest.param("smollm2", n, marks=pytest.mark.slow) for n in (2, 3))],
)
def test_decoding_reads_the_cache_in_place(gpu, model, seed, monkeypatch):
    random, (heads, kv_heads, width) = Random(f"{model}{seed}"), HEADS[model]
    if gpu.device.type == "cpu":
        monkeypatch.setattr(paged, "_SHORTEST_SPLIT", 64)
        heads, kv_heads = heads // kv_heads * min(2, kv_heads), min(2, kv_heads)
    plan, paths = decoding_plan(random, *((70, 4) if gpu.device.type == "cpu" else (1500, 40)))
    table = torch.full((len(plan.ready), max(plan.lengths)), 1 << 30, dtype=torch.int32, device=gpu.device)
    write_entries(table, plan)
    size, rows = int(plan.slots.max()) + 1, len(paths)
    pools = Pools([AttentionShape(heads, kv_heads, width, width, gpu.dtype)], gpu.device)
    pools.reserve(size, size)
    keys, values = (random_tensor((size, kv_heads, width), gpu.device, gpu.dtype, seed) for seed in (1, 2))
    old = upload(np.setdiff1d(np.arange(size), plan.slots), gpu.device)
    pools.store_at(old)(None, keys[old], values[old])

    bucket = bucket_for(rows)
    query, new = random_tensor((bucket, heads, width), gpu.device, gpu.dtype, 3), np.resize(plan.slots, bucket)
    inputs = upload(describe(plan, bucket, heads // kv_heads), gpu.device)
    sinks = 3 + 2 * random_tensor((heads,), gpu.device, gpu.dtype, 4)
    options = [
        AttentionOptions(0.05),
        AttentionOptions(0.05, Reach(window=40)),
        AttentionOptions(0.05, Reach(chunk=30), softcap=0.5),
        AttentionOptions(0.05, sinks=sinks),
    ][seed]
    found = PagedAttention(inputs, table, pools.addresses)(None, query, keys[new], values[new], options)
    runs = [Segment(path, 1) for path in paths]
    expected = dense_attention(runs, query[:rows].double(), keys.double(), values.double(), options)
    assert row_error(found[:rows], expected) < gpu.tolerance and not found[rows:].any()
    assert inputs[10].sum() > 1, "no prefix was shared"

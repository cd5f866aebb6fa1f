"""The engine on a GPU: graphs against eager passes, and both against the stock model."""

import asyncio
from itertools import chain
from random import Random

import pytest
import torch

pytest.importorskip("triton")

from ramet.engines.local import graphs
from ramet.engines.local.decoders import TreeDecoder
from ramet.engines.local.paged import PagedDecoding
from ramet.records import Sampling
from support.engines import GREEDY, engine_for, generate, request
from support.models import plain_logprobs, tiny_module, tiny_policy
from support.routing import forced_logprobs, replaying_policy, tiny_mixture

pytestmark = pytest.mark.slow

SMALL = {"max_batch_sequences": 16}
THOROUGH = [pytest.param(each, marks=[pytest.mark.thorough]) for each in ("gpt-oss", "gemma2", "llama4")]


def groups(random, sampling=None):
    """Two prompts with answers of unlike lengths, so that the batch shrinks through a bucket."""
    system = random.choices(range(4, 200), k=20)
    prompts = [system + random.choices(range(4, 200), k=length) for length in (30, 17)]
    return [request(prompts[seed % 2], 2 + seed % 3, sampling, seed) for seed in range(10)]


def assert_as_stock(turns, module, gpu, temperature=1.0):
    for turn in turns:
        expected = plain_logprobs(module, turn.prompt_ids, turn.token_ids, temperature).tolist()
        assert turn.logprobs == pytest.approx(expected, abs=gpu.model_tolerance)


@pytest.mark.parametrize(
    "architecture", ["qwen3", "half-sliding", "qwen3-moe", "gpt2", "qwen3.5", "recurrent", *THOROUGH]
)
def test_it_samples_as_the_stock_model_does(gpu, policy_on, sizes, architecture, switched_off):
    turns = generate(engine_for(policy_on(architecture, pad_token_id=None), **SMALL), groups(Random(0), Sampling(0.8)))
    assert_as_stock(turns, tiny_module(architecture, pad_token_id=None, **sizes), gpu, 0.8)
    # Whether experts can be captured depends on the GPU, and on the release of torch.
    assert set(switched_off()) <= ({"Decoding by CUDA graphs"} if architecture in ("qwen3-moe", "gpt-oss") else set())


@pytest.mark.parametrize("sampling", [Sampling(0.7, 0.9, 20), GREEDY], ids=str)
def test_graphs_give_what_eager_passes_give_and_run_no_python_of_the_model(policy_on, sampling, monkeypatch):
    policy, passes = policy_on(), []
    with_graphs = engine_for(policy, **SMALL)
    monkeypatch.setattr(PagedDecoding, "capture", lambda *_: None)
    eager = engine_for(policy, **SMALL)
    policy.network.module.register_forward_hook(lambda *_: passes.append(1))

    found = generate(with_graphs, groups(Random(1), sampling))
    assert len(passes) == 1
    expected = generate(eager, groups(Random(1), sampling))
    assert len(passes) == 1 + 4
    for turn, other in zip(found, expected, strict=True):
        assert turn.token_ids == other.token_ids and turn.logprobs == pytest.approx(other.logprobs, abs=1e-3)


def test_graphs_and_passes_that_start_ahead_give_the_routes_that_they_took(gpu, sizes, switched_off):
    module = tiny_mixture(experts_implementation="batched_mm", head_dim=128, initializer_range=sizes["scale"])
    policy, passes = replaying_policy(module.to(gpu.device), dtype=gpu.dtype), []
    engine = engine_for(policy, **SMALL)
    module.register_forward_hook(lambda *_: passes.append(1))
    turns = generate(engine, groups(Random(1)))
    assert len(passes) == 1 and not switched_off()
    stock = tiny_mixture(head_dim=128, initializer_range=sizes["scale"])
    for turn in turns:
        assert turn.logprobs == pytest.approx(forced_logprobs(stock, turn).tolist(), abs=gpu.model_tolerance)


def test_graphs_outlast_new_weights_and_a_cache_that_grows_or_is_freed(gpu, policy_on, sizes, switched_off):
    policy, module = policy_on(), tiny_module("qwen3", **sizes)
    engine, held = engine_for(policy, **SMALL), []

    async def run():
        for version in (1, 2):
            short = await asyncio.gather(*(engine.generate(request([5], 8, seed=seed)) for seed in range(2)))
            long = await engine.generate(request(range(100 * version), 2))
            assert_as_stock([*short, long], module, gpu)
            async with engine.updating(version):
                held.append(torch.full((1 << 18,), torch.nan, device=gpu.device))  # Where the cache was.
                for weight in (*module.parameters(), *policy.network.module.parameters()):
                    weight.data *= 0.5

    asyncio.run(run())
    assert not switched_off()


def test_a_pass_that_starts_before_the_last_tokens_are_read_changes_no_token(gpu, policy_on, sizes, monkeypatch):
    """Sequences end at unforeseen tokens, and the next turn of each finds its history in the cache."""
    advance_ahead, started = TreeDecoder.advance_ahead, []

    def watched(*arguments):
        started.append(advance_ahead(*arguments))
        return started[-1]

    async def two_turns(engine, seed):
        first = await engine.generate(request([5, 6, 7], 8, Sampling(1.0 + seed % 2), seed))
        return first, await engine.generate(request([*first.prompt_ids, *first.token_ids, 8], 3, seed=seed))

    async def run(way):
        monkeypatch.setattr(TreeDecoder, "advance_ahead", way)
        engine = engine_for(policy_on(), end_ids=range(0, 300, 13), max_batch_sequences=8)
        return await asyncio.gather(*(two_turns(engine, seed) for seed in range(4))), engine.computed_tokens

    found, computed = asyncio.run(run(watched))
    expected, needed = asyncio.run(run(lambda *_: None))
    assert sum(map(bool, started)) > 2 and {first.finish_reason for first, _ in found} == {"end_token", "length"}
    assert_as_stock([second for _, second in found], tiny_module("qwen3", **sizes), gpu)
    if gpu.dtype == torch.float32:  # In bfloat16, a batch of another shape may round to another token.
        assert [each.token_ids for each in chain(*found)] == [each.token_ids for each in chain(*expected)]
        assert needed <= computed <= needed + len(found)


def test_running_out_of_memory_in_a_capture_shrinks_the_batch(gpu, policy_on, sizes, monkeypatch, switched_off):
    forward = PagedDecoding._forward

    def short_of_memory(self, inputs):
        if inputs.shape[1] > 8:
            torch.empty(1 << 60, dtype=torch.uint8, device=gpu.device)
        return forward(self, inputs)

    monkeypatch.setattr(PagedDecoding, "_forward", short_of_memory)
    engine = engine_for(policy_on(), max_batch_sequences=32)
    assert engine.limits.sequences == 8 and not switched_off()
    assert_as_stock(generate(engine, groups(Random(2))), tiny_module("qwen3", **sizes), gpu)


def test_every_batch_has_a_bucket_with_little_padding():
    for rows in range(1, 1025):
        assert rows <= graphs.bucket_for(rows) < max(9, 2 * rows) and graphs.bucket_for(rows) - rows < 64


@pytest.mark.gpu
def test_a_full_batch_of_long_contexts_in_every_bucket(switched_off):
    """Too large for the interpreter."""
    sizes = {"head_dim": 128, "scale": 0.05, "max_position_embeddings": 8192}
    policy, random = tiny_policy("qwen3", device="cuda", dtype=torch.bfloat16, **sizes), Random(0)
    prompts = [random.choices(range(200), k=random.choice([40, 700, 6000])) for _ in range(20)]
    requests = [request(prompts[seed % 20], 2 + seed // 8, seed=seed) for seed in range(600)]
    turns = generate(engine_for(policy, context_length=8192, max_batch_sequences=600), requests)
    module = tiny_module("qwen3", **sizes).cuda()
    for turn in turns[::7]:
        assert turn.logprobs == pytest.approx(
            plain_logprobs(module, turn.prompt_ids, turn.token_ids).tolist(), abs=0.05
        )
    assert not switched_off()

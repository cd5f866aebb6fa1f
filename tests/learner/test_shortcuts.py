"""What makes a step fast must leave its result alone."""

import asyncio
import gc
import sys
from random import Random

import psutil
import pytest
import torch

from ramet.engines.local import packing
from ramet.learner import passes, sliced_head
from ramet.learner.fused import fused_forwards
from ramet.learner.prefix import Prefix
from ramet.learner.tree import pack
from ramet.model import products
from ramet.model.layers import computing_with
from ramet.model.network import Network
from ramet.records import Sample
from support.engines import engine_for, request
from support.models import (
    ARCHITECTURES,
    END,
    gradient,
    plain_logprobs,
    relative_error,
    shaken,
    tiny_module,
    tiny_policy,
)
from support.project import eventually
from support.samples import learner_for, sample, train, turn

needs_onednn = pytest.mark.skipif(not products.HAS_ONEDNN, reason="needs oneDNN on x86")
BIASED = {"attention_bias": True, "tie_word_embeddings": True}


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=needs_onednn)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fused_layers_add_up_the_stock_gradient(architecture, onednn, monkeypatch):
    monkeypatch.setattr(products, "_PREFERS_ONEDNN", onednn)
    stock, fused = (shaken(tiny_module(architecture, **BIASED)) for _ in range(2))
    for module, forwards in ((stock, {}), (fused, fused_forwards(fused))):
        with computing_with(forwards):
            for prompt in ([5, END, 5, 9], [7]):
                plain_logprobs(module, prompt, [11, 5, 12]).sum().backward()
    for found, expected in zip(fused.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-4 * gradient([expected]).norm() + 1e-5, rtol=0)
    assert not any("forward" in vars(layer) for layer in fused.modules())


def test_a_layer_is_fused_for_what_it_computes_and_not_for_its_name():
    module = tiny_module()
    first, second = module.model.layers
    second.mlp.act_fn = torch.nn.GELU()
    second.input_layernorm.register_forward_hook(lambda _, __, output: output + 1)
    forwards = fused_forwards(module)
    assert first.mlp in forwards and first.input_layernorm in forwards
    assert second.mlp not in forwards and second.input_layernorm not in forwards


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=needs_onednn)])
@pytest.mark.parametrize("seed", range(12))
def test_a_sliced_head_adds_up_the_gradient_of_the_whole_softmax(seed, onednn, monkeypatch):
    monkeypatch.setattr(products, "_PREFERS_ONEDNN", onednn)
    random = Random(seed)
    torch.manual_seed(seed)
    vocabulary, temperature = random.choice([7, 2048, 2049, 5000]), random.choice([0, 0.3, 1, 2])
    pairs = {(0, 0), (0, vocabulary - 1), *((random.randrange(5), random.randrange(vocabulary)) for _ in range(9))}
    rows, targets = torch.tensor(sorted(pairs)).T
    # The largest logits would overflow their exponential.
    weight, hidden = torch.randn(vocabulary, 8) * random.choice([0.1, 1, 30]), torch.randn(6, 8)
    sliced = weight.requires_grad_(seed % 4 > 0), hidden.requires_grad_()
    whole = [each.detach().double().requires_grad_(each.requires_grad) for each in sliced]
    for advantages in torch.randn(2, len(pairs)):
        found = sliced_head.target_logprobs(*sliced, temperature, rows, targets)
        expected = (whole[1] @ whole[0].T / (temperature or 1)).log_softmax(-1)[rows, targets]
        torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-4)
        (found @ advantages + expected @ advantages.double()).backward()
    for found, expected in zip(sliced, whole, strict=True):
        if expected.requires_grad:
            assert relative_error(found.grad, expected.grad) < 1e-4
        else:
            assert found.grad is None


def test_only_a_head_that_is_one_float32_product_is_sliced():
    plain, biased = tiny_module(), tiny_module()
    biased.lm_head.bias = torch.nn.Parameter(torch.ones(biased.lm_head.out_features))
    assert sliced_head.sliceable_weight(Network(plain)) is plain.lm_head.weight
    for module in (biased, tiny_module("gemma2"), tiny_module().bfloat16()):
        assert sliced_head.sliceable_weight(Network(module)) is None


@needs_onednn
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_weights_sample_as_the_model_does_also_after_an_update(architecture, monkeypatch):
    monkeypatch.setattr(packing, "_SMALLEST", 0)
    policy, stock = tiny_policy(architecture, **BIASED), tiny_module(architecture, **BIASED)
    engine = engine_for(policy)

    async def check():
        for version in (1, 2):
            requests = [request([5, 6, 7 + seed % 2], 4, seed=seed) for seed in range(3)]
            for each in await asyncio.gather(*map(engine.generate, requests)):
                expected = plain_logprobs(stock, each.prompt_ids, each.token_ids).tolist()
                assert list(each.logprobs) == pytest.approx(expected, abs=1e-4)
            for weight in stock.parameters():
                weight.data += 0.1 * torch.randn_like(weight)
            await engine.load(version, dict(stock.named_parameters()))

    asyncio.run(check())


def long_prompts(random):
    """A system prompt, two groups, and in one of them a second turn whose history was rewritten."""
    system, samples = random.choices(range(200), k=40), []
    for _ in range(2):
        prompt = system + random.choices(range(200), k=50)
        samples += [sample(prompt, random.choices(range(200), k=9), random.gauss(0, 1)) for _ in range(3)]
    samples[0] = Sample((*samples[0].turns, turn([*samples[0].turns[0].prompt_ids[:89], 3, 4], [5, 6])), 1.0, 1.0)
    return samples


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "qwen3-moe", "gpt2", "half-sliding"])
def test_a_prefix_is_computed_once_for_all_its_micro_batches(architecture, recomputed, device):
    samples = long_prompts(Random(0))

    def trained(budget):
        policy, computed = tiny_policy(architecture, device=device), []
        reference = Network(shaken(tiny_module(architecture)).to(device))
        settings = {"micro_batch_tokens": budget, "activation_checkpointing": recomputed}
        learner = learner_for(policy, loss={"reference_policy_kl_penalty": 0.5}, reference=reference, **settings)
        for network in (policy.network, reference):
            network.module.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0]))
        update, (found,) = train(learner, samples)
        # Some models reach their logits through a pass of one token.
        return update.metrics, found, sum(ids.numel() for ids in computed if ids.numel() > 1)

    (together, expected, _), (apart, found, computed) = trained(10_000), trained(1)
    assert (together["num_micro_batches"], apart["num_micro_batches"]) == (1, 6)
    assert relative_error(found, expected) < 1e-4 and apart["kl_penalty"] == pytest.approx(together["kl_penalty"], 1e-4)
    # Only a prompt's last token, which predicts, is there for each rollout.
    assert computed / 2 == apart["num_learner_tokens"] == len(pack(samples, share=True).token_ids) + 4


def test_no_prefix_outlives_its_update_or_a_shortage_of_memory(monkeypatch):
    loss, failures = passes.policy_loss, [MemoryError()]

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return loss(*arguments)

    monkeypatch.setattr(passes, "policy_loss", failing_once)
    learner = learner_for(tiny_policy("sliding"), micro_batch_tokens=110, activation_checkpointing=True)
    assert train(learner, long_prompts(Random(0)))[0].metrics["num_out_of_memory"] == 1
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Prefix]


def test_a_rotary_embedding_that_follows_the_length_keeps_its_gradient():
    factors = {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 4.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, **factors}
    together, apart = (
        train(learner_for(tiny_policy(rope_parameters=rope), micro_batch_tokens=size), long_prompts(Random(0)))[1][0]
        for size in (10_000, 1)
    )
    assert relative_error(apart, together) < 1e-4


@pytest.mark.skipif(sys.platform != "linux", reason="is about GNU OpenMP")
def test_the_thread_that_has_loaded_a_model_keeps_no_workers():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    policy = tiny_policy()
    torch.set_num_threads(3)
    try:
        before = threads()
        torch.ones(1 << 20).sum()
        workers = threads() - before
    finally:
        torch.set_num_threads(1)
    asyncio.run(policy.compute(int))
    assert workers and eventually(lambda: not workers & threads())

"""The learner on a GPU's fast paths, against one stock pass for each turn."""

from random import Random

import pytest
import torch

pytest.importorskip("triton")

from ramet.learner.memory import Activations, Recomputed
from ramet.learner.settings import LearnerSettings
from ramet.model import fusion, lora
from ramet.model.footprint import Footprint
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.model.routing import experts_of
from ramet.model.settings import LoraSettings
from support.models import ARCHITECTURES, OPEN_MODELS, relative_error, shaken, tiny_module
from support.samples import learner_for, plain_gradient, random_samples, sample, train


def samples_with_a_long_prompt(random):
    prompt = random.choices(range(200), k=40)
    return [*random_samples(random)[:5], *(sample(prompt, [9, n, 7, 7], n - 0.7) for n in range(3))]


def marked(architecture):
    marks = [] if architecture == "qwen3" else [pytest.mark.slow]
    if architecture in OPEN_MODELS and architecture != "gpt-oss":
        marks.append(pytest.mark.thorough)
    return pytest.param(architecture, marks=marks)


@pytest.mark.parametrize("architecture", list(map(marked, ARCHITECTURES)))
def test_the_gradient_is_the_plain_one(gpu, sizes, architecture, switched_off):
    random = Random(architecture)
    samples, module = samples_with_a_long_prompt(random), shaken(tiny_module(architecture, **sizes))
    expected = plain_gradient(module, samples)
    module.zero_grad()
    policy = Policy(Network(module.to(gpu.device)), gpu.dtype)
    may_flip = gpu.dtype == torch.bfloat16 and experts_of(module)  # A token may then go to another expert.
    for settings in ({}, {"micro_batch_tokens": 45, "activation_checkpointing": True, "logprob_chunk_size": 5}):
        _, (found,) = train(learner_for(policy, optimizer={"lr": 0.0}, **settings), samples)
        assert relative_error(found, expected) < gpu.model_tolerance * (3 if may_flip else 1)
    fast = policy.network.fast
    assert fast.head and fast.flash == policy.network.runs_trees and not switched_off()


def test_an_adapters_gradient_is_the_plain_one(gpu, sizes, switched_off):
    def adapted():
        module = tiny_module("qwen3", **sizes)
        adapter = lora.new_adapter(module, LoraSettings(dim=4, alpha=4), "base")
        for name, weight in module.named_parameters():
            weight.data += 0.05 * torch.arange(weight.numel()).sin().view_as(weight) * ("lora_B" in name)
        return module, adapter

    samples, (module, adapter) = samples_with_a_long_prompt(Random(0)), adapted()
    policy = Policy(Network(module.to(gpu.device)), gpu.dtype, adapter=adapter)
    _, (found,) = train(learner_for(policy), samples)
    assert relative_error(found, plain_gradient(adapted()[0], samples)) < gpu.model_tolerance
    assert module.model.layers[0].mlp in policy.network.fast.forwards and not switched_off()


@pytest.mark.parametrize("recomputed", [Recomputed(0, logits=False), Recomputed(0), Recomputed(1)], ids=str)
def test_only_as_much_is_computed_again_as_the_memory_requires(gpu, policy_on, sizes, recomputed):
    samples = [sample([5, n], range(n, n + 9), n - 0.7) for n in range(2)]
    policy, calls = policy_on(), []
    model = Footprint.of(policy.network.module, torch.bfloat16)
    settings = {"logprob_chunk_size": 9, "micro_batch_tokens": 100}
    unlimited = Activations(model, LearnerSettings(**settings), 0)
    memory = unlimited.needed(20, recomputed) + 2 * 2 * model.kv_bytes
    learner = learner_for(policy, activations=Activations(model, unlimited.settings, memory), **settings)
    watched = [*(layer.mlp for layer in policy.network.module.model.layers), policy.network.module.lm_head]
    for layer in watched:
        layer.register_forward_pre_hook(lambda layer, inputs: calls.append(layer))

    _, (found,) = train(learner, samples)
    # The head is called once without rows, and then for two chunks.
    assert [calls.count(layer) for layer in watched] == [1 + recomputed.layers, 1, 3 + recomputed.logits]
    assert relative_error(found, plain_gradient(tiny_module("qwen3", **sizes), samples)) < gpu.model_tolerance


@pytest.mark.parametrize(
    ("architecture", "counts"),
    [("qwen3", (9, 2, 2)), ("llama", (5, 2, 2)), ("half-sliding", (13, 0, 2)), ("gpt2", (0, 0, 0))],
)
def test_layers_are_found_by_what_they_compute(architecture, counts):
    module = tiny_module(architecture)
    kinds = fusion.norm_forwards, fusion.mlp_forwards, fusion.rotary_forwards
    assert tuple(len(find(module)) for find in kinds) == counts


@pytest.mark.parametrize(("model_type", "changes"), [("cohere", {}), ("phi3", {"partial_rotary_factor": 0.5})])
def test_another_rotary_embedding_of_the_same_name_keeps_its_own_code(
    gpu, sizes, model_type, changes, monkeypatch, switched_off
):
    monkeypatch.setitem(ARCHITECTURES, model_type, (model_type, ARCHITECTURES["llama"][1] | changes))
    samples, module = random_samples(Random(0))[:3], tiny_module(model_type, **sizes)
    policy = Policy(Network(module.to(gpu.device)), gpu.dtype)
    _, (found,) = train(learner_for(policy), samples)
    assert relative_error(found, plain_gradient(tiny_module(model_type, **sizes), samples)) < gpu.model_tolerance
    assert not switched_off()

"""Today's open architectures from sampling to export, on paths longer than their windows and chunks."""

import asyncio
from random import Random

import pytest
import torch

import ramet
from ramet.model.loading import load_policy
from ramet.model.settings import ModelSettings
from ramet.records import Sample
from support.engines import engine_for, generate, request
from support.exports import logprob_gap, open_model, save_model, turns_of
from support.models import OPEN_MODELS, VOCABULARY, plain_logprobs, relative_error, shaken, tiny_module, tiny_policy
from support.ranks import Case, assert_as_one_process, compare, in_ranks
from support.samples import learner_for, plain_gradient, train, turn

pytestmark = pytest.mark.slow
for_each_model = pytest.mark.parametrize("architecture", OPEN_MODELS)


SCALE = 0.1
"""At the usual 0.2, the last bit of Qwen3-Next's weights moves their gradients by more than 1e-4."""


def eager(module):
    module.set_attn_implementation("eager")
    return module


def tokens(random, low, high):
    return random.choices(range(4, VOCABULARY), k=random.randint(low, high))


def deep_samples(random):
    """Each branches off an earlier one, at any depth."""
    paths, samples = [tokens(random, 50, 60)], []
    for _ in range(6):
        path = random.choice(paths)
        prompt = path[: random.choice([len(path), random.randint(1, len(path))])] + tokens(random, 0, 9)
        answer = tokens(random, 1, 20)
        paths.append(prompt + answer)
        samples.append(Sample((turn(prompt, answer),), 0.0, random.gauss(0, 1)))
    return samples


@for_each_model
def test_sampler_and_learner_agree_with_plain_passes(architecture):
    random, module, policy = Random(0), tiny_module(architecture), tiny_policy(architecture)
    system = tokens(random, 17, 17)
    prompts = [system + tokens(random, 3, 25) for _ in range(2)] + [tokens(random, 2, 2)]
    engine = engine_for(policy, max_batch_tokens=29)
    first = generate(engine, [request(prompts[seed % 3], 14, seed=seed) for seed in range(6)])
    second = generate(engine, [request([*each.prompt_ids, *each.token_ids, 7, 8], 5) for each in first])

    samples = [Sample(turns, 0.0, 1.0) for turns in zip(first, second, strict=True)]
    assert policy.network.runs_trees
    for sample in asyncio.run(learner_for(policy).measure(samples)):
        sampled = [value for each in sample.turns for value in each.logprobs]
        plain = torch.cat([plain_logprobs(module, each.prompt_ids, each.token_ids) for each in sample.turns])
        assert list(sample.prev_logprobs) == pytest.approx(sampled, abs=1e-4)
        assert plain.tolist() == pytest.approx(sampled, abs=1e-4)


@pytest.mark.parametrize("seed", range(2))
@for_each_model
def test_every_weight_gets_its_plain_gradient(architecture, seed):
    samples, module = deep_samples(Random(seed)), eager(shaken(tiny_module(architecture, scale=SCALE)))
    sizes = [weight.numel() for weight in module.parameters()]
    expected = plain_gradient(module, samples).split(sizes)

    policy = tiny_policy(architecture, scale=SCALE)
    shaken(policy.network.module)
    learner = learner_for(policy, micro_batch_tokens=[10_000, 90][seed], activation_checkpointing=seed == 1)
    _, (found,) = train(learner, samples)
    for (name, _), part, wanted in zip(module.named_parameters(), found.split(sizes), expected, strict=True):
        assert (part - wanted).norm() <= 1e-4 * wanted.norm() + 1e-6, name
    assert relative_error(found, torch.cat(expected)) < 1e-4


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """One pair of processes trains every architecture."""
    folder, cases = tmp_path_factory.mktemp("open"), {}
    for architecture in OPEN_MODELS:
        shaken(tiny_module(architecture, scale=SCALE)).save_pretrained(folder / architecture)
        cases[architecture] = Case(folder / architecture, (2, 1, 1))
    return cases, in_ranks(cases, folder / "ranks"), folder / "ranks"


@for_each_model
def test_two_ranks_equal_one_process(architecture, ranks):
    cases, metrics, folder = ranks
    assert_as_one_process(architecture, cases[architecture], metrics[architecture], folder)


@pytest.mark.thorough
def test_sinks_caps_and_chunks_hold_on_other_meshes(tmp_path):
    for architecture in ("gpt-oss", "gemma2", "llama4"):
        shaken(tiny_module(architecture, scale=SCALE)).save_pretrained(tmp_path / architecture)
    cases = {
        "gpt-oss, context": Case(tmp_path / "gpt-oss", context=2),
        "gpt-oss, experts": Case(tmp_path / "gpt-oss", (2, 1, 2), {"activation_checkpointing": True}),
        "gemma2, context": Case(tmp_path / "gemma2", context=2),
        "gemma2, tensor": Case(tmp_path / "gemma2", (1, 2, 1)),
        "gemma2, lora": Case(
            tmp_path / "gemma2", (2, 1, 1), {"lora": {"dim": 3}}, {"reference_policy_kl_penalty": 0.5}
        ),
        "llama4, context": Case(tmp_path / "llama4", context=2),
    }
    compare(cases, tmp_path / "ranks")


@for_each_model
def test_an_export_loads_again_and_gives_the_samplers_logprobs(architecture, project):
    base, out = project.path / "base", project.path / "out"
    save_model(architecture, base)
    settings = "policy.generation.max_new_tokens=16", "grpo.num_prompts_per_step=1", "checkpointing.save_period=1"
    run = project.train("policy.model_name=base", *settings)
    assert max(run.column("token_mult_prob_error")) < 1.0001
    ramet.export(run.path, out, checkpoint=1, precision="float32")

    turns = turns_of(run, 2)  # They were sampled with the weights of the first step.
    assert (
        logprob_gap(eager(open_model(out, base)), turns) < 1e-4 < logprob_gap(eager(open_model(base, base)), turns) / 10
    )
    policy = load_policy(ModelSettings(model_name=str(out), device="cpu"), str(out), trainable=False)
    found = policy.logprobs(turns[0]["prompt_ids"] + turns[0]["token_ids"])[len(turns[0]["prompt_ids"]) - 1 :]
    assert policy.network.runs_trees and found == pytest.approx(turns[0]["logprobs"], abs=1e-4)

"""The entropy bonus, Dr. GRPO's normalisation and a custom loss, against plain passes of the stock model."""

import math
import textwrap
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from ramet import RunError
from ramet.records import Sampling, TeacherScores
from support.models import gradient, plain_logprobs, relative_error, tiny_module, tiny_policy
from support.samples import as_sampled_by, learner_for, random_samples, sample, train

SMALL_PASSES = {"micro_batch_tokens": 24, "logprob_chunk_size": 5}


def some_samples():
    """The first has no advantage."""
    first, *others = random_samples(Random(3))
    return [replace(first, advantage=0.0), *others]


def logprobs_of(module, sample, temperature=1.0):
    return torch.cat([plain_logprobs(module, turn.prompt_ids, turn.token_ids, temperature) for turn in sample.turns])


def entropies_of(module, sample, temperature):
    def of_turn(turn):
        logits = module(torch.tensor([turn.prompt_ids + turn.token_ids])).logits[0, len(turn.prompt_ids) - 1 : -1]
        return torch.distributions.Categorical(logits=logits / temperature).entropy()

    return torch.cat([of_turn(turn) for turn in sample.turns])


def assert_gradient(found, loss, module):
    loss.backward()
    assert relative_error(found, gradient(module.parameters())) < 1e-4


@pytest.fixture
def custom(tmp_path):
    """The setting for a loss function with this body."""

    def write(body):
        lines = textwrap.indent(textwrap.dedent(body), "    ")
        (tmp_path / "losses.py").write_text(f"import torch\n\ndef own(inputs, **args):\n{lines}\n")
        return {"custom": f"{tmp_path}/losses.py:own"}

    return write


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_the_entropy_bonus_covers_every_rollout_at_the_sampling_temperature(temperature):
    samples, module = some_samples(), tiny_module()
    learner = learner_for(tiny_policy(), loss={"entropy_coef": 2.0}, sampling=Sampling(temperature), **SMALL_PASSES)
    update, (found,) = train(learner, samples)

    entropy = torch.cat([entropies_of(module, each, temperature) for each in samples]).mean()
    reinforce = torch.cat([-each.advantage * logprobs_of(module, each, temperature) for each in samples]).mean()
    assert update.metrics["entropy"] == pytest.approx(entropy.item(), rel=1e-5)
    assert_gradient(found, reinforce - 2 * entropy, module)


def test_the_entropy_bonus_ignores_top_k_and_the_normalisation_and_needs_no_advantage():
    samples, module = [replace(each, advantage=0.0) for each in some_samples()], tiny_module()
    learner = learner_for(tiny_policy(), loss={"entropy_coef": 0.5, "fixed_length": 9}, sampling=Sampling(top_k=3))
    _, (found,) = train(learner, samples)
    assert_gradient(found, -0.5 * torch.cat([entropies_of(module, each, 1.0) for each in samples]).mean(), module)


def test_dr_grpo_divides_by_the_rollouts_times_a_constant():
    samples, module = some_samples(), tiny_module()
    _, (found,) = train(learner_for(tiny_policy(), loss={"fixed_length": 50}, **SMALL_PASSES), samples)
    total = sum(-each.advantage * logprobs_of(module, each).sum() for each in samples)
    assert_gradient(found, total / (50 * len(samples)), module)


@pytest.mark.parametrize(
    ("settings", "reduce"),
    [
        ({}, lambda losses: torch.cat(losses).mean()),
        ({"token_level_loss": False}, lambda losses: sum(each.mean() for each in losses) / len(losses)),
        ({"fixed_length": 7}, lambda losses: torch.cat(losses).sum() / (7 * len(losses))),
    ],
)
def test_a_custom_loss_is_corrected_and_normalised_as_the_built_in_one(custom, settings, reduce):
    samples, module = as_sampled_by(tiny_module(scale=0.19), some_samples()), tiny_module()
    loss = custom("return (inputs.logprobs.cumsum(0) - args['shift'] * inputs.advantages).square()")
    loss |= {"args": {"shift": 3}, "use_importance_sampling_correction": True, **settings}
    update, (found,) = train(learner_for(tiny_policy(), loss=loss, **SMALL_PASSES), samples)

    losses = []
    for each in samples:
        logprobs = logprobs_of(module, each)
        weights = (logprobs.detach() - torch.tensor(each.logprobs)).exp()
        losses.append(weights * (logprobs.cumsum(0) - 3 * each.advantage).square())
    assert update.metrics["loss"] == pytest.approx(reduce(losses).item(), rel=1e-4)
    assert_gradient(found, reduce(losses), module)


def test_a_custom_loss_is_given_each_member_and_may_change_it(custom):
    samples = as_sampled_by(tiny_module(scale=0.19), [sample([5, 6], [7, 8, 9], (1.0, 0.0, -2.0))])
    samples = [replace(samples[0], reward=0.0, teacher=TeacherScores(np.array([-1.0, -2.0, -3.0]), weight=0.0))]
    body = """
        names = "logprobs prev_logprobs sampler_logprobs advantages reference_logprobs teacher_logprobs".split()
        args["seen"]({name: getattr(inputs, name).tolist() for name in names})
        loss = -inputs.logprobs
        for name in names:
            getattr(inputs, name).add_(100)
        return loss
    """
    seen = []
    loss = custom(body) | {"args": {"seen": seen.append}, "reference_policy_kl_penalty": 0.1}
    reference = tiny_policy(scale=0.1).network
    learner = learner_for(tiny_policy(), loss=loss, reference=reference, passes_per_batch=2, optimizer={"lr": 0.01})
    update, _ = train(learner, samples)

    first, second = seen
    before = logprobs_of(tiny_module(), samples[0]).tolist()
    assert first.pop("logprobs") == pytest.approx(before, abs=1e-4) and sum(second.pop("logprobs")) > sum(before) + 1
    expected = {
        "prev_logprobs": before,
        "sampler_logprobs": samples[0].logprobs,
        "advantages": [1, 0, -2],
        "reference_logprobs": logprobs_of(tiny_module(scale=0.1), samples[0]).tolist(),
        "teacher_logprobs": [-1, -2, -3],
    }
    assert first == second == {name: pytest.approx(values, abs=1e-4) for name, values in expected.items()}
    assert update.metrics["token_mult_prob_error"] < 2


def test_zeros_leave_a_rollout_out(custom):
    loss = custom("return torch.zeros(2) if len(inputs.logprobs) == 2 else -inputs.logprobs")
    samples, module = [sample([5], [6, 7]), sample([8], [9, 10, 11])], tiny_module()
    _, (found,) = train(learner_for(tiny_policy(), loss=loss, micro_batch_tokens=1), samples)
    assert_gradient(found, -logprobs_of(module, samples[1]).sum() / 5, module)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("inputs.logprobs.sum()", r"returned a tensor of shape \[\], not a tensor of shape \[3\]"),
        ("inputs.logprobs[None]", r"returned a tensor of shape \[1, 3\]"),
        ("None", "returned None, not a tensor"),
        ("inputs.logprobs.log()", "returned a NaN"),
        ("(inputs.logprobs - inputs.prev_logprobs).sqrt()", "returned a loss whose gradient is NaN or infinite"),
        ("-inputs.advantages * inputs.prev_logprobs", "returned a loss without a gradient"),
        ("inputs.logprobs - inputs.reference_logprobs", "raised TypeError"),
        ("inputs.logprobs.exp().mul_(2)", "raised RuntimeError: .*inplace operation"),
    ],
)
def test_a_fault_of_a_custom_loss_names_the_hook_and_the_row(custom, result, words):
    loss = custom(f"return -inputs.logprobs if len(inputs.logprobs) == 2 else {result}")
    samples = [replace(sample([5], [6] * length), place=f"Row {length}") for length in (2, 3)]
    with pytest.raises(RunError, match=rf"Row 3: the hook own of loss_fn\.custom {words}"):
        train(learner_for(tiny_policy(), loss=loss), samples)


def test_a_custom_loss_is_not_blamed_for_the_models_nan(custom):
    policy = tiny_policy()
    policy.network.module.model.norm.weight.data[0] = math.nan
    update, _ = train(learner_for(policy, loss=custom("return -inputs.logprobs")), [sample([5], [6])])
    assert update.metrics["num_nonfinite_updates"] == 1

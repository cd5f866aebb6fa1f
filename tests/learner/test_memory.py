"""What a pass holds at once."""

from random import Random

import pytest

from ramet.learner.loss import Totals
from ramet.learner.metrics import MetricAccumulator
from ramet.learner.passes import Objective, Passes, Work
from ramet.learner.prefix import Prefixes
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model import attention
from ramet.records import Sampling
from support.memory import Peak
from support.models import relative_error, tiny_policy
from support.ranks import Case, in_ranks
from support.samples import learner_for, sample, train


def tree_of(tokens):
    """Half of it is the prompt, and the rest four answers."""
    random = Random(0)
    prompt = random.choices(range(200), k=tokens // 2)
    return [sample(prompt, random.choices(range(200), k=tokens // 8), n - 1.5) for n in range(4)]


def peak(tokens, layers=1, architecture="qwen3", **settings):
    policy, loss = tiny_policy(architecture, num_hidden_layers=layers, layer_types=None), LossSettings()
    passes = Passes(policy, LearnerSettings(**settings), Objective(loss, Sampling()))
    with Peak() as seen:
        passes.learn(tree_of(tokens), Totals(tokens // 2, 4), Work(MetricAccumulator(loss)), Prefixes())
    assert all(weight.grad.norm() > 0 for weight in policy.masters.values())
    return seen.bytes


@pytest.mark.slow
def test_memory_is_linear_in_the_tree():
    assert peak(32_000) < 4.2 * peak(8_000)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("architecture", ["gpt-oss", "gemma2", "llama4"])
def test_so_it_is_with_sinks_a_cap_and_chunks(architecture):
    assert peak(8192, 2, architecture) < 2.1 * peak(4096, 2, architecture)


def test_recomputing_layers_saves_memory():
    plain, recomputed = (peak(400, 12, activation_checkpointing=choice) for choice in (False, True))
    assert recomputed < plain / 4


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
def test_blocks_that_are_made_again_give_the_same_gradient_and_a_long_rollout_trains(architecture, monkeypatch, device):
    def gradient(**settings):
        return train(learner_for(tiny_policy(architecture, device=device), **settings), tree_of(1200))[1][0]

    kept = gradient()
    monkeypatch.setattr(attention, "_KEPT_KEYS", -(1 << 30))
    assert relative_error(gradient(activation_checkpointing=True), kept) < 1e-4
    assert relative_error(gradient(micro_batch_tokens=100), kept) < 1e-4


@pytest.mark.gpu
@pytest.mark.slow
def test_offloading_saves_the_gpus_memory(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16, "layer_types": None}
    tiny_policy("qwen3", scale=0.02, **sizes).network.module.save_pretrained(tmp_path / "model")
    found = [
        in_ranks(
            {"case": Case(tmp_path / "model", policy={"device": "cuda"}, offload=offload)}, tmp_path / str(offload)
        )
        for offload in (False, True)
    ]
    plain, offloaded = (each["case"][-1]["max_gpu_memory_gib"] for each in found)
    assert offloaded < plain / 3

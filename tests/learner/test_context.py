"""Ranks that split each tree must give what one process gives, in a share of its memory."""

import pytest
import torch

from ramet.model import context
from ramet.model.recurrent.mixers import find_mixers
from support.contexts import every_objective, few_nodes, long_prompt, long_rollout
from support.models import OPEN_MODELS, flat, relative_error, shaken, tiny_module
from support.ranks import Case, compare, long_prompted
from support.sharded import SMOOTH, assert_same

KL = {"reference_policy_kl_penalty": 0.5}
RECOMPUTED = {"activation_checkpointing": True}
FEW_PASSES = {"micro_batch_tokens": 80, "logprob_chunk_size": 20}
TWO_PASSES = {"micro_batch_tokens": 180, "logprob_chunk_size": 20}
"""Over a long prompt, which they share."""
# The last of the long prompt's 149 positions is the only one beyond the original context.
LONG_ROPE = {
    "rope_type": "longrope",
    "factor": 2.0,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
    "original_max_position_embeddings": 148,
}


@pytest.fixture
def saved(tmp_path):
    def save(name, architecture=None, **changes):
        shaken(tiny_module(architecture or name, **changes)).save_pretrained(tmp_path / name)
        return tmp_path / name

    return save


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_two_and_four_context_ranks_equal_one_process_and_share_its_activations(saved, tmp_path):
    even = saved("even", "llama", num_key_value_heads=4)
    odd = saved("odd", "gpt-oss", num_attention_heads=9, num_key_value_heads=3, hidden_size=36)
    counted = {"policy": {"logprob_chunk_size": 1000}, "samples_of": long_rollout, "counts_saved": True}
    cases = {
        "1": Case(even, (4, 1, 1), **counted),
        "2": Case(even, (2, 1, 1), context=2, **counted),
        "4": Case(even, context=4, **counted),
        "sinks, and heads that do not divide": Case(
            odd, policy=FEW_PASSES, loss=KL, context=4, samples_of=every_objective
        ),
        "data and experts": Case(saved("qwen3-moe"), (2, 1, 4), RECOMPUTED | FEW_PASSES, context=2),
        "recurrent": Case(saved("nemotron-h"), policy=TWO_PASSES, context=4, samples_of=long_prompt),
    }
    metrics = compare(cases, tmp_path / "ranks")
    whole, half, quarter = (metrics[name][0]["saved_bytes"] for name in "124")
    print(f"On 1, 2 and 4 ranks, each saves {whole:,}, {half:,} and {quarter:,} bytes.")
    assert metrics["recurrent"][0]["num_micro_batches"] > 1 and metrics["recurrent"][0]["num_learner_tokens"] < 2 * 120
    assert half < 0.55 * whole and quarter < 0.28 * whole


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_context_ranks_equal_one_process_with_every_other_feature(saved, tmp_path):
    dense = saved("qwen3", tie_word_embeddings=True)
    two = {
        "reference": Case(dense, policy=RECOMPUTED | {"passes_per_batch": 2}, loss=KL, context=2),
        "lora": Case(dense, policy={"lora": {"dim": 3}}, loss=KL | {"entropy_coef": 0.1}, context=2),
        "shared prefix": Case(dense, policy=RECOMPUTED, loss=KL, context=2, samples_of=long_prompted),
        "experts with an adapter, replay and a hook": Case(
            saved("qwen3-next"),
            (1, 1, 2),
            RECOMPUTED | FEW_PASSES | {"lora": {"dim": 3}, "router_replay": {"enabled": True}},
            KL | {"custom": "support.contexts:coupled_loss"},
            context=2,
            samples_of=every_objective,
        ),
        "out of memory": Case(dense, context=2, failing_rank=1),
        "long rope": Case(saved("rope", "llama", rope_parameters=LONG_ROPE), context=2, samples_of=long_prompt),
    }
    compare(two, tmp_path / "2")
    four = {
        "fewer nodes than ranks": Case(dense, context=4, samples_of=few_nodes),
        "tensor": Case(dense, (1, 2, 1), context=2),
        "tensor and experts": Case(saved("qwen3-moe"), (1, 2, 4), context=2),
    }
    compare(four, tmp_path / "4")


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_context_ranks_equal_one_process_on_each_open_family(saved, tmp_path):
    settings = {"policy": RECOMPUTED | TWO_PASSES, "context": 2, "samples_of": long_prompt}
    compare({name: Case(saved(name), **settings) for name in OPEN_MODELS}, tmp_path / "ranks")


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_on_context_ranks_equals_a_plain_one(project):
    steps = "grpo.max_num_steps=2", SMOOTH
    expected = project.train("run_dir=plain", *steps)
    assert_same(project.train("policy.dtensor_v2_cfg={enabled: true, context_parallel_size: 2}", *steps), expected)


def test_a_mixer_that_is_recomputed_in_parts_gives_the_same_values_and_gradients(monkeypatch):
    monkeypatch.setattr(context, "MIXED_AT_ONCE", 12)
    mixer = find_mixers(tiny_module("nemotron-h"))[0]
    hidden = torch.randn(5, 10, 32, requires_grad=True)

    def results(run):
        output, state = run(hidden[:, 4:], run(hidden[:, :4], {})[1])
        loss = sum(tensor.square().sum() for tensor in (output, *state.values()))
        return flat([output, *state.values(), *torch.autograd.grad(loss, [hidden, *mixer.layer.parameters()])])

    assert relative_error(results(context._RecomputedMixer(mixer)), results(mixer)) < 1e-5

"""Ranks that split each tree must give what one process gives, in a share of its memory."""

import pytest

from support.contexts import every_objective, few_nodes, long_prompt, long_rollout
from support.models import OPEN_MODELS, shaken, tiny_module
from support.ranks import Case, compare

KL = {"reference_policy_kl_penalty": 0.5}
RECOMPUTED = {"activation_checkpointing": True}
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
        "sinks, and heads that do not divide": Case(odd, loss=KL, context=4, samples_of=every_objective),
        "data and experts": Case(saved("qwen3-moe"), (2, 1, 4), RECOMPUTED, context=2, samples_of=long_prompt),
        "recurrent": Case(saved("nemotron-h"), (2, 1, 1), context=2, samples_of=long_prompt),
    }
    metrics = compare(cases, tmp_path / "ranks")
    whole, half, quarter = (metrics[name][0]["saved_bytes"] for name in "124")
    print(whole, half, quarter)
    assert half < 0.55 * whole and quarter < 0.28 * whole


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_context_ranks_equal_one_process_with_every_other_feature(saved, tmp_path):
    dense = saved("qwen3", tie_word_embeddings=True)
    two = {
        "reference": Case(dense, policy=RECOMPUTED | {"passes_per_batch": 2}, loss=KL, context=2),
        "lora": Case(dense, policy={"lora": {"dim": 3}}, loss=KL | {"entropy_coef": 0.1}, context=2),
        "shared prefix": Case(dense, policy=RECOMPUTED, loss=KL, context=2, samples_of=long_prompt),
        **{name: Case(saved(name), context=2, samples_of=long_prompt) for name in OPEN_MODELS},
        "long rope": Case(saved("rope", "llama", rope_parameters=LONG_ROPE), context=2, samples_of=long_prompt),
    }
    compare(two, tmp_path / "2")
    four = {
        "fewer nodes than ranks": Case(dense, context=4, samples_of=few_nodes),
        "tensor": Case(dense, (1, 2, 1), context=2),
        "tensor and experts": Case(saved("qwen3-moe"), (1, 2, 4), context=2),
    }
    compare(four, tmp_path / "4")

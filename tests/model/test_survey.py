"""What a trial of ten tokens cannot show must be right all the same, or keep the model off the tree."""

import asyncio
from random import Random

import pytest
import torch

from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.records import Sample
from support.engines import engine_for, generate, request
from support.models import ARCHITECTURES, SIZES, plain_logprobs, tiny_module, tiny_policy
from support.samples import learner_for

TOKENS = Random(0).choices(range(4, 200), k=40)
SPARSE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "index_topk": 12,
    "index_head_dim": 8,
    "index_n_heads": 2,
}


@pytest.fixture(autouse=True)
def more_architectures(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "doge", ("doge", SIZES | {"keep_window_size": 12}))
    for model_type in ("glm_moe_dsa", "deepseek_v32"):
        monkeypatch.setitem(ARCHITECTURES, model_type, (model_type, SPARSE))
    for model_type in ("cohere", "granite"):
        monkeypatch.setitem(ARCHITECTURES, model_type, (model_type, SIZES | {"logits_scaling": 3.0}))


def assert_as_plain(policy, module):
    assert policy.logprobs(TOKENS) == pytest.approx(plain_logprobs(module, TOKENS[:1], TOKENS[1:]).tolist(), abs=1e-4)


def test_a_window_that_the_config_names_and_the_model_ignores_is_not_applied():
    policy = tiny_policy("llama", sliding_window=12)
    assert policy.network.runs_trees
    assert_as_plain(policy, tiny_module("llama", sliding_window=12))


def test_a_model_that_masks_all_but_its_best_keys_stays_off_the_tree(caplog):
    policy = tiny_policy("doge")
    assert not policy.network.runs_trees and "a survey of its attention failed" in caplog.text
    assert_as_plain(policy, tiny_module("doge"))


def test_a_mask_of_another_form_keeps_the_model_off_the_tree(monkeypatch, caplog):
    def with_the_first_token(window):
        return lambda batch, head, query, key: (key > query - window) | (key == 0)

    monkeypatch.setattr("transformers.masking_utils.sliding_window_overlay", with_the_first_token)
    policy = tiny_policy("sliding", sliding_window=12)
    assert "its attention mask is not causal, a sliding window or chunks" in caplog.text
    assert_as_plain(policy, tiny_module("sliding", sliding_window=12))


@pytest.mark.parametrize("share", [True, False])
def test_scores_are_capped_though_sdpa_would_not(share, monkeypatch):
    """Earlier releases of transformers choose it by default."""
    module = tiny_module("gemma2")
    monkeypatch.setattr(type(module), "_supports_sdpa", True)
    module.set_attn_implementation("sdpa")
    assert_as_plain(Policy(Network(module, share=share)), tiny_module("gemma2"))


@pytest.mark.parametrize("architecture", ["gemma2", "cohere", "granite"])
def test_changed_logits_take_no_pass_through_the_decoder(architecture):
    policy, passes = tiny_policy(architecture), []
    policy.network.module.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    assert_as_plain(policy, tiny_module(architecture))
    assert len(passes) == 1


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["glm_moe_dsa", "deepseek_v32"])
def test_sparse_attention_chooses_the_same_keys_in_sampler_and_learner(architecture):
    policy = tiny_policy(architecture)
    turns = generate(engine_for(policy), [request(TOKENS[:length], 20, seed=length) for length in (14, 25)])
    for sample in asyncio.run(learner_for(policy).measure([Sample((turn,), 0.0, 1.0) for turn in turns])):
        assert sample.prev_logprobs == pytest.approx(sample.turns[0].logprobs, abs=1e-4)

    stock = torch.cat([plain_logprobs(tiny_module(architecture), each.prompt_ids, each.token_ids) for each in turns])
    assert stock.tolist() != pytest.approx([value for each in turns for value in each.logprobs], abs=1e-2), "no ties"

"""What a context-parallel rank holds of a GPU of 80 GB, counted at real sizes with default settings."""

import asyncio
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

pytest.importorskip("triton")

from ramet.config.schema import PolicySettings
from ramet.learner.base import LearnerJob
from ramet.learner.memory import fit
from ramet.learner.passes import Objective
from ramet.learner.settings import LossSettings
from ramet.learner.sharded.loading import load_shard
from ramet.learner.sharded.worker import RankWorker
from ramet.learner.updates import TreeLearner
from ramet.model.devices import GIB
from ramet.model.loading import load_skeleton
from ramet.records import Sampling
from ramet.session.memory.plan import Gpus
from support.counted_ranks import counted_rank
from support.models import qwen3_config
from support.samples import sample

MEMORY = Gpus.of_size(80).left(torch.device("cuda"))


def counted_and_planned(config, ranks, tokens, folder, monkeypatch, kl=0, **policy):
    """The first rank's peak in an update on two rollouts, with the optimiser's state in place."""
    config.save_pretrained(folder)
    mesh = {"enabled": True, "context_parallel_size": ranks}
    settings = PolicySettings(model_name=str(folder), precision="bfloat16", dtensor_v2_cfg=mesh, **policy)
    loss = LossSettings(reference_policy_kl_penalty=kl)
    job = LearnerJob(settings, settings, loss, Sampling(), None, 2, Path(), rollout_tokens=tokens)
    state, activations = fit(job, load_skeleton(str(folder)), MEMORY)
    with counted_rank(monkeypatch, settings.dtensor_v2_cfg) as (counts, mesh):
        shard = load_shard(settings, str(folder), mesh, trainable=True)
        reference = load_shard(settings, str(folder), mesh, trainable=False).network if job.needs_reference else None
        worker = RankWorker(shard, None, settings, Objective(job.loss, job.sampling, reference), 2, activations)
        learner = TreeLearner(worker, settings, job.loss, 2)
        asyncio.run(learner.train([sample([1, 2], [3])], 1))
        counts.restart()  # The whole skeleton has been on this device too.
        update = asyncio.run(learner.train([sample([n] * 1000, [5] * (tokens - 1000)) for n in range(2)], 2))
    assert update.metrics["num_updates"] == 1 and update.metrics["num_learner_tokens"] == 2 * (tokens - 1)
    largest = 2 * tokens if update.metrics["num_micro_batches"] == 1 else tokens
    planned = state.total + activations.needed(largest, activations.recomputed(largest, 1000))
    print(f"{counts.bytes / GIB:.1f} GiB are counted, and {planned / GIB:.1f} planned.")
    return counts.bytes, planned


@pytest.mark.slow
@pytest.mark.thorough
def test_qwen3_8b_with_rollouts_of_128000_tokens_fits_eight_gpus(tmp_path, monkeypatch):
    counted, planned = counted_and_planned(qwen3_config("8b"), 8, 128_000, tmp_path, monkeypatch)
    assert 0.8 * planned < counted <= planned < MEMORY


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3", {"num_attention_heads": 20, "num_key_value_heads": 1}),
        ("lfm2", {"layer_types": ["conv", "conv", "conv", "full_attention"]}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}),
    ],
)
def test_the_plan_covers_repeated_heads_and_recurrent_layers(model_type, changes, checkpointing, tmp_path, monkeypatch):
    sizes = {"hidden_size": 2560, "intermediate_size": 6144, "num_hidden_layers": 4, "vocab_size": 8000}
    config = AutoConfig.for_model(model_type, **sizes | changes)
    tokens = 10_000 if "qwen3_5" in model_type else 128_000  # Its plain kernels make a call for every 64.
    counted, planned = counted_and_planned(
        config, 8, tokens, tmp_path, monkeypatch, activation_checkpointing=checkpointing
    )
    assert 0.3 * planned < counted <= planned


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_plan_covers_an_adapter_on_experts(checkpointing, tmp_path, monkeypatch):
    sizes = {"hidden_size": 2048, "num_experts": 128, "moe_intermediate_size": 768, "vocab_size": 8000}
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=8, **sizes)
    counted, planned = counted_and_planned(
        config, 8, 4000, tmp_path, monkeypatch, lora={}, activation_checkpointing=checkpointing
    )
    assert 0.5 * planned < counted <= planned


@pytest.mark.slow
@pytest.mark.thorough
def test_the_plan_covers_a_references_embeddings(tmp_path, monkeypatch):
    config = AutoConfig.for_model("qwen3", hidden_size=4096, intermediate_size=4096, num_hidden_layers=2)
    counted, planned = counted_and_planned(config, 8, 4000, tmp_path, monkeypatch, kl=1)
    counted_alone, planned_alone = counted_and_planned(config, 8, 4000, tmp_path, monkeypatch)
    assert counted <= planned and counted - counted_alone == pytest.approx(planned - planned_alone, rel=0.2)

"""Any mesh must give what one process gives, and write what plain `transformers` reads."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.testing._internal.distributed.fake_pg import FakeStore

from ramet import ConfigError
from ramet.learner.passes import Objective
from ramet.learner.settings import LossSettings, ShardingSettings
from ramet.learner.sharded.loading import load_shard
from ramet.learner.sharded.mesh import check_fit, make_mesh, shard_module
from ramet.learner.sharded.worker import RankWorker
from ramet.learner.sharing import size_of
from ramet.learner.updates import TreeLearner
from ramet.learner.worker import Worker
from ramet.model import layout
from ramet.model.loading import load_module, load_policy, load_skeleton
from ramet.model.routing import Experts, experts_of
from ramet.model.stored import Stored
from ramet.records import Sampling
from support.models import VOCABULARY, flat, relative_error, tiny_module
from support.published import PUBLISHED
from support.ranks import STEPS, Case, compare, in_ranks, long_prompted, opened, samples_of, take_steps
from support.samples import sample

KL = {"reference_policy_kl_penalty": 0.5}
RECOMPUTED = {"activation_checkpointing": True}
REPLAYED = {"router_replay": {"enabled": True}}
UNSHARED = {"share_prefixes": False, "micro_batch_tokens": 60}
TWICE = {"passes_per_batch": 2}
LORA = {"lora": {"dim": 3}}
LORA_AT_THE_ENDS = {"lora": {"dim": 3, "target_modules": ["embed_tokens", "lm_head", "o_proj"]}}
LORA_ON_EXPERTS = {"lora": {"dim": 3, "target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}}


@pytest.fixture
def dense(tmp_path):
    """Its head is tied, and no number of ranks divides its vocabulary."""
    tiny_module("qwen3", tie_word_embeddings=True, vocab_size=VOCABULARY + 1).save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


@pytest.fixture
def moe(tmp_path):
    tiny_module("qwen3-moe").save_pretrained(tmp_path / "moe")
    return tmp_path / "moe"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "on_four",
    [("moe, all three", "resumed"), pytest.param(None, marks=pytest.mark.thorough)],
    ids=["some", "all"],
)
def test_every_mesh_equals_one_process_and_resumes_on_any_other(dense, moe, tmp_path, on_four):
    tiny_module("recurrent").save_pretrained(tmp_path / "mamba")
    two = {
        "fsdp": Case(dense, (2, 1, 1)),
        "tensor": Case(dense, (1, 2, 1)),
        "fsdp, offloaded, with a reference": Case(dense, (2, 1, 1), RECOMPUTED | TWICE, KL, offload=True),
        "fsdp, lora": Case(dense, (2, 1, 1), {"lora": {"dim": 3}}, KL),
        "tensor, lora": Case(dense, (1, 2, 1), LORA | RECOMPUTED, KL),
        "no tree": Case(tmp_path / "mamba", (2, 1, 1), {"micro_batch_tokens": 60}),
        "moe, experts, no sharing": Case(moe, (2, 1, 2), UNSHARED),
        "moe, fsdp": Case(moe, (2, 1, 1)),
        "moe, lora": Case(moe, (2, 1, 1), {"lora": {"dim": 3}}),
        "moe, tensor": Case(moe, (1, 2, 1)),
        "moe, experts": Case(moe, (2, 1, 2)),
        "moe, tensor and experts": Case(moe, (1, 2, 2)),
        "moe, experts, lora": Case(moe, (2, 1, 2), LORA_ON_EXPERTS, KL),
    }
    metrics = compare(two, tmp_path / "2")
    assert metrics["moe, experts, no sharing"][0]["num_learner_tokens"] == size_of(*samples_of(1), share=False)

    def saved(name):
        return tmp_path / "2" / name / str(STEPS - 1)

    four = {
        "fsdp": Case(dense, (4, 1, 1)),
        "fsdp and tensor": Case(dense, (2, 2, 1)),
        "moe, experts": Case(moe, (4, 1, 4)),
        "moe, fsdp and experts": Case(moe, (4, 1, 2), RECOMPUTED),
        "moe, all three": Case(moe, (2, 2, 2), TWICE, KL),
        "moe, experts across tensor groups": Case(moe, (2, 2, 4), RECOMPUTED),
        "moe, all three, lora": Case(moe, (2, 2, 2), LORA_ON_EXPERTS | RECOMPUTED, KL),
        "moe, experts across tensor groups, lora": Case(moe, (2, 2, 4), LORA),
        "fsdp and tensor, lora at the ends": Case(dense, (2, 2, 1), LORA_AT_THE_ENDS),
        "moe, lora, resumed": replace(two["moe, experts, lora"], mesh=(2, 2, 2), resumed=saved("moe, experts, lora")),
        "resumed": Case(dense, (2, 2, 1), resumed=saved("fsdp")),
        "resumed from one process": Case(dense, (4, 1, 1), resumed=saved("plain fsdp")),
        "moe, resumed": Case(moe, (2, 2, 2), resumed=saved("moe, experts")),
        "lora, resumed": replace(two["fsdp, lora"], mesh=(4, 1, 1), resumed=saved("fsdp, lora")),
    }
    compare({name: four[name] for name in on_four or four}, tmp_path / "4")

    for name in ("tensor", "moe, experts"):
        take_steps(replace(two[name], resumed=saved(name)), tmp_path / "1" / name, sharded=False)
        found, expected = (opened(tmp_path / ranks / name / str(STEPS) / "model")[0] for ranks in "12")
        before = opened(saved(name) / "model")[0]
        assert relative_error(found - before, expected - before) < 1e-3


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.thorough)])
def test_ranks_keep_prefixes_and_get_over_one_that_runs_out_of_memory_anywhere(dense, moe, tmp_path, ranks):
    tiny_module("qwen3-next").save_pretrained(tmp_path / "hybrid")
    meshes = {
        2: {
            "experts": Case(moe, (2, 1, 2), RECOMPUTED | REPLAYED),
        },
        4: {
            "fsdp and tensor": Case(dense, (2, 2, 1), RECOMPUTED | TWICE),
            "fsdp and context": Case(dense, (2, 1, 1), context=2),
            "lora": Case(dense, (4, 1, 1), {"lora": {"dim": 3}}, KL, offload=True),
            "moe, all three": Case(moe, (2, 2, 2), loss=KL),
            "hybrid": Case(tmp_path / "hybrid", (4, 1, 1), RECOMPUTED),
            "without trees": Case(moe, (2, 2, 2), UNSHARED),
        },
    }
    cases = {name: replace(case, samples_of=long_prompted, failing_rank=1) for name, case in meshes[ranks].items()}
    found = compare(cases, tmp_path / "ranks")
    if ranks == 2:
        for step, metrics in enumerate(found["experts"], 1):
            repeated = metrics["num_learner_tokens"] - size_of(*long_prompted(step), share=True)
            assert 0 <= repeated <= 16 and metrics["num_micro_batches"] >= 10  # One prompt, and not one for each tree.


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_ranks_replay_routes_as_one_process_does(moe, tmp_path):
    tiny_module("gpt-oss").save_pretrained(tmp_path / "gpt-oss")
    cases = {
        "gpt-oss": Case(tmp_path / "gpt-oss", (2, 1, 2), REPLAYED),
        "fsdp": Case(moe, (2, 1, 1), REPLAYED, KL),
        "experts": Case(moe, (2, 1, 2), REPLAYED | RECOMPUTED),
        "tensor and experts": Case(moe, (1, 2, 2), REPLAYED),
        "context": Case(moe, (1, 1, 1), REPLAYED | RECOMPUTED, context=2),
    }
    compare({name: replace(case, samples_of=long_prompted) for name, case in cases.items()}, tmp_path / "ranks")


@pytest.mark.slow
def test_a_rank_computes_in_bfloat16_and_updates_in_float32(dense, moe, tmp_path, device):
    policy = {"precision": "bfloat16", "device": device, "optimizer": {"lr": 1e-5}}
    cases = {"dense": Case(dense, policy=policy, loss=KL), "moe": Case(moe, policy=policy, offload=True)}
    for name, found in in_ranks(cases, tmp_path / "ranks").items():
        expected = take_steps(cases[name], tmp_path / f"plain {name}", sharded=False)
        assert found[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=0.05)
        change = opened(tmp_path / "ranks" / name / "1" / "model")[0] - opened(cases[name].model)[0]
        assert change.abs().median() == pytest.approx(1e-5, rel=0.1)


@pytest.fixture
def lone_mesh(monkeypatch):
    """Makes this process a case's first rank, whose collectives move nothing."""

    def make(settings):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=settings.dtensor_v2_cfg.world_size)
        return make_mesh(settings.dtensor_v2_cfg, torch.device("cpu"))

    monkeypatch.setattr(dist.ProcessGroup, "set_timeout", lambda *_: None)
    yield make
    dist.destroy_process_group()


def test_context_ranks_refuse_a_model_that_cannot_run_on_a_tree(tmp_path, lone_mesh):
    tiny_module("recurrent").save_pretrained(tmp_path)
    settings = Case(tmp_path, context=2).settings()
    with pytest.raises(ConfigError, match=r"context_parallel_size: .* cannot run on one"):
        load_shard(settings, str(tmp_path), lone_mesh(settings), trainable=True)


def test_a_rank_that_holds_some_experts_routes_among_all(lone_mesh):
    module = tiny_module("gpt-oss").to("meta")
    shard_module(module, lone_mesh(Case(Path("gpt-oss"), (2, 1, 2)).settings()), torch.float32)
    assert experts_of(module) == Experts(layers=(0, 1), count=4)


@pytest.mark.parametrize("target", ["q_proj", "lm_head"])
def test_a_rank_holds_only_its_adapter_in_float32_and_trains_it(dense, lone_mesh, target):
    settings = Case(dense, policy={"precision": "bfloat16", "lora": {"target_modules": [target]}}).settings()
    shard = load_shard(settings, str(dense), lone_mesh(settings), trainable=True)
    kinds = {(weight.requires_grad, weight.dtype) for weight in shard.network.module.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}

    def norm(worker_type, policy):
        worker = worker_type(policy, None, settings, Objective(LossSettings(), Sampling()), 1)
        learner = TreeLearner(worker, settings, LossSettings(), 1)
        return asyncio.run(learner.train([sample([5, 6, 7], [8, 9])], 1)).metrics["grad_norm"]

    expected = norm(Worker, load_policy(settings, str(dense), trainable=True))
    assert expected > 0 and norm(RankWorker, shard) == pytest.approx(expected, rel=0.02)


def test_state_dicts_convert_both_ways(moe):
    module, stored = tiny_module("qwen3-moe"), load_file(moe / "model.safetensors")
    published = dict(layout.published(module, module.state_dict().items()))
    assert "model.layers.1.mlp.experts.3.up_proj.weight" in published and published.keys() == stored.keys()
    assert all(torch.equal(published[name], stored[name]) for name in stored)
    reader = layout.CheckpointReader(load_skeleton(str(moe)), stored, "moe")
    for name, weight in module.state_dict().items():
        region = (slice(1, 3), slice(2, None))[: weight.ndim]
        assert torch.equal(reader.read(name, region), weight[region])


EXPERT = "model.layers.0.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(EXPERT), f"lacks 1 weights, such as {EXPERT}"),
        (lambda tensors: tensors.update(value_head=torch.ones(1)), "no place for 1 weights, such as value_head"),
        (lambda tensors: tensors.update({EXPERT: torch.ones(1)}), f"another shape to 1 weights, such as {EXPERT}"),
    ],
    ids=["missing", "unknown", "misshapen"],
)
def test_a_wrong_tensor_is_an_error(moe, change, words):
    tensors = load_file(moe / "model.safetensors")
    change(tensors)
    save_file(tensors, moe / "other.safetensors")
    with pytest.raises(ConfigError, match=words):
        layout.CheckpointReader(load_skeleton(str(moe)), Stored(moe, "other"), "moe")


@pytest.mark.thorough
@pytest.mark.slow
def test_published_checkpoints_train_in_ranks_as_in_one_process(tmp_path):
    for family, write in PUBLISHED.items():
        write(tmp_path / family)
    attention = {"lora": {"dim": 3, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}}
    cases = {
        "gpt-oss": Case(tmp_path / "gpt-oss", (2, 1, 2)),
        "gpt-oss, lora": Case(tmp_path / "gpt-oss", (2, 1, 2), attention | RECOMPUTED),
        "nemotron-h": Case(tmp_path / "nemotron-h", (2, 1, 2), RECOMPUTED),
        "nemotron-h, lora": Case(tmp_path / "nemotron-h", (1, 2, 2), LORA),
        "qwen3.5": Case(tmp_path / "qwen3.5", (2, 1, 1)),
        "qwen3.5-moe, lora": Case(tmp_path / "qwen3.5-moe", (1, 2, 2), LORA),
    }
    for name, found in in_ranks(cases, tmp_path / "ranks").items():
        expected = take_steps(cases[name], tmp_path / name / "plain", sharded=False)
        norms, wanted_norms = ([step["grad_norm"] for step in steps] for steps in (found, expected))
        assert norms == pytest.approx(wanted_norms, rel=1e-3), name
        trained = [each / str(STEPS) / "model" for each in (tmp_path / "ranks" / name, tmp_path / name / "plain")]
        before, weights, wanted = (
            flat(load_module(str(each), torch.float32).parameters()) for each in (cases[name].model, *trained)
        )
        assert relative_error(weights - before, wanted - before) < 1e-3, name


def test_a_plan_whose_shards_are_not_one_slice_is_refused():
    with pytest.raises(ConfigError, match="tensor_parallel_size: must be 1, as the plan of Llama4ForCausalLM"):
        check_fit(tiny_module("llama4"), ShardingSettings(enabled=True, tensor_parallel_size=2))

"""Whole runs with a sharded learner: on this machine, and under torchrun."""

import os
import pickle
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from ramet import ConfigError, RunError
from ramet.learner.sharded.ranks import Ranks
from ramet.model.stored import Stored
from support import vllm
from support.models import tiny_module, tiny_tokenizer
from support.sharded import KILLING, SMOOTH, TWO_RANKS, assert_same

STEPS = ["grpo.max_num_steps=4", "data.shuffle=false", "checkpointing={save_period: 2}", SMOOTH]


@pytest.mark.slow
def test_a_dead_rank_takes_the_run_back_to_its_checkpoint_and_changes_nothing(project):
    expected = project.train("run_dir=plain", *STEPS)
    project.use(KILLING)
    run = project.train(TWO_RANKS, *STEPS)
    assert "goes back to its last checkpoint, because rank 1 of the learner exited with code 137" in run.log()
    assert "Resuming from" in run.log() and len(run.accounted()) == 12
    assert_same(run, expected)
    assert set((project.path / "listening").read_text().split()) == {"127.0.0.1"}
    assert not psutil.Process().children() and not (run.path / "sampler").exists()


@pytest.mark.slow
def test_without_restarts_a_dead_rank_ends_the_run_and_one_process_resumes_it(project):
    expected = project.train("run_dir=plain", *STEPS)
    project.use(KILLING)
    with pytest.raises(RunError, match="rank 1 of the learner exited"):
        project.train(TWO_RANKS, "policy.dtensor_v2_cfg.max_restarts=0", *STEPS)
    assert project.run.checkpoints() == ["step_2"] and not psutil.Process().children()
    assert_same(project.train(*STEPS), expected)


SHORT_OF_MEMORY = """
    import sys

    import torch

    def exhaust(gradient):
        if gradient.shape[1] > 24 and torch.distributed.get_rank() == 1:
            torch.empty(1 << 60, dtype=torch.uint8)

    def watch(module, inputs, output):
        if type(module).__name__ == "LlamaMLP" and output.requires_grad:
            output.register_hook(exhaust)

    def loss(inputs):
        return -inputs.advantages * inputs.logprobs

    if "ramet.learner.sharded.rank" in sys.orig_argv:
        torch.nn.modules.module.register_module_forward_hook(watch)
"""


@pytest.mark.slow
def test_ranks_get_their_own_samples_and_go_on_with_smaller_trees_if_one_runs_out_of_memory(project, monkeypatch):
    sent = []

    async def watched(ranks, requests, send=Ranks._send):
        calls = [pickle.loads(request) for request in requests]
        if calls[0][0] == "each":
            sent.append([sum(map(len, shares[0][0].batches)) for _, (_, shares, *_), _ in calls])
        return await send(ranks, requests)

    monkeypatch.setattr(Ranks, "_send", watched)
    project.write("short.py", SHORT_OF_MEMORY)
    common = [TWO_RANKS, "loss_fn.custom=short.py:loss"]
    run = project.train(*common)
    assert all(sum(counts) == 12 and min(counts) > 0 for counts in sent) and len(sent) > 2
    assert run.column("num_out_of_memory")[0] > 0 and "goes back" not in run.log()
    *_, smaller = re.findall(r"goes on with (policy.micro_batch_tokens=\d+)", run.log())
    expected = project.train(*common, smaller, "run_dir=smaller")
    assert not any(expected.column("num_out_of_memory"))
    found, wanted = (Stored(each.path / "checkpoints/step_2/model", "model") for each in (run, expected))
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


@pytest.mark.slow
def test_a_frozen_rank_is_noticed_and_a_run_that_is_told_to_stop_does_not_restart(project, monkeypatch):
    each = Ranks.each

    async def freezing(ranks, *arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        children = psutil.Process().children(recursive=True)
        next(one for one in children if one.cmdline()[1:] == ["-P", "-m", "ramet.learner.sharded.rank"]).suspend()
        return await each(ranks, *arguments)

    async def impatient(ranks, rank, channel, listen=Ranks._listen):
        ranks._timeout_s = 10
        await listen(ranks, rank, channel)

    monkeypatch.setattr(Ranks, "each", freezing)
    monkeypatch.setattr(Ranks, "_listen", impatient)
    with pytest.raises(RunError, match="rank 0 of the learner has been silent for 10 s"):
        project.train("policy.dtensor_v2_cfg.enabled=true")
    assert "goes back" not in project.run.log() and not psutil.Process().children()


@pytest.mark.slow
@pytest.mark.ray  # For its network: torchrun's own store listens on every interface.
def test_experts_under_torchrun_train_with_vllm(project):
    tiny_module("qwen3-moe", scale=0.1).save_pretrained(model := project.path / "moe")
    tiny_tokenizer().save_pretrained(model)
    with vllm.StandIn(model) as server:
        generation = {"backend": "vllm_http", "max_new_tokens": 4, "vllm_cfg": {"urls": [server.url]}}
        policy = {"model_name": str(model), "device": "cpu", "optimizer": {"lr": 0.01}, "generation": generation}
        project.configure(policy=policy)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        train = ["-m", "ramet", "train", project.config, TWO_RANKS, "policy.dtensor_v2_cfg.expert_parallel_size=2"]
        result = subprocess.run([*torchrun, *train], capture_output=True, text=True, timeout=250)
    assert result.returncode == 0, result.stderr
    run = project.run
    assert max(run.column("token_mult_prob_error")) < 1.001 and min(run.column("grad_norm")) > 0
    assert len(run.accounted()) == 6 and run.checkpoints() == ["step_2"]


@pytest.mark.parametrize(
    ("settings", "others", "words"),
    [
        ("data_parallel_size: 3, expert_parallel_size: 2", [], "must divide the number of ranks.*which is 3"),
        ("tensor_parallel_size: 4, expert_parallel_size: 2", [], "a multiple of tensor_parallel_size"),
        ("tensor_parallel_size: 4", [], r"is 4, which does not divide the model's num_key_value_heads \(2\)"),
        ("data_parallel_size: 2, expert_parallel_size: 2", [], "LlamaForCausalLM has no plan"),
        ("cpu_offload: true", [], "has no effect on a CPU"),
        ("context_parallel_size: 2", ["policy.share_prefixes=false"], "share_prefixes"),
        ("data_parallel_size: 2", ["policy.device=cuda:1"], "each rank has a GPU of its own"),
    ],
)
def test_an_impossible_mesh_is_refused_before_a_rank_starts(project, settings, others, words):
    with pytest.raises(ConfigError, match=words):
        project.train(f"policy.dtensor_v2_cfg={{enabled: true, {settings}}}", *others)
    assert not list(project.run.path.glob("logs/rank*"))

"""Three steps of the learner on given samples: in this process, or in ranks that go through several meshes."""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from ramet.config.schema import PolicySettings
from ramet.learner.local import LocalLearner
from ramet.learner.passes import Objective
from ramet.learner.settings import LossSettings
from ramet.learner.sharded.learner import RankLearner
from ramet.learner.sharded.loading import load_shard
from ramet.learner.sharded.mesh import make_mesh
from ramet.model.loading import load_policy
from ramet.records import Sampling
from support.memory import Saved
from support.models import flat, relative_error, tiny_tokenizer
from support.samples import random_samples

STEPS = 3


@dataclass(frozen=True)
class Case:
    """`mesh` is data, tensor and expert parallelism. With `resumed`, only the last step is taken, from that folder."""

    model: Path
    mesh: tuple[int, int, int] = (1, 1, 1)
    policy: dict = field(default_factory=dict)
    loss: dict = field(default_factory=dict)
    offload: bool = False
    resumed: Path | None = None
    context: int = 1
    samples_of: Callable | None = None
    counts_saved: bool = False

    def settings(self):
        sizes = dict(
            zip(("data_parallel_size", "tensor_parallel_size", "expert_parallel_size"), self.mesh, strict=True)
        )
        # With the usual epsilon, AdamW turns the rounding of a gradient near 0 into a whole step.
        common = {"optimizer": {"lr": 0.01, "eps": 1e-4}, "micro_batch_tokens": 24, "logprob_chunk_size": 5}
        sharding = {"enabled": True, "cpu_offload": self.offload, "context_parallel_size": self.context, **sizes}
        return PolicySettings.model_validate(
            {"model_name": str(self.model), "device": "cpu", "dtensor_v2_cfg": sharding} | common | self.policy
        )


def samples_of(step):
    """The second step has one rollout with signal, so that all ranks but one are idle."""
    samples = random_samples(Random(step)) + random_samples(Random(-step - 7))
    return samples if step != 2 else samples[:1] + [replace(each, advantage=0.0) for each in samples[1:]]


def take_steps(case, folder, *, sharded):
    """Each step's metrics. The checkpoints are in `folder`, under their steps."""
    settings, loss = case.settings(), LossSettings(**case.loss)
    mesh = make_mesh(settings.dtensor_v2_cfg, torch.device(settings.device)) if sharded else None

    def load(name, trainable):
        return (
            load_shard(settings, name, mesh, trainable=trainable)
            if mesh
            else load_policy(settings, name, trainable=trainable)
        )

    policy = load(str(case.resumed / "model" if case.resumed else case.model), True)
    reference = load(str(case.model), False).network if loss.reference_policy_kl_penalty and not settings.lora else None
    arguments = policy, tiny_tokenizer(), settings, Objective(loss, Sampling(), reference), STEPS
    learner = RankLearner(*arguments, mesh) if mesh else LocalLearner(*arguments)
    if case.resumed:
        learner.restore(case.resumed)

    async def main():
        metrics, saved = [], Saved(policy) if case.counts_saved else None
        for step in range(STEPS if case.resumed else 1, STEPS + 1):
            update = await learner.train((case.samples_of or samples_of)(step), step)
            metrics.append(update.metrics | ({"saved_bytes": saved.bytes} if saved else {}))
            await learner.save(folder / str(step), optimizer=True)
        return metrics

    return asyncio.run(main())


def in_ranks(cases, folder):
    """The metrics of each named case, whose checkpoints are under its name."""
    (size,) = {case.mesh[0] * case.mesh[1] * case.context for case in cases.values()}
    folder.mkdir()
    (folder / "cases").write_bytes(pickle.dumps(cases))
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", __name__, str(folder), str(size)]
    ranks = [subprocess.Popen([*command, str(rank)], env=variables) for rank in range(size)]
    try:
        assert [rank.wait(280) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return pickle.loads((folder / "metrics").read_bytes())


def opened(folder):
    """Its weights and its logits for one text."""
    module, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    return flat(module.parameters()), module(torch.arange(5, 25)[None]).logits


def compare(cases, folder, tolerance=1e-4):
    """Three steps in ranks against three in this process. Returns the ranks' metrics."""
    metrics = in_ranks(cases, folder)
    for name, found in metrics.items():
        case, plain = cases[name], folder / f"plain {name}"
        expected = take_steps(replace(case, resumed=None), plain, sharded=False)[-len(found) :]
        for key in ("loss", "grad_norm", "kl_penalty", "approx_entropy", "probs_ratio_max"):
            values, wanted = ([step[key] for step in steps] for steps in (found, expected))
            assert values == pytest.approx(wanted, rel=tolerance, abs=tolerance / 10), (name, key)
        (weights, logits), (wanted, wanted_logits) = (
            opened(each / str(STEPS) / "model") for each in (folder / name, plain)
        )
        before = opened(plain / "1" / "model")[0]
        assert relative_error(weights - before, wanted - before) < 10 * tolerance, name
        assert relative_error(logits.detach(), wanted_logits.detach()) < tolerance, name
    return metrics


def _main(folder, size, rank):
    cases = pickle.loads((folder / "cases").read_bytes())
    backend = "cpu:gloo,cuda:nccl" if any(case.policy.get("device") == "cuda" for case in cases.values()) else "gloo"
    if backend != "gloo":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size)
    metrics = {name: take_steps(case, folder / name, sharded=True) for name, case in cases.items()}
    if rank == 0:
        (folder / "metrics").write_bytes(pickle.dumps(metrics))
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))

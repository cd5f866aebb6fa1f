"""Three steps of the learner on given samples: in this process, or in ranks that go through several meshes."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import start_processes
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from ramet.config.schema import PolicySettings
from ramet.learner.passes import Objective
from ramet.learner.settings import LossSettings
from ramet.learner.sharded.loading import load_shard
from ramet.learner.sharded.mesh import make_mesh
from ramet.learner.sharded.worker import RankWorker
from ramet.learner.updates import TreeLearner
from ramet.learner.worker import OutOfMemoryError, Worker
from ramet.model.loading import load_policy, load_skeleton
from ramet.model.lora import import_peft
from ramet.records import Sampling
from support.memory import Saved
from support.models import flat, relative_error, tiny_tokenizer
from support.routing import with_random_routes
from support.samples import random_samples, sample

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
    failing_rank: int | None = None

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


def long_prompted(step):
    """Groups that need several trees of 24 nodes, and one that does not, so that a rank lacks a prefix or a tree."""
    random = Random(step)
    system = [7] * 6 * (step % 2)
    samples = []
    for group, size in enumerate([6, 5, 4, 4, 1]):
        prompt = system + random.choices(range(10, 20), k=16 - len(system) if size > 1 else 1)
        samples += [sample(prompt, [rollout, group, 3, 4, 5], random.gauss(0, 1)) for rollout in range(size)]
    return samples


class Peer(RankWorker):
    """A rank without a run to call it. Each plans for all, takes its own share, and hears the others' results."""

    def __init__(self, case, mesh, *arguments):
        super().__init__(*arguments)
        self.count = mesh.settings.data_parallel_size
        self._case = case
        self._mesh = mesh

    async def each(self, method, shares, *others):
        results = [None] * self.count
        own = await method(self, shares[self._mesh.data_rank], *others)
        dist.all_gather_object(results, own, self._mesh.trees.get_group("dp"))
        return results


class _FailingOperator(TorchDispatchMode):
    """Runs out of memory in the operator of the given number, be it the model's, autograd's or FSDP2's."""

    def __init__(self, number):
        super().__init__()
        self._left = number

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self._left -= 1
        if self._left == 0:
            raise torch.OutOfMemoryError(str(operator))
        return operator(*arguments, **keywords or {})


class FailingPeer(Peer):
    """In the first call one rank runs out of memory again and again, ever later, until the passes are over by then."""

    _fault = None
    _has_failed = False

    async def each(self, method, shares, *others):
        if self._has_failed:
            return await super().each(method, shares, *others)
        self._has_failed = True
        for attempt in range(40):
            if dist.get_rank() == self._case.failing_rank:
                self._fault = _FailingOperator(int(30 * 1.7**attempt))
            with suppress(OutOfMemoryError):
                results = await super().each(method, shares, *others)
                assert attempt > 7
                self._fault = None
                return results
        raise AssertionError("the passes never got through")

    async def _each_batch(self, shares, run):
        def faulty(*arguments):
            with self._fault or nullcontext():
                return run(*arguments)

        return await super()._each_batch(shares, faulty)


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
    arguments = policy, tiny_tokenizer(), settings, Objective(loss, Sampling(), reference, loss.load_custom()), STEPS
    peer = Peer if case.failing_rank is None else FailingPeer
    worker = peer(case, mesh, *arguments) if mesh else Worker(*arguments)
    if case.resumed:
        worker.restore(case.resumed)
    learner = TreeLearner(worker, settings, loss, STEPS)

    async def main():
        metrics, saved = [], Saved(policy) if case.counts_saved else None
        for step in range(STEPS if case.resumed else 1, STEPS + 1):
            samples = (case.samples_of or samples_of)(step)
            if settings.router_replay.enabled:
                samples = with_random_routes(samples, policy.network.routers)
            update = await learner.train(samples, step)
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
    subprocess.run([sys.executable, "-m", __name__, str(folder), str(size)], env=variables, timeout=850, check=True)
    return pickle.loads((folder / "metrics").read_bytes())


def opened(folder):
    """Its weights and its logits for one text."""
    module, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    return flat(module.parameters()), module(torch.arange(5, 25)[None]).logits


def compare(cases, folder):
    """Three steps in ranks against three in this process. Returns the ranks' metrics."""
    metrics = in_ranks(cases, folder)
    for name, found in metrics.items():
        assert_as_one_process(name, cases[name], found, folder)
    return metrics


def assert_as_one_process(name, case, found, folder, tolerance=1e-4):
    """`found` is what `in_ranks` gave for the case."""
    plain = folder / f"plain {name}"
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


def _rank(rank, cases, folder, size, on_gpus):
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # It comes when the parent dies, and must end a collective too.
    if on_gpus:
        torch.cuda.set_device(rank)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size)
    metrics = {name: take_steps(case, folder / name, sharded=True) for name, case in cases.items()}
    if rank == 0:
        (folder / "metrics").write_bytes(pickle.dumps(metrics))
    dist.destroy_process_group()


def _main(folder, size):
    """On a CPU the ranks are forked, so that they share one round of imports."""
    cases = pickle.loads((folder / "cases").read_bytes())
    for case in cases.values():
        load_skeleton(str(case.model))
        if "lora" in case.policy:
            import_peft()
    on_gpus = any(case.policy.get("device") == "cuda" for case in cases.values())
    start_processes(_rank, (cases, folder, size, on_gpus), size, start_method="spawn" if on_gpus else "fork")


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))

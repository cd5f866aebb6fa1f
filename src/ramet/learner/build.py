"""Opens the learner: in this process, or sharded over ranks on this machine, on Ray or under `torchrun`."""

import asyncio
import logging
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ramet.errors import ConfigError
from ramet.learner.base import Learner, LearnerJob
from ramet.learner.local import LocalLearner
from ramet.learner.memory import Activations
from ramet.learner.optimizer import has_state
from ramet.learner.passes import Objective
from ramet.learner.settings import WORLD_SIZE_IN_WORDS, ShardingSettings
from ramet.learner.sharded.ticket import TICKET_VARIABLE, Ticket
from ramet.learner.sharded.torchrun import Torchrun
from ramet.learner.updates import TreeLearner
from ramet.model.loading import load_module, load_policy, load_skeleton, pick_device, precision_of, save_module
from ramet.model.lora import base_of
from ramet.model.policy import Policy
from ramet.model.settings import ModelSettings
from ramet.model.source import PolicySource, WeightSource
from ramet.runtime.placement import LocalPlacement, Placement, Slot
from ramet.runtime.processes.child import Output
from ramet.runtime.ray.placement import RayRequest, on_ray
from ramet.runtime.ray.settings import ClusterSettings
from ramet.runtime.servers.launcher import log_file

if TYPE_CHECKING:
    from ramet.learner.sharded.ranks import Ranks

logger = logging.getLogger(__name__)

_KEY = "policy.dtensor_v2_cfg"
_PASSED_ON = ("HF_", "NCCL_", "TORCH_", "PYTORCH_", "OMP_NUM_THREADS")


@dataclass(frozen=True, slots=True)
class Learning:
    """A learner, and its weights in the forms in which an engine may take them."""

    learner: Learner
    source: WeightSource
    sender: "Policy | Ranks"
    module: Any
    """For its configs. It may have no weights."""
    precision: str
    policy: Policy | None = None
    """If the weights are in this process."""

    def calls(self) -> int:
        """Rises for as long as the learner makes progress."""
        return self.sender.calls


async def open_learner(
    job: LearnerJob,
    activations: Activations | None,
    cluster: ClusterSettings,
    torchrun: Torchrun | None,
    stack: AsyncExitStack,
) -> Learning:
    if job.checkpoint and not has_state(job.checkpoint):
        logger.warning("%s holds no optimiser state, so the optimiser starts anew.", job.checkpoint)
    if job.learner.dtensor_v2_cfg.enabled:
        return await _sharded(job, cluster, torchrun, stack)
    return _local(job, activations, stack)


def check_ranks(
    model: ModelSettings, mesh: ShardingSettings, cluster: ClusterSettings, torchrun: Torchrun | None
) -> None:
    ranks = f"{WORLD_SIZE_IN_WORDS} is {mesh.world_size}"
    if torchrun:
        if torchrun.world_size != mesh.world_size:
            raise ConfigError.at(_KEY, f"torchrun has started {torchrun.world_size} processes, but {ranks}")
    elif mesh.enabled and cluster.ray_address:
        if find_spec("ray") is None:
            raise ConfigError("cluster.ray_address: needs Ramet's 'ray' extra")
        return
    elif pick_device(model).type == "cuda" and torch.cuda.device_count() < mesh.world_size:
        raise ConfigError.at(_KEY, f"{ranks}, and each needs a GPU, but this machine has {torch.cuda.device_count()}")
    if mesh.cpu_offload and pick_device(model).type == "cpu":
        raise ConfigError.at(f"{_KEY}.cpu_offload", "has no effect on a CPU")


def _local(job: LearnerJob, activations: Activations | None, stack: AsyncExitStack) -> Learning:
    policy, reference = load_policy(job.model, job.weights, trainable=True), None
    stack.callback(policy.close)
    logger.info("Loaded %s: %s.", job.weights, policy.summary)
    if job.needs_reference:
        reference = load_policy(job.model, job.model.model_name, trainable=False).network
    objective = Objective(job.loss, job.sampling, reference, job.loss.load_custom())
    learner = LocalLearner(policy, job.companions, job.learner, objective, job.total_steps, activations)
    if job.checkpoint:
        learner.restore(job.checkpoint)
    precision = precision_of(job.model, policy.network.device)
    return Learning(learner, PolicySource(policy), policy, policy.network.module, precision, policy)


async def _sharded(
    job: LearnerJob, cluster: ClusterSettings, torchrun: Torchrun | None, stack: AsyncExitStack
) -> Learning:
    # Only now, as FSDP2 takes a second to import.
    from ramet.learner.sharded.mesh import check_fit
    from ramet.learner.sharded.ranks import Ranks

    settings, module = job.learner.dtensor_v2_cfg, load_skeleton(job.model.model_name)
    check_fit(module, settings)
    names = [f"rank{rank}" for rank in range(settings.world_size)]
    logs, variables = job.run_dir / "logs", _variables(len(names))
    placement: Placement = LocalPlacement(dict.fromkeys(names, Slot(0, 0)))
    is_on_ray = bool(cluster.ray_address and not torchrun)
    if is_on_ray:
        slots = dict.fromkeys(names, Slot(1, int(job.model.device != "cpu")))
        request = RayRequest(cluster.ray_address, "ramet", "PACK", None, cluster.placement_timeout_s)
        placement = await stack.enter_async_context(on_ray(slots, request, Output("ray", log_file(logs, "ray"))))

    async def start(ticket: Ticket, rank: int) -> str:
        if torchrun and rank:
            return await asyncio.Future[str]()
        if torchrun:
            torchrun.announce(ticket.written())
        own = {TICKET_VARIABLE: replace(ticket, rank=rank, gpu=0 if is_on_ray else rank).written()}
        output = Output(names[rank], log_file(logs, names[rank]), quiet=True)
        return await placement.run(names[rank], "ramet.learner.sharded.rank", variables | own, output)

    host = torchrun.host if torchrun else placement.address
    async with _merged_start(job) as merged:
        ranks = await stack.enter_async_context(Ranks.running(replace(job, merged=merged), host, start))
    logger.info("Loaded %s: %.1fM parameters on %d ranks.", job.weights, module.num_parameters() / 1e6, len(names))
    precision = precision_of(job.model, torch.device("cuda" if ranks.gpus else "cpu"))
    return Learning(TreeLearner(ranks, job.learner, job.loss, job.total_steps), ranks, ranks, module, precision)


@asynccontextmanager
async def _merged_start(job: LearnerJob) -> AsyncIterator[Path | None]:
    """Ranks read slices of whole weights. So if they start on an adapter, it is merged for them while they load."""
    name, folder = job.model.model_name, job.run_dir / "merged-start"
    is_read = job.model.lora or job.needs_reference or not job.checkpoint
    if not is_read or not base_of(name):
        yield None
        return
    shutil.rmtree(folder, ignore_errors=True)
    try:
        await asyncio.to_thread(lambda: save_module(load_module(name, torch.float32), folder))
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _variables(ranks: int) -> dict[str, str]:
    threads = max(1, torch.get_num_threads() // ranks)
    passed_on = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    return {"OMP_NUM_THREADS": str(threads)} | passed_on

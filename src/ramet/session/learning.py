"""Opens the learner: in this process, or sharded over ranks on this machine, on Ray or under `torchrun`."""

import asyncio
import logging
import os
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ramet.config.schema import Config
from ramet.engines.local.copy import WeightSender
from ramet.errors import ConfigError
from ramet.learner.base import Learner
from ramet.learner.local import LocalLearner
from ramet.learner.memory import Activations
from ramet.learner.optimizer import has_state
from ramet.learner.passes import Objective
from ramet.learner.sharded.job import TICKET_VARIABLE, LearnerJob, Ticket
from ramet.model.companions import Companions
from ramet.model.loading import load_module, load_policy, load_skeleton, pick_device, precision_of, save_module
from ramet.model.lora import base_of
from ramet.model.policy import Policy
from ramet.model.source import PolicySource, WeightSource
from ramet.runtime.http.server import LOOPBACK
from ramet.runtime.placement import LocalPlacement, Placement, RayRequest, Slot, on_ray
from ramet.runtime.processes.child import Output
from ramet.runtime.servers.launcher import log_file
from ramet.session.memory.plan import MemoryPlan
from ramet.session.run import Run

logger = logging.getLogger(__name__)

_KEY = "policy.dtensor_v2_cfg"
_PASSED_ON = ("HF_", "NCCL_", "TORCH_", "PYTORCH_", "OMP_NUM_THREADS")


@dataclass(frozen=True, slots=True)
class Learning:
    learner: Learner
    source: WeightSource
    original: WeightSender
    module: Any
    """For its configs. It may have no weights."""
    precision: str
    pulse: Callable[[], int]
    policy: Policy | None = None
    """If the weights are in this process."""


async def open_learner(
    run: Run, companions: Companions, checkpoint: Path | None, steps: int, plan: MemoryPlan
) -> Learning:
    config = run.inputs.config
    sampling = config.policy.generation.training
    job = LearnerJob(
        config.policy, config.policy, config.loss, sampling, companions, steps, run.folder.path, checkpoint
    )
    if checkpoint and not has_state(checkpoint):
        logger.warning("%s holds no optimiser state, so the optimiser starts anew.", checkpoint)
    if config.policy.dtensor_v2_cfg.enabled:
        return await _sharded(run, replace(job, rollout_tokens=plan.rollout_tokens, reserved_bytes=plan.beside_learner))
    return _here(job, plan.activations, run.stack)


def check_launch(run: Run) -> None:
    """Refuse ranks that cannot be started, before anything else is."""
    config, settings = run.inputs.config, run.inputs.config.policy.dtensor_v2_cfg
    ranks = f"data_parallel_size times tensor_parallel_size is {settings.world_size}"
    if run.torchrun:
        if run.torchrun.world_size != settings.world_size:
            raise ConfigError(f"{_KEY}: torchrun has started {run.torchrun.world_size} processes, but {ranks}")
        if run.torchrun.host != LOOPBACK and config.policy.generation.colocated.enabled:
            raise ConfigError("policy.generation.colocated.enabled: on several nodes it needs Ray, not torchrun")
        if config.cluster.ray_address and not config.policy.generation.vllm_cfg.ray_serve:
            raise ConfigError("cluster.ray_address: has no effect, as torchrun has placed the ranks")
    elif settings.enabled and config.cluster.ray_address:
        if find_spec("ray") is None:
            raise ConfigError("cluster.ray_address: needs Ramet's 'ray' extra")
        return
    elif pick_device(config.policy).type == "cuda" and (gpus := torch.cuda.device_count()) < settings.world_size:
        raise ConfigError(f"{_KEY}: {ranks}, and each needs a GPU, but this machine has {gpus}")
    if settings.cpu_offload and pick_device(config.policy).type == "cpu":
        raise ConfigError(f"{_KEY}.cpu_offload: has no effect on a CPU")


def announce(weights: str, policy: Policy) -> None:
    module = policy.network.module
    precision, millions = str(module.dtype).removeprefix("torch."), module.num_parameters() / 1e6
    logger.info("Loaded %s: %.1fM parameters, %s on %s.", weights, millions, precision, policy.network.device)


def _here(job: LearnerJob, activations: Activations | None, stack: AsyncExitStack) -> Learning:
    policy, reference = load_policy(job.model, job.weights, trainable=True), None
    stack.callback(policy.close)
    announce(job.weights, policy)
    if job.needs_reference:
        reference = load_policy(job.model, job.model.model_name, trainable=False).network
    objective = Objective(job.loss, job.sampling, reference)
    learner = LocalLearner(policy, job.companions, job.learner, objective, job.total_steps, activations)
    if job.checkpoint:
        learner.restore(job.checkpoint)
    precision = precision_of(job.model, policy.network.device)
    return Learning(
        learner, PolicySource(policy), policy, policy.network.module, precision, lambda: policy.calls, policy
    )


async def _sharded(run: Run, job: LearnerJob) -> Learning:
    # Only now, as FSDP2 takes a second to import.
    from ramet.learner.sharded.mesh import check_fit
    from ramet.learner.sharded.ranks import Ranks

    config, torchrun, settings = run.inputs.config, run.torchrun, job.learner.dtensor_v2_cfg
    module = load_skeleton(job.model.model_name)
    check_fit(module, settings)
    names = [f"rank{rank}" for rank in range(settings.world_size)]
    logs, variables = run.folder.path / "logs", _variables(config)
    placement: Placement = LocalPlacement(dict.fromkeys(names, Slot(0, 0)))
    if is_on_ray := bool(config.cluster.ray_address and not torchrun):
        slots = dict.fromkeys(names, Slot(1, int(job.model.device != "cpu")))
        request = RayRequest(config.cluster.ray_address, "ramet", "PACK", None, config.cluster.placement_timeout_s)
        placement = await run.stack.enter_async_context(on_ray(slots, request, Output("ray", log_file(logs, "ray"))))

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
        ranks = await run.stack.enter_async_context(Ranks.running(replace(job, merged=merged), host, start))
    logger.info("Loaded %s: %.1fM parameters on %d ranks.", job.weights, module.num_parameters() / 1e6, len(names))
    precision = precision_of(job.model, torch.device("cuda" if ranks.gpus else "cpu"))
    return Learning(ranks, ranks, ranks, module, precision, lambda: ranks.calls)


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


def _variables(config: Config) -> dict[str, str]:
    threads = max(1, torch.get_num_threads() // config.policy.dtensor_v2_cfg.world_size)
    passed_on = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    return {"OMP_NUM_THREADS": str(threads)} | passed_on

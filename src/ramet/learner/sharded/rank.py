"""A rank's process. It runs the calls of the run one after another, and exits once the run hangs up."""

import asyncio
import fcntl
import logging
import os
import pickle
import signal
import socket
import struct
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ramet.errors import ConfigError, LearnerLost, RametError, RunError, describe
from ramet.learner.base import LearnerJob
from ramet.learner.memory import Activations, fit
from ramet.learner.passes import Objective
from ramet.learner.sharded.loading import load_shard
from ramet.learner.sharded.mesh import KEY, make_mesh
from ramet.learner.sharded.ranks import Started
from ramet.learner.sharded.source import RankSource
from ramet.learner.sharded.ticket import GREETING, TICKET_VARIABLE, Ticket
from ramet.learner.sharded.worker import RankWorker
from ramet.learner.worker import OutOfMemoryError
from ramet.model.devices import free_bytes, is_gpu, is_out_of_memory, less_margin
from ramet.model.loading import load_skeleton, pick_device, precision_of
from ramet.model.policy import Policy
from ramet.model.source import gpus_at
from ramet.runtime.garbage import collect_old_garbage_rarely
from ramet.runtime.http.server import LOCAL_NODE, NODE_VARIABLE
from ramet.runtime.processes.rpc import Channel, serve_calls

logger = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0
_GET_ADDRESS = 0x8915  # SIOCGIFADDR


class _Rank:
    def __init__(self, ticket: Ticket) -> None:
        self.is_dismissed = False
        self._ticket = ticket
        self._policy: Policy | None = None
        self._lock = asyncio.Lock()

    def progress(self) -> int:
        return self._policy.calls if self._policy else 0

    async def answer(self, request: bytes) -> Any:
        async with self._lock:
            try:
                method, arguments, keywords = pickle.loads(request)
                value = await self._run(method, *arguments, **keywords)
            except OutOfMemoryError as error:
                return error
            except Exception as error:
                logger.exception("A call has failed.")
                return _in_words(error, self._ticket.rank)
        # In other calls all ranks get the same result, so only the first sends it.
        return value if method in ("start", "each") or self._ticket.rank == 0 else None

    async def _run(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        if self._policy is None:
            return await asyncio.to_thread(self._start, *arguments)
        if method == "dismiss":
            self.is_dismissed = True
            return None
        if method in ("each", "save"):
            value = await getattr(self._worker, method)(*arguments, **keywords)
        else:
            value = await self._policy.compute(getattr(self._source, method), *arguments)
        await self._policy.compute(self._policy.network.module.reshard)
        return value

    def _start(self, job: LearnerJob, store_port: int) -> Started:
        ticket = self._ticket
        settings = job.learner.dtensor_v2_cfg
        if not job.run_dir.is_dir():
            raise ConfigError(f"run_dir: {socket.gethostname()} has no {job.run_dir}, which every rank must share")
        sys.path += [path for path in job.search_path if path not in sys.path]
        custom_loss = job.loss.load_custom()
        device = pick_device(job.model)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if device.type == "cuda":
            device = torch.device("cuda", ticket.gpu)
            torch.cuda.set_device(device)
        timeout = timedelta(seconds=settings.timeout_s)
        store = dist.TCPStore(ticket.host, store_port, timeout=timeout)  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=ticket.rank, world_size=settings.world_size, timeout=timeout)

        mesh = make_mesh(settings, device)
        activations = _fitted(job, device) if is_gpu(device) else None
        policy = load_shard(job.model, job.weights, mesh, trainable=True, merged=job.merged)
        reference = None
        if job.needs_reference:
            reference = load_shard(job.model, job.model.model_name, mesh, trainable=False, merged=job.merged).network
        objective = Objective(job.loss, job.sampling, reference, custom_loss)
        self._worker = RankWorker(policy, job.companions, job.learner, objective, job.total_steps, activations)
        if job.checkpoint:
            self._worker.restore(job.checkpoint)
        self._source = RankSource(policy, getattr(torch, precision_of(job.model, device)))
        self._policy = policy
        node = os.environ.get(NODE_VARIABLE, LOCAL_NODE)
        return Started(gpus_at(device, None if node == LOCAL_NODE else node), mesh.data_rank, self._worker.profile)


def _fitted(job: LearnerJob, device: torch.device) -> Activations:
    """Fit the activations to the GPU with the least memory, since one plan holds for all ranks."""
    free = torch.tensor(free_bytes(device))
    dist.all_reduce(free, dist.ReduceOp.MIN)
    module = load_skeleton(job.weights)
    try:
        return fit(job, module, less_margin(int(free)) - job.reserved_bytes)[1]
    except ConfigError as error:
        raise ConfigError(
            f"{error}. Raise {KEY}.data_parallel_size or context_parallel_size, or set {KEY}.cpu_offload or "
            "policy.lora; `ramet check --static --gpu-memory` finds values that fit"
        ) from None


def _in_words(error: Exception, rank: int) -> Exception:
    if isinstance(error, RametError):
        return error
    if is_out_of_memory(error):
        return RunError(
            f"rank {rank} of the learner ran out of memory where it cannot try again. Lower policy.micro_batch_tokens, "
            f"or set policy.activation_checkpointing or {KEY}.cpu_offload, or use more ranks ({describe(error):.200})"
        )
    # gloo raises a plain `RuntimeError`.
    if isinstance(error, dist.DistError) or "gloo" in str(error):
        return LearnerLost(f"rank {rank} of the learner has lost the others ({describe(error):.300})")
    return RunError(f"rank {rank} of the learner failed: {describe(error)}")


def _interface_with(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                found = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(found[20:24]) == address:
                    return name
    return None


async def _serve(ticket: Ticket, linger_s: float) -> None:
    reader, writer = await asyncio.open_connection(ticket.host, ticket.port)
    # The ranks listen only where they reach the run, which on one machine is loopback.
    interface = _interface_with(writer.get_extra_info("sockname")[0])
    if interface:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface)
    writer.write(GREETING.pack(ticket.token.encode(), ticket.rank))
    rank = _Rank(ticket)
    await serve_calls(Channel(reader, writer), rank.answer, rank.progress, _HEARTBEAT_S)
    await asyncio.sleep(0 if rank.is_dismissed else linger_s)
    os._exit(not rank.is_dismissed)  # Without waiting for a collective that will never end.


def main(ticket: Ticket, linger_s: float = 0) -> NoReturn:
    """If the run has failed, so does the rank, after `linger_s`."""
    # A job scheduler signals every process, and the run still needs this one to finish its step and to save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    asyncio.run(_serve(ticket, linger_s))
    raise AssertionError


if __name__ == "__main__":
    collect_old_garbage_rarely()
    main(Ticket.read(os.environ.pop(TICKET_VARIABLE)))

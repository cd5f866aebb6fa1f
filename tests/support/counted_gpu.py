"""Runs the code of a GPU at real sizes on the meta device, and counts what it would ask of the GPU.

Tensors there have no values. So every trial passes, and whatever reads tokens back gets random ones.
"""

import asyncio
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch._guards import detect_fake_mode
from torch.distributed.tensor import DTensor
from triton.runtime.jit import KernelInterface

from ramet.model import devices
from ramet.model.policy import Policy
from support.memory import Peak, tensors_in

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal, aten.allclose, aten._unique2}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view}


class Counts(Peak):
    """`of` has the `kernels`, `uploads`, `waits` and `replays`, and each operator's own count. `bytes` is the peak."""

    def __init__(self):
        super().__init__()
        self.of = Counter()
        self._random = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, packet = keywords or {}, function.overloadpacket
        if DTensor in types:  # It comes back here with its shards.
            return NotImplemented
        if detect_fake_mode():  # DTensor finds its shapes so.
            return function(*arguments, **keywords)
        inputs = list(tensors_in(arguments))
        from_device = any(each.is_meta for each in inputs)
        if from_device and packet in WAITS:
            self.of["waits"] += 1
            return 0.0 if packet in (aten._local_scalar_dense, aten.item) and inputs[0].is_floating_point() else True
        targets = [each for each in (*arguments, keywords.get("device")) if isinstance(each, torch.device)]
        if from_device and packet in (aten._to_copy, aten.to) and torch.device("cpu") in targets:
            self.of["waits"] += 1
            return torch.randint(1000, inputs[0].shape, generator=self._random).to(inputs[0].dtype)

        if not from_device and torch.device("meta") not in targets:
            return function(*arguments, **keywords)
        result = super().__torch_dispatch__(function, types, arguments, keywords)
        if any(each.is_cpu and each.ndim for each in inputs):
            self.of["uploads"] += 1
            self.of["waits"] += not (keywords.get("non_blocking") or any(each is True for each in arguments))
        elif not function.is_view and packet not in _ALLOCATIONS:
            self.of["kernels"] += 1
            self.of[packet.__name__] += 1
        return result

    @contextmanager
    def apart(self):
        """Gives what is counted within the block."""
        before, within = self.of.copy(), Counter()
        yield within
        within.update(self.of - before)


@contextmanager
def counted_gpu(monkeypatch, on_launch=None):
    """In the block the meta device counts as a GPU. Policies compute on this thread, where the counting is."""
    counts = Counts()

    def launch(kernel, *arguments, **keywords):
        counts.of["kernels"] += 1
        if on_launch:
            on_launch(kernel, arguments, keywords)

    def on_this_thread(_, function, *arguments):
        return function(*arguments)

    async def compute(*arguments):
        await asyncio.sleep(0)
        return on_this_thread(*arguments)

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: partial(launch, kernel))
    monkeypatch.setattr(devices, "GPU_TYPES", {"meta"})
    monkeypatch.setattr(Policy, "compute", compute)
    monkeypatch.setattr(Policy, "compute_now", on_this_thread)
    monkeypatch.setattr(torch.optim.AdamW, "step", _allocate_moments)
    graph = SimpleNamespace(replay=lambda: counts.of.update(["replays"]))
    replace_graphs(monkeypatch, lambda: graph, lambda *_, **__: nullcontext())
    with counts:
        yield counts


def _allocate_moments(optimizer):
    """The fused step does not take meta tensors."""
    for weight in optimizer.param_groups[0]["params"]:
        if not optimizer.state[weight]:
            optimizer.state[weight] = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}


def replace_graphs(monkeypatch, graph_type, capture):
    stream = SimpleNamespace(wait_stream=lambda _: None)
    stand_ins = {
        "CUDAGraph": graph_type,
        "graph": capture,
        "graph_pool_handle": tuple,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "get_sync_debug_mode": int,
        "set_sync_debug_mode": lambda _: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)

"""Lets real vLLM take a direct weight transfer on a CPU. Only the GPU's memory and NCCL itself are replaced.

vLLM imports this as a worker extension. `Pipe` and `export` are the learner's ends.
"""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

PIPE_VARIABLE = "TEST_WEIGHT_PIPE"


class Extension:
    pass


def export(packed):
    """vLLM puts the device's index in the seventh place."""
    return "gpu", (packed.numpy().tobytes(), *[None] * 6)


class Pipe:
    """A broadcast arrives only in a buffer of its own size."""

    new_id = staticmethod(lambda: bytes(128))

    def __init__(self, *_):
        self._path, self._count = os.environ[PIPE_VARIABLE], 0

    def _next(self):
        self._count += 1
        path = Path(f"{self._path}-{self._count}")
        try:
            os.mkfifo(path)
        except FileExistsError:
            assert path.is_fifo()
        return path

    def send(self, packed):
        self._next().write_bytes(packed.numpy().tobytes())

    def broadcast(self, buffer, src):
        data = _rebuild(self._next().read_bytes())
        assert data.shape == buffer.shape
        buffer.copy_(data)

    def close(self):
        pass

    destroy = close


def _rebuild(data, *_):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


if "vllm" in sys.modules:
    from vllm.distributed.weight_transfer import nccl_engine, packed_tensor

    nccl_engine.worker_init_process_group = Pipe
    packed_tensor._get_streams = lambda _, count: [SimpleNamespace(synchronize=lambda: None)] * count
    torch.multiprocessing.reductions.rebuild_cuda_tensor = _rebuild
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid="gpu")
    torch.cuda.stream = nullcontext
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.synchronize = lambda *_: None

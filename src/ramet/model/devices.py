"""What differs between a CPU and a GPU when data moves and memory is freed."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

GIB = 1 << 30
GPU_TYPES = {"cuda"}


def is_gpu(device: torch.device) -> bool:
    return device.type in GPU_TYPES


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """A copy on the device. It goes through pinned memory, so the host does not wait for the work that is queued."""
    tensor = torch.tensor(np.asarray(values), dtype=dtype, device="cpu")
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Download:
    """An asynchronous copy to the host. Reading it does not wait for work that is queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Triton and CUDA graphs work on the thread's current GPU, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate on a GPU."""
    return_cached_memory(device)
    return torch.cuda.mem_get_info(device)[0]


def less_margin(free: int) -> int:
    """What a memory plan may use. The rest is for CUDA graphs, the libraries' workspaces and fragmentation."""
    return int(0.985 * free) - GIB


def return_cached_memory(device: torch.device) -> None:
    """Otherwise a small tensor that lives long may settle in a large cached block, and pin all of it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, and where CUDA allocates for itself, torch raises a plain `RuntimeError`."""
    signs = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)

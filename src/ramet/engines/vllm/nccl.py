"""The sending end of an NCCL group.

NCCL refuses a group whose ranks differ in their version, and vLLM's torch is seldom the learner's. So the learner loads
the servers' library beside its own. The reverse would not do: vLLM needs a recent one, and shares it with its torch.

`torch.cuda.nccl` cannot abort a call, and one whose receiver has died would hold the learner's GPU for ever.
"""

import ctypes
import os
import threading
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.errors import RunError

LIBRARY_VARIABLE = "VLLM_NCCL_SO_PATH"

_OF_TORCH, _IN_VENV = "libnccl.so.2", "lib/python*/site-packages/nvidia/nccl/lib/libnccl.so.2"
_BYTE, _FLOAT32, _SUM = 1, 7, 0
_INVALID_USAGE = 5


class _Chosen:
    path = _OF_TORCH


class _Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Nccl:
    """Rank 0 of a group of `size`, on the GPU that `CUDA_VISIBLE_DEVICES` calls `gpu`. A call has `timeout_s`."""

    @staticmethod
    def new_id() -> bytes:
        made = _Id()
        _call("ncclGetUniqueId", ctypes.byref(made))
        return bytes(made)

    def __init__(self, group_id: bytes, size: int, gpu: str, timeout_s: float) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._device = torch.device("cuda", visible.split(",").index(gpu) if visible else int(gpu))
        self._timeout_s = timeout_s
        self._handle = ctypes.c_void_p()
        self._closed = threading.Lock()
        # Until it has joined there is nothing to abort, so a thread that is never answered is left behind.
        joined: Future[None] = Future()
        threading.Thread(target=self._join, args=(group_id, size, joined), daemon=True).start()
        joined.result(timeout_s)
        # vLLM's workers greet a new group with this.
        zero = torch.zeros(1, dtype=torch.float32, device=self._device)
        self._run("ncclAllReduce", zero, 1, _FLOAT32, _SUM)

    def send(self, tensor: Tensor) -> None:
        self._run("ncclBroadcast", tensor.to(self._device).contiguous(), tensor.nbytes, _BYTE, 0)

    def close(self) -> None:
        if self._closed.acquire(blocking=False):
            _library().ncclCommAbort(self._handle)

    def _join(self, group_id: bytes, size: int, joined: "Future[None]") -> None:
        try:
            torch.cuda.set_device(self._device)
            _call("ncclCommInitRank", ctypes.byref(self._handle), size, _Id.from_buffer_copy(group_id), 0)
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    def _run(self, collective: str, tensor: Tensor, count: int, *options: int) -> None:
        """Run the collective in place, and wait for it."""
        if not self._closed.locked():
            data = ctypes.c_void_p(tensor.data_ptr())
            stream = torch.cuda.current_stream(self._device)
            watchdog = threading.Timer(self._timeout_s, self.close)
            watchdog.start()
            try:
                with torch.cuda.device(self._device):
                    where = self._handle, ctypes.c_void_p(stream.cuda_stream)
                    _call(collective, data, data, ctypes.c_size_t(count), *options, *where)
                    stream.synchronize()
            finally:
                watchdog.cancel()
        if self._closed.locked():
            raise TimeoutError(f"{collective} was not answered within {self._timeout_s:g} s")


def use_library(named: str | None, venv: Path | None) -> None:
    """Choose the NCCL library of later groups: the one that is named, or else the venv's, or else torch's."""
    in_venv = sorted(map(str, venv.glob(_IN_VENV))) if venv else []
    _Chosen.path = named or next(iter(in_venv), _OF_TORCH)


def version() -> str:
    code = ctypes.c_int()
    _library().ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def _library() -> ctypes.CDLL:
    return _load(_Chosen.path)


@cache
def _load(path: str) -> ctypes.CDLL:
    try:
        # NCCL calls some of its own functions by name. Without deep binding those would be torch's, of another version.
        library = ctypes.CDLL(path, os.RTLD_LOCAL | os.RTLD_DEEPBIND)
    except OSError as error:
        raise RunError(f"the learner cannot load an NCCL library ({error})") from error
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    code = getattr(_library(), name)(*arguments)
    if not code:
        return
    failure = f"{name} failed: {_library().ncclGetErrorString(code).decode()}"
    if code == _INVALID_USAGE and name == "ncclCommInitRank":
        failure += (
            f". All ranks need one version of NCCL, and the learner has {version()} from {_Chosen.path}. Set "
            f"{LIBRARY_VARIABLE} for the run to the server's libnccl.so.2, at a path that the learner can read"
        )
    raise RunError(failure)

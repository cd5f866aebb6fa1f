"""A transport for servers on the learner's own GPUs: CUDA IPC, by which a worker reads a bucket where it was packed.

torch keeps an exported bucket until its reader has let go of it. So only ranks that share a GPU with a server export.
"""

import base64
import pickle
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from ramet.engines.vllm.replica import Replica
from ramet.engines.vllm.transfer import update_info
from ramet.errors import RunError, describe
from ramet.model.buckets import Bucket
from ramet.model.source import WeightSource

Handle: TypeAlias = tuple[str, tuple[Any, ...]]
"""A GPU's UUID, and the arguments with which torch maps a tensor of that GPU into another process."""


class Ipc:
    def __init__(self, source: WeightSource) -> None:
        self._source = source

    async def connect(self, replica: Replica, bucket_bytes: int) -> None:
        await replica.post("/init_weight_transfer_engine", init_info={"packed": True})

    def offer(self, replicas: Sequence[Replica]) -> tuple[Sequence[int], Callable[[Tensor], Handle]]:
        return [self._source.gpus.index(gpu) for replica in replicas for gpu in replica.gpus], _export

    async def deliver(self, replica: Replica, bucket: Bucket, offered: Awaitable[list[Handle]]) -> None:
        """Each worker takes the handle of its own GPU."""
        handles = base64.b64encode(pickle.dumps(dict(await offered))).decode()
        info = {"ipc_handles_pickled": handles, "tensor_sizes": [tensor.nbytes for tensor in bucket.tensors]}
        await replica.post("/update_weights", update_info=update_info(bucket) | info)

    async def disconnect(self, replica: Replica) -> None:
        """Nothing outlasts a transfer."""


def _export(packed: Tensor) -> Handle:
    """This runs in the learner."""
    try:
        torch.cuda.ipc_collect()  # Frees the buckets that have been read.
        torch.cuda.current_stream(packed.device).synchronize()
        _, arguments = reduce_tensor(packed)
        return str(torch.cuda.get_device_properties(packed.device).uuid), arguments
    except Exception as error:
        raise RunError(f"the learner cannot share its GPU memory: {describe(error)}") from None

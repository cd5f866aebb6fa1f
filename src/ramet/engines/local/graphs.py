"""Decoding passes as CUDA graphs, one for each bucket of batch sizes.

All are captured at start-up, when no other thread uses the GPU. They stay valid for good: weights change in place, the
slot table never moves, and the kernels look up where the KV cache is.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_SMALL_BUCKETS = 8, 16, 32, 64, 96
_STEP = 64


def bucket_for(rows: int) -> int:
    return next((bucket for bucket in _SMALL_BUCKETS if rows <= bucket), rows + -rows % _STEP)


class Graphs:
    """The graphs of `forward`, which may depend on nothing that changes but the values of tensors."""

    def __init__(self, forward: Callable[[Tensor], Tensor], padding: Callable[[int], Tensor], max_rows: int) -> None:
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        memory = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        # The largest goes first, so that the others fit in its memory.
        for bucket in sorted({bucket_for(rows) for rows in range(1, max_rows + 1)}, reverse=True):
            inputs = padding(bucket)
            graph = torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                forward(inputs)  # Kernels are compiled, and cuBLAS takes its workspace.
                if not self._graphs:
                    with _refusing_waits():
                        forward(inputs)
                with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                    outputs = forward(inputs)
            torch.cuda.current_stream().wait_stream(stream)
            self._graphs[bucket] = graph, inputs, outputs

    def replay(self, inputs: Tensor) -> Tensor:  # [fields, bucket] -> [bucket, width]
        """The result lasts until the next call."""
        graph, captured_inputs, outputs = self._graphs[inputs.shape[1]]
        captured_inputs.copy_(inputs)
        graph.replay()
        return outputs


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A model that waits for the GPU cannot be captured. It fails cleanly here, and would not within a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)

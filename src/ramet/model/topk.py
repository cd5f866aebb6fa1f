"""Watches and replaces the calls of `topk` that a stock model makes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode


class TopKCall(NamedTuple):
    caller: Module
    candidates: int
    k: int


class WithTopK(TorchFunctionMode):
    """Within the block, `topk` is called in place of torch's."""

    def __init__(self, topk: Callable[..., Any]) -> None:
        super().__init__()
        self._topk = topk

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.topk, Tensor.topk):
            function = self._topk
        return function(*arguments, **keywords or {})


@contextmanager
def watching_topk(module: Module) -> Iterator[list[TopKCall]]:
    """Gives the calls that passes of the module make within the block."""
    running: list[Module] = []
    calls: list[TopKCall] = []

    def leave(*_: Any) -> None:
        running.pop()

    def topk(input: Tensor, k: int, dim: int = -1, *arguments: Any, **keywords: Any) -> Any:
        calls.append(TopKCall(running[-1], input.shape[dim], k))
        return torch.topk(input, k, dim, *arguments, **keywords)

    with ExitStack() as hooks, WithTopK(topk):
        for layer in module.modules():
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: running.append(layer)))
            hooks.enter_context(layer.register_forward_hook(leave))
        yield calls

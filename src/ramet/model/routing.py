"""Router replay in a stock mixture of experts: recording which experts its routers choose, and choosing for them.

A router is the module in which a layer takes the top k of its experts' scores. While it runs, that call is intercepted.
All else is the model's own code, so the weights of the given experts are the router's, and carry its gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from ramet.errors import describe
from ramet.model.devices import is_gpu
from ramet.model.topk import WithTopK, watching_topk

Routes: TypeAlias = NDArray[np.integer[Any]]
"""[tokens, layers, k]: the experts that each token goes through, in each layer that has any."""

_Choose: TypeAlias = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a router's number, its scores [tokens, experts] and its own choice [tokens, k], to the top k's result."""

_choose: ContextVar[_Choose | None] = ContextVar("choose", default=None)


class CannotReplay(Exception):
    """With the reason why a model's routers have failed their trial."""


@dataclass(frozen=True, slots=True)
class Experts:
    """The decoder layers that have experts, by their index, and how many each has."""

    layers: tuple[int, ...]
    count: int

    @property
    def dtype(self) -> str:
        """The smallest that holds an expert's index."""
        return "uint8" if self.count <= 256 else "int16"


@dataclass(frozen=True, slots=True)
class Routers:
    """Those of a model, once they have passed their trial."""

    experts: Experts
    top_k: int

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.experts.dtype)
        return dtype

    def empty_routes(self, tokens: int, device: torch.device) -> Tensor:  # [tokens, layers, k]
        return torch.zeros(tokens, len(self.experts.layers), self.top_k, dtype=self.dtype, device=device)


def recording(routes: Tensor) -> AbstractContextManager[None]:  # [at least the tokens of a pass, layers, k]
    """Each pass in the block writes its routes to the first rows. So does a CUDA graph that is captured in it."""

    def record(router: int, scores: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        routes[: len(own), router] = own
        return scores.gather(1, own), own

    return _choosing(record)


def replaying(routes: Tensor) -> AbstractContextManager[None]:  # [tokens, layers, k]
    """The pass in the block uses these experts, also where it is computed again for its backward pass."""

    def replay(router: int, scores: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        given = routes[:, router].long().view_as(own)
        return scores.gather(1, given), given

    return _choosing(replay)


def experts_of(module: Any) -> Experts | None:
    """None for a dense model. The module needs no weights."""
    counts: dict[int, int] = {}
    for layer, part in _layer_parts(module):
        count = getattr(part, "num_experts", None)
        if isinstance(count, int) and count > 1 and any(weight.ndim > 1 for weight in part.parameters()):
            # Under expert parallelism, only the router still counts those of other ranks.
            counts[layer] = max(count, counts.get(layer, 0))
    return Experts(tuple(counts), max(counts.values())) if counts else None


@torch.no_grad()
def find_routers(module: Any, experts: Experts, forward: Callable[[], Tensor]) -> Routers:
    """Makes the module's routers obey `recording` and `replaying`. `forward` runs the module on a few tokens."""
    with watching_topk(module) as calls:
        hidden = forward()
    last_k = {call.caller: call.k for call in calls if call.candidates == experts.count}
    found = [(layer, part) for layer, part in _layer_parts(module) if part in last_k]
    if tuple(layer for layer, _ in found) != experts.layers:
        raise CannotReplay("its layers do not each choose their experts by a top-k in one module")
    sizes = [last_k[router] for _, router in found]
    if len(set(sizes)) > 1:
        raise CannotReplay("its layers choose different numbers of experts")
    routers = Routers(experts, sizes[0])
    for number, (_, router) in enumerate(found):
        router.forward = partial(_route, router.forward, number, routers)
    _prove(routers, forward, routers.empty_routes(len(hidden), hidden.device))
    return routers


@contextmanager
def _choosing(choose: _Choose) -> Iterator[None]:
    token = _choose.set(choose)
    try:
        yield
    finally:
        _choose.reset(token)


def _route(forward: Callable[..., Any], number: int, routers: Routers, *arguments: Any, **keywords: Any) -> Any:
    choose = _choose.get()
    if choose is None:
        return forward(*arguments, **keywords)

    def topk(input: Tensor, k: int, *others: Any, **named: Any) -> Any:
        own = torch.topk(input, k, *others, **named)
        if input.shape[1:] != (routers.experts.count,) or own.indices.shape != (len(input), routers.top_k):
            return own  # It ranks groups of experts, or the experts in each.
        return torch.return_types.topk(choose(number, input, own.indices))

    with WithTopK(topk):
        return forward(*arguments, **keywords)


def _layer_parts(module: Any) -> Iterator[tuple[int, Module]]:
    """Each module within a decoder layer, with the index of that layer."""
    for name, part in module.get_decoder().named_modules():
        indices = [int(word) for word in name.split(".") if word.isdecimal()]
        if indices:
            yield indices[0], part


def _prove(routers: Routers, forward: Callable[[], Tensor], recorded: Tensor) -> None:
    """Their own experts in another order must give the plain result, and their least liked ones another."""
    rows: set[int] = set()

    def reversed_order(router: int, scores: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        rows.add(len(scores))
        given = recorded[: len(scores), router].long().flip(1)
        return scores.gather(1, given), given

    try:
        with recording(recorded):
            expected = forward()
        with _choosing(reversed_order):
            same = forward()
        with _choosing(_least_liked):
            other = forward()
    except Exception as error:
        raise CannotReplay(f"a trial pass failed ({describe(error)})") from error
    # A GPU's recurrent kernels round even float32, which magnifies the effect of another order of addition.
    rounding = 1e-4 if same.dtype == torch.float32 and not is_gpu(same.device) else 0.1
    if len(rows) != 1 or not (same - expected).norm() <= rounding * expected.norm():
        raise CannotReplay("given their own experts, its routers give other values than in a plain pass")
    if not other.isfinite().all():
        raise CannotReplay("its routers give no weight to an expert outside the groups that they have chosen")
    if torch.equal(other, same) and routers.top_k < routers.experts.count:
        raise CannotReplay("its routers ignore the experts that they are given")


def _least_liked(_: int, scores: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    """A masked score becomes NaN, which shows in the result if the router takes its weights from these values."""
    given = scores.scatter(1, own, torch.inf).argsort(1)[:, : own.shape[1]]
    values = scores.gather(1, given)
    return values.masked_fill((values == 0) | values.isinf(), torch.nan), given

"""Tries whether a mixer that continues from a state gives what it gives on a whole sequence."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ramet.model.attention import Indices
from ramet.model.devices import is_gpu
from ramet.model.recurrent.mixers import Mixer, Mixing
from ramet.model.recurrent.scans import with_faster_scans
from ramet.model.recurrent.tree import Kept, TreeMixing


class MixerTrial:
    """The `Mixing` of a trial tree. It tries each kind of mixer within the pass, as only then are its weights whole.

    The tree's last three rows must be a branch that follows its first three. On a CPU, mixers are left with the
    faster scans, if those pass.
    """

    def __init__(self, parents: Indices, device: torch.device) -> None:
        self.carries_values = True
        self.carries_gradients = True
        self._forwards: dict[type, Callable[..., Tensor]] = {}
        self._on_paths = TreeMixing(parents, device, shortest_piece=math.inf)
        self._in_pieces = TreeMixing(parents, device, shortest_piece=2)
        self._by_token = TreeMixing(parents, device, kept=Kept(range(len(parents)), lambda *_: None))

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        kind = type(mixer.layer)
        if kind not in self._forwards:
            self._try(mixer, hidden)
            self._forwards[kind] = mixer.forward
        mixer.forward = self._forwards[kind]
        return self._on_paths(mixer, hidden)

    def _try(self, mixer: Mixer, hidden: Tensor) -> None:
        values, gradient = self._on_paths(mixer, hidden), _gradient(self._on_paths, mixer, hidden)
        stock = mixer.forward
        if not is_gpu(hidden.device):
            mixer.forward = with_faster_scans(stock)
        if not self._gives(values, mixer, hidden):
            mixer.forward = stock
            self.carries_values &= self._gives(values, mixer, hidden)
        self.carries_values &= _reads_whole_state(mixer, hidden[None])
        self.carries_gradients &= _agree(partial(_gradient, self._in_pieces, mixer, hidden), gradient)
        self.carries_gradients &= _differentiates_whole_state(mixer, hidden[None])

    def _gives(self, values: Tensor, mixer: Mixer, hidden: Tensor) -> bool:
        return all(_agree(partial(mixing, mixer, hidden), values) for mixing in (self._in_pieces, self._by_token))


def _reads_whole_state(mixer: Mixer, hidden: Tensor) -> bool:
    """On a few tokens, a state may count for less than a GPU's rounding. A large change to it must still show."""
    state = mixer(hidden, {})[1]
    output = mixer(hidden, state)[0]
    return all(bool((mixer(hidden, state | {name: part + 100})[0] != output).any()) for name, part in state.items())


@torch.enable_grad()
def _differentiates_whole_state(mixer: Mixer, hidden: Tensor) -> bool:
    hidden = hidden.detach().requires_grad_()
    try:
        state = mixer(hidden, {})[1]
        torch.autograd.grad(mixer(hidden, state)[0].sum(), list(state.values()))
    except RuntimeError:  # A part of it is detached or unused.
        return False
    return True


def _gradient(mixing: Mixing, mixer: Mixer, hidden: Tensor) -> Tensor:
    """From the last branch to the rows before its fork, so that all of it goes through a state."""
    with torch.enable_grad():
        hidden = hidden.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(mixing(mixer, hidden)[-3:].square().sum(), hidden)
    return gradient[:3]


def _agree(compute: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        found = compute()
    except Exception:  # It takes other arguments, or a kernel lacks a backward pass.
        return False
    # On a GPU, the kernels round even float32 to the tensor cores' precision.
    rounding = 1e-3 if found.dtype == torch.float32 and not is_gpu(found.device) else 0.05
    return bool((found - expected).float().norm() <= rounding * expected.float().norm())

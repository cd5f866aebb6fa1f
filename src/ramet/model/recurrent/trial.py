"""Tries whether a mixer that continues from a state gives what it gives on a whole sequence."""

import math

import torch
from torch import Tensor

from ramet.model.attention import Indices
from ramet.model.devices import is_gpu
from ramet.model.recurrent.mixers import Mixer
from ramet.model.recurrent.tree import Kept, TreeMixing


class MixerTrial:
    """The `Mixing` of a trial tree. It tries each kind of mixer within the pass, as only then are its weights whole."""

    def __init__(self, parents: Indices, device: torch.device) -> None:
        self.carries_values = True
        self.carries_gradients = True
        self._tried: set[type] = set()
        self._on_paths = TreeMixing(parents, device, shortest_piece=math.inf)
        self._in_pieces = TreeMixing(parents, device, shortest_piece=2)
        self._by_token = TreeMixing(parents, device, kept=Kept(range(len(parents)), lambda *_: None))

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        expected = self._on_paths(mixer, hidden)
        if type(mixer.layer) not in self._tried:
            self._tried.add(type(mixer.layer))
            self.carries_values &= all(
                _agree(way(mixer, hidden), expected) for way in (self._in_pieces, self._by_token)
            )
            self.carries_gradients &= self._gradients_agree(mixer, hidden)
        return expected

    def _gradients_agree(self, mixer: Mixer, hidden: Tensor) -> bool:
        """Only the last row counts, so all that reaches the rows before its fork has gone through a state."""
        gradients = []
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            for way in (self._in_pieces, self._on_paths):
                try:
                    gradients += torch.autograd.grad(way(mixer, hidden)[-1].square().sum(), hidden)
                except RuntimeError:  # A kernel lacks that backward pass.
                    return False
        found, expected = (gradient[:3] for gradient in gradients)
        return _agree(found, expected)


def _agree(found: Tensor, expected: Tensor) -> bool:
    # On a GPU, the kernels round even float32 to the tensor cores' precision.
    rounding = 1e-3 if found.dtype == torch.float32 and not is_gpu(found.device) else 0.05
    return bool((found - expected).float().norm() <= rounding * expected.float().norm())

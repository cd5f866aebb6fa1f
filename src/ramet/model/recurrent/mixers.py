"""A mixer is a layer that carries a state from token to token, such as gated DeltaNet, Mamba2 or a short convolution.

Its stock code runs as it does when a model continues from its cache, with whichever kernels `transformers` finds. The
cache that it gets here changes no tensor in place, so gradients flow through the states.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import signature
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Conv1d
from transformers.cache_utils import Cache, LinearAttentionLayer

from ramet.model.multimodal import text_layers

State: TypeAlias = dict[tuple[str, int], Tensor]
"""A mixer's convolution inputs and recurrent states, each [sequences, ...]. It is empty before the first token."""
Mixing: TypeAlias = Callable[["Mixer", Tensor], Tensor]
"""Runs a mixer over the tokens of one forward pass: [tokens, width] -> [tokens, width]."""

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


def along_chain(mixer: "Mixer", hidden: Tensor) -> Tensor:
    """The `Mixing` of a pass whose tokens are one sequence."""
    return mixer(hidden[None], {})[0].squeeze(0)


_MIXING: ContextVar[Mixing] = ContextVar("mixing", default=along_chain)


class Mixer:
    def __init__(self, layer: Any, cache_argument: str) -> None:
        self.layer = layer
        self.forward: Callable[..., Tensor] = type(layer).forward
        """The layer's code, which a trial may replace by a faster form of it."""
        self._cache_argument = cache_argument

    def __call__(self, hidden: Tensor, state: State) -> tuple[Tensor, State]:  # [sequences, tokens, width]
        """The output, and the state after the last token.

        A single token after a state takes the decoding kernels, which overwrite that state and have no backward pass.
        """
        held = _HeldState(state)
        cache = Cache(layers=[held] * (self.layer.layer_idx + 1))
        output = self.forward(self.layer, hidden, **{self._cache_argument: cache})
        return output, held.state()

    @torch.no_grad()
    def example_state(self, width: int) -> State:
        """That of one sequence, for its shapes and dtypes. The layer may be on the meta device."""
        weight = next(child for child in self.layer.children() if isinstance(child, Conv1d)).weight
        return self(weight.new_zeros(1, 2, width), {})[1]

    def attach(self) -> None:
        """From now on the layer does what the `mixing` of the pass says."""
        vars(self.layer)["forward"] = self._forward

    def detach(self) -> None:
        del vars(self.layer)["forward"]

    def _forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return _MIXING.get()(self, hidden_states.squeeze(0))[None]


@contextmanager
def mixing_with(mixing: Mixing) -> Iterator[None]:
    token = _MIXING.set(mixing)
    try:
        yield
    finally:
        _MIXING.reset(token)


def find_mixers(module: Any) -> list[Mixer]:
    """The layers that have a convolution and take a cache. Only a trial tells whether they are mixers."""
    mixers = []
    for layer in text_layers(module):
        if hasattr(layer, "layer_idx") and any(isinstance(child, Conv1d) for child in layer.children()):
            arguments = [name for name in signature(layer.forward).parameters if name in _CACHE_ARGUMENTS]
            mixers += [Mixer(layer, name) for name in arguments[:1]]
    return mixers


def _swapped(kind: str, tensor: Tensor) -> Tensor:
    """A convolution's inputs are kept with their channels last, as the layers around it have them."""
    return tensor.mT if kind == "conv" else tensor


class _HeldState(LinearAttentionLayer):
    """One call's cache. It has only what mixers read, and makes no tensor of its own."""

    def __init__(self, state: State) -> None:
        self.record_past = False
        self.conv_states = defaultdict(lambda: None)
        self.recurrent_states = defaultdict(lambda: None)
        self.has_previous_state = defaultdict(lambda: bool(state), {0: bool(state)})
        self._kinds = {"conv": self.conv_states, "recurrent": self.recurrent_states}
        for (kind, index), tensor in state.items():
            self._kinds[kind][index] = _swapped(kind, tensor)

    def state(self) -> State:
        parts = ((kind, index, tensor) for kind, held in self._kinds.items() for index, tensor in held.items())
        return {(kind, index): _swapped(kind, tensor) for kind, index, tensor in parts if tensor is not None}

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:  # [sequences, channels, tokens]
        earlier = self.conv_states[state_idx]
        assert conv_kernel_size is not None
        if earlier is None:
            earlier = conv_states.new_zeros(*conv_states.shape[:2], conv_kernel_size)
        inputs = torch.cat([earlier.mT, conv_states.mT], 1)
        self.conv_states[state_idx] = inputs[:, -conv_kernel_size:].contiguous().mT
        return inputs.mT

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Any:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states

    def increase_count(self, state_idx: int) -> None:
        """Nothing here counts tokens."""

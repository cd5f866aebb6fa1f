"""A stock model's output head, together with what the model does to its logits afterwards, such as a scale or a cap."""

from contextlib import ExitStack
from copy import copy
from typing import Any

import torch
from torch import Tensor

from ramet.model.layers import computing_with


class Head:
    """Runs no layer of the decoder and no hook of the whole module, so each rank may call it as often as it needs."""

    @torch.no_grad()
    def __init__(self, module: Any, token_ids: Tensor) -> None:
        self.layer: torch.nn.Module = module.get_output_embeddings()
        self._module = module
        self._inputs = {"input_ids": token_ids[None], "use_cache": False}
        bodies: list[tuple[Any, Any]] = []
        own_logits: list[Tensor] = []
        with ExitStack() as hooks:
            for part in _before_head(module):
                hooks.enter_context(part.register_forward_hook(lambda part, _, output: bodies.append((part, output))))
            # A cap leaves small logits as they are.
            hooks.enter_context(self.layer.register_forward_pre_hook(lambda _, inputs: 100 * inputs[0]))
            hooks.enter_context(self.layer.register_forward_hook(lambda _, __, made: own_logits.append(made.clone())))
            logits = module(**self._inputs).logits
        self.is_last = torch.equal(logits, own_logits[0])
        """Whether the layer's output is the logits."""
        self._body, self._body_output = bodies[-1]  # The outermost returns last.

    def __call__(self, hidden: Tensor) -> Tensor:  # [tokens, width] -> [tokens, vocabulary]
        logits: Tensor = self.layer(hidden) if self.is_last else self._through_module(hidden)
        return logits

    def _through_module(self, hidden: Tensor) -> Any:
        """The module's own `forward`, in which the decoder repeats an old answer and the head's input is swapped."""
        output = copy(self._body_output)
        output["last_hidden_state"] = output["last_hidden_state"].to(hidden.dtype)
        with (
            computing_with({self._body: lambda *_, **__: output}),
            self.layer.register_forward_pre_hook(lambda _, __: hidden[None]),
        ):
            # Not `logits[0]`, whose backward pass copies.
            return self._module.forward(**self._inputs).logits.squeeze(0)


def _before_head(module: Any) -> list[Any]:
    """The parts of the module that have its input embeddings, and not its head."""
    embeddings, head = module.get_input_embeddings(), module.get_output_embeddings()
    return [part for part in module.modules() if embeddings in part.modules() and head not in part.modules()]

"""Learns what each attention layer of a stock model does on paths far longer than a trial tree.

Ten tokens do not show a window of 4,096, or a scale that sets in at position 8,192. So the model's own mask functions
are asked about far positions, and each layer is watched for the mask that it gets and for what it asks of a cache. A
model with any mask or input that the tree's attention does not apply is kept off the tree.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ramet.model.attention import Reach

_IMPLEMENTATION = "ramet_survey"
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}
_CACHE_NAMES = {"cache", "past_key_values"}
_FAR = 1 << 24


class AttentionKind(NamedTuple):
    is_chunked: bool
    is_capped: bool
    has_sinks: bool


class _Notes:
    """No dict or dataclass, since FSDP2 gives each layer its own copy of those."""

    def __init__(self) -> None:
        self.kinds: dict[Any, AttentionKind] = {}


def survey_attention(module: Any, token_ids: Tensor) -> set[AttentionKind]:
    """Prepare the module's attention layers for trees, or raise."""
    notes = _Notes()
    run = partial(module, input_ids=token_ids[None], use_cache=False, survey_notes=notes)
    original = module.config._attn_implementation
    module.set_attn_implementation(_IMPLEMENTATION)
    try:
        run()
        for layer in _asking_for_position(list(notes.kinds), run):
            layer.register_forward_pre_hook(_tell_depths, with_kwargs=True)
    finally:
        module.set_attn_implementation(original)
    return set(notes.kinds.values())


def _reach_of(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Reach:
    """What the survey's layers get in place of a mask."""
    size = local_size or _FAR
    depths = torch.tensor([0, 1, size - 1, size, size + 1, 2 * size - 1, 2 * size, _FAR])
    # One pair at a time: a mask that looks its tokens up then raises here, and not in a kernel.
    pairs = list(product(depths, repeat=2))
    first = torch.tensor(0)
    seen = [bool(mask_function(first, first, query, key)) for query, key in pairs]
    for reach in (Reach(), Reach(window=size), Reach(chunk=size)):
        if seen == [bool(reach.oldest(query) <= key <= query) for query, key in pairs]:
            return reach
    raise ValueError("its attention mask is not causal, a sliding window or chunks")


def _note(
    layer: Any,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    survey_notes: _Notes,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Reach):
        raise ValueError("its attention makes a mask of its own")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _KNOWN_TENSORS:
            raise ValueError(f"its attention uses {name}")
    if layer in survey_notes.kinds and layer.tree_reach != attention_mask:
        raise ValueError("one of its layers attends under several masks")
    layer.tree_reach = attention_mask
    survey_notes.kinds[layer] = AttentionKind(
        is_chunked=attention_mask.chunk is not None,
        is_capped=options.get("softcap") is not None,
        has_sinks=options.get("s_aux") is not None,
    )
    return value.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(1, 2).contiguous(), None


class _EmptyCache:
    """Keeps nothing, and says that `length` tokens came before."""

    def __init__(self, length: int | Tensor) -> None:
        self.was_asked = False
        self._length = length

    def get_seq_length(self, *_: Any) -> int | Tensor:
        self.was_asked = True
        return self._length

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    def hand_over(self, _: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A hook before a layer's `forward`."""
        return arguments, keywords | dict.fromkeys(_CACHE_NAMES & keywords.keys(), self)


def _asking_for_position(layers: list[Any], run: Callable[[], object]) -> list[Any]:
    """The layers that take a token's position to be its row plus the cache's length, as Llama 4's do."""
    caches = {layer: _EmptyCache(0) for layer in layers}
    with ExitStack() as hooks:
        for layer, cache in caches.items():
            hooks.enter_context(layer.register_forward_pre_hook(cache.hand_over, with_kwargs=True))
        run()
    return [layer for layer, cache in caches.items() if cache.was_asked]


def _tell_depths(layer: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """With a length for each row, that sum is the token's depth."""
    if "tree_attention" not in keywords:
        return None
    depths = keywords["tree_attention"].positions
    rows = torch.arange(len(depths), device=depths.device)
    return _EmptyCache(depths - rows).hand_over(layer, arguments, keywords)


AttentionInterface.register(_IMPLEMENTATION, _note)
AttentionMaskInterface.register(_IMPLEMENTATION, _reach_of)

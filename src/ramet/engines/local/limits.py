"""How much the local engine takes on at once."""

from dataclasses import dataclass, replace
from typing import Self

from ramet.engines.settings import CPU_BATCH_SEQUENCES, CPU_BATCH_TOKENS, GenerationSettings
from ramet.errors import ConfigError
from ramet.model.devices import GIB
from ramet.model.flash import MAX_GATHERED_KEYS
from ramet.model.footprint import Footprint

_CPU_CACHE_GIB = 4
_BATCH_SHARE = 0.05
"""The share of the engine's memory for the logits of a decoding pass, and as much for the activations of a prefill."""
_GPU_SEQUENCES = 8, 1024
_GPU_TOKENS = 256, 8192
_BYTES_PER_LOGIT = 14
"""That is the worst case, with top-k or top-p."""
_FEWEST_TOKENS = 64
_SLOT_BYTES = 16
"""What the host keeps for a token, even of a model without attention."""
_STATES_PER_SEQUENCE = 2, 16


@dataclass(frozen=True, slots=True)
class Limits:
    cache_tokens: int
    sequences: int
    batch_tokens: int
    states: int = 0
    """Of the recurrent layers, if there are any."""

    def with_smaller_batch(self) -> Self:
        """The limits to go on with after a pass has run out of memory."""
        batch_tokens = max(self.batch_tokens // 2, min(self.batch_tokens, _FEWEST_TOKENS))
        sequences = min(max(1, self.sequences // 2), batch_tokens)
        states = self.states * sequences // self.sequences
        return replace(self, sequences=sequences, batch_tokens=batch_tokens, states=states)


def limits_for(settings: GenerationSettings, model: Footprint, context_length: int, memory: int | None) -> Limits:
    """What the settings leave open follows from the bytes of GPU `memory` that the engine has, if that is known."""
    sequences, batch_tokens = CPU_BATCH_SEQUENCES, CPU_BATCH_TOKENS
    cache_bytes = (settings.kv_cache_gib or _CPU_CACHE_GIB) * GIB
    sequence_bytes = _BYTES_PER_LOGIT * model.vocabulary + table_bytes(1, context_length)
    if memory is not None:
        sequences = _power_of_two(_BATCH_SHARE * memory / sequence_bytes, *_GPU_SEQUENCES)
        batch_tokens = _power_of_two(_BATCH_SHARE * memory / model.layer_bytes, *_GPU_TOKENS)
    batch_tokens = settings.max_batch_tokens or max(batch_tokens, settings.max_batch_sequences or 0)
    sequences = min(settings.max_batch_sequences or sequences, batch_tokens)

    if memory is not None and settings.kv_cache_gib is None:
        gathered = MAX_GATHERED_KEYS * model.kv_bytes / model.layers
        working = sequences * sequence_bytes + batch_tokens * model.layer_bytes + gathered
        # While the cache grows, one of its pools exists twice.
        cache_bytes = max(0, memory - working) / (1 + 1 / (2 * model.layers))
    states = 0
    if model.state_bytes:
        # They may take half of the cache. A pass works on several copies of one layer's.
        state_bytes = model.state_bytes * (1 + 4 / model.layers)
        fewest, most = _STATES_PER_SEQUENCE
        states = max(fewest, min(int(cache_bytes / 2 / state_bytes), most * sequences))
        sequences = min(sequences, states // fewest)
        cache_bytes = max(0, cache_bytes - states * state_bytes)
    cache_tokens = int(cache_bytes / max(model.kv_bytes, _SLOT_BYTES))
    if settings.kv_cache_gib and cache_tokens < context_length:
        raise ConfigError(
            f"policy.generation.kv_cache_gib: {settings.kv_cache_gib} GiB holds {cache_tokens} tokens, but one "
            f"sequence may have {context_length}. Raise it, or lower policy.max_total_sequence_length"
        )
    return Limits(cache_tokens, sequences, batch_tokens, states)


def table_bytes(sequences: int, context_length: int) -> int:
    return 4 * sequences * context_length


def _power_of_two(most: float, low: int, high: int) -> int:
    return 1 << (int(min(max(most, low), high)).bit_length() - 1)

"""Tells whether a server runs the learner's weights.

vLLM answers an update with 200 whatever it has then loaded. So a server is asked how likely a fixed text is, and that
is compared with what the learner says. The two never agree exactly. How far they are apart on equal weights, the noise,
depends on the model, the precision and the kernels, so it is measured on every load that is known to have worked.

A lost update shows in one of two ways. The gap grows far beyond the noise, with the server still near the last weights
that it was seen to take. Or, for small updates: in bfloat16 any update draws the rounding anew, so a server that
repeats itself bit for bit, while the learner does not, has not been updated.
"""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

PROBE = (
    "Question: Which is larger, 12 or 7? Answer: Twelve is, by five.\n"
    "def add(a, b):\n    return a + b\n\n"
    "A train leaves at nine and covers 120 km in an hour and a half, so its mean speed is 80 km/h. "
    "The next one is slower, because it stops at every village along the river.\n"
    "To make bread, mix flour, water, salt and yeast, let the dough rise overnight, and bake it in a hot oven.\n"
    '{"name": "search", "arguments": {"query": "weather in Lisbon", "limit": 3}}\n'
    "I am sorry, but that file does not exist. Would you like me to look for it in another folder?"
)
PROBE_TOKENS = 128

_ROUNDING, _CPU_ROUNDING, _OTHER_MODEL = 1e-3, 0.1, 0.25
"""Mean gaps in log-probability: of float32, beyond that of a small model in bfloat16, and of what is simply wrong."""

_NOISE_FACTOR = 3
_REMEMBERED_LOADS = 8
_UNCHANGED_LOADS = 3


class WeightCheck:
    """Checks one server, through all its restarts. Arguments are the probe's log-probabilities."""

    def __init__(self, *, on_gpu: bool) -> None:
        self._assumed_noise = _OTHER_MODEL if on_gpu else _CPU_ROUNDING
        self._noise: deque[float] = deque(maxlen=_REMEMBERED_LOADS)
        self._old: Sequence[float] = ()
        self._last: tuple[Sequence[float], Sequence[float]] = (), ()
        self.unchanged_loads = 0
        """How often the learner's answer has changed since the server's did."""

    def set_baseline(self, found: Sequence[float]) -> None:
        """Record what a process that may be new says, before it is given weights."""
        self._old = found

    def fault(self, found: Sequence[float], expected: Sequence[float], *, repeatable: bool = True) -> str | None:
        """What is wrong after a weight sync, if anything. A `repeatable` learner is deterministic."""
        return self._too_far(found, expected) or self._stuck(found, expected, repeatable=repeatable)

    def _stuck(self, found: Sequence[float], expected: Sequence[float], *, repeatable: bool) -> str | None:
        last_found, last_expected = self._last
        self._last = found, expected
        if found != last_found or not repeatable:
            self.unchanged_loads = 0
        elif distance(expected, last_expected) > _ROUNDING:
            self.unchanged_loads += 1
        if self.unchanged_loads < _UNCHANGED_LOADS:
            return None
        return f"{self.unchanged_loads} updates have changed no bit of its log-probabilities, so its update was lost"

    def _too_far(self, found: Sequence[float], expected: Sequence[float]) -> str | None:
        gap, from_old = distance(found, expected), distance(found, self._old)
        tolerance = max(_NOISE_FACTOR * max(self._noise), _ROUNDING) if self._noise else self._assumed_noise
        off = f"its log-probabilities are off by {gap:.2g} on average, where rounding explains {tolerance:.2g}"
        if gap > tolerance and gap > 2 * from_old:
            return f"{off}, so its update was lost"
        if not gap <= max(tolerance, _OTHER_MODEL):  # Or is not a number.
            return f"{off}, so check that it serves the same model and tokenizer"
        if not self._noise or from_old > 2 * gap:
            self._noise.append(gap)
            self._old = expected
        return None


def distance(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))

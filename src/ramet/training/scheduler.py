"""Decides when prompts may start, and which finished groups make up a step. It does no I/O and reads no clock.

With a staleness bound s, a group that starts at weight version v must be trained at version v + s or before. Two rules
ensure that without wasting a group. No more groups start than the steps within that bound can take. And a step takes
the oldest finished groups, but only if all that it leaves behind can still be trained in time; otherwise it waits. So
every prompt is trained however slow it is, and the trained mix is the drawn one.

The exception is a straggler: a group that is due, and has run far longer than the p90 of its environment's groups. It
is started afresh for a later step, once.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass

from ramet.training.settings import GrpoSettings

_REMEMBERED_DURATIONS = 100


@dataclass(slots=True)
class _Slot:
    env: str
    version: int
    started: float
    restarted: bool = False
    running: bool = True


@dataclass(frozen=True, slots=True)
class Selection:
    """The ids of the groups that a step takes."""

    members: list[str]
    replaced: list[str]
    """Those that dynamic sampling has put aside since the step before."""
    surplus: list[str]
    """Finished, but with no step left that could take them."""
    restarts: list[str]


class StepScheduler:
    def __init__(self, settings: GrpoSettings) -> None:
        self.version = 0
        self._settings = settings
        self._size = settings.num_prompts_per_step
        self._staleness = settings.max_trajectory_age_steps
        self._slots: dict[str, _Slot] = {}
        """Oldest first."""
        self._replaced: list[str] = []
        self._learning = False
        self._durations: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED_DURATIONS))

    @property
    def empty(self) -> bool:
        return not self._slots and not self._replaced

    @property
    def ready(self) -> list[str]:
        return [key for key, slot in self._slots.items() if not slot.running]

    def room(self) -> int:
        """How many prompts may start now."""
        steps = min(self._staleness + 1, self._settings.max_num_steps - self.version) - self._learning
        free = steps * self._size - len(self._slots)
        if free <= 0 or self._has_tried_enough():
            return 0
        if self._staleness:
            return free
        # In whole rounds, so that timing does not decide which prompts are drawn.
        return self._settings.prompts_per_round if len(self.ready) == len(self._slots) else 0

    def start(self, key: str, env: str, now: float) -> None:
        self._slots[key] = _Slot(env, self.version, now)

    def finish(self, key: str, now: float, *, usable: bool) -> None:
        slot = self._slots[key]
        slot.running = False
        self._durations[slot.env].append(now - slot.started)
        if self._settings.use_dynamic_sampling and not usable:
            del self._slots[key]
            self._replaced.append(key)

    def take(self, now: float, *, exhausted: bool) -> Selection | None:
        """The next step, if it can be made now. `exhausted` says that there are no more prompts to start."""
        ready = self.ready
        members = ready[: self._size]
        short = len(members) < self._size
        if len(ready) < len(self._slots) and (short or not self._staleness):
            return None
        if short and not exhausted and not self._has_tried_enough():
            return None
        taken = set(members)
        left = {key: slot for key, slot in self._slots.items() if key not in taken}
        surplus = [] if self._staleness else list(left)
        restarts = [key for key, slot in left.items() if now >= self._straggler_at(slot)]
        staying = {key: slot for key, slot in left.items() if key not in restarts} if self._staleness else {}
        if any(self._steps_left(slot) <= place // self._size for place, slot in enumerate(staying.values())):
            return None
        step = Selection(members, self._replaced, surplus, restarts)
        self._slots = staying | {key: _Slot(left[key].env, self.version, now, restarted=True) for key in restarts}
        self._replaced = []
        self._learning = True
        return step

    def advance(self) -> None:
        """The step that was taken has been trained, and the sampler has its weights."""
        self.version += 1
        self._learning = False

    def next_change(self, now: float) -> float | None:
        """When a group next becomes a straggler."""
        return min((at for at in map(self._straggler_at, self._slots.values()) if now < at < math.inf), default=None)

    def _steps_left(self, slot: _Slot) -> int:
        """How many steps after the next one could still train the group."""
        return slot.version + self._staleness - self.version

    def _straggler_at(self, slot: _Slot) -> float:
        factor = self._settings.straggler_factor
        durations = self._durations[slot.env]
        if not (self._staleness and slot.running and factor and durations) or slot.restarted or self._steps_left(slot):
            return math.inf
        return slot.started + factor * sorted(durations)[len(durations) * 9 // 10]

    def _has_tried_enough(self) -> bool:
        """Whether dynamic sampling has reached its limit for the next step."""
        tried = len(self._replaced) + (0 if self._staleness else len(self._slots))
        return tried >= self._settings.dynamic_sampling_max_gen_batches * self._settings.prompts_per_round

"""What the loop tells whoever shows its progress."""

from collections.abc import Sequence
from typing import Protocol

from ramet.records import Metrics, PromptGroupRecord


class Observer(Protocol):
    def started(self, step: int, total_steps: int) -> None:
        """Training starts, with `step` steps done before."""

    def working(self, activity: str) -> None: ...

    def progressed(self, activity: str, done: int, total: int) -> None: ...

    def stepped(self, step: int, metrics: Metrics, records: Sequence[PromptGroupRecord]) -> None: ...

    def validated(self, step: int, metrics: Metrics, records: Sequence[PromptGroupRecord]) -> None: ...

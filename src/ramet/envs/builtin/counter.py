"""An example of tools with state: bring a counter from `initial_count` to `expected_count`."""

import re

from ramet.envs.base import Environment, Episode, tool
from ramet.errors import BadInput
from ramet.records import Row


class Counter(Environment):
    def check_row(self, row: Row) -> None:
        for name in ("initial_count", "expected_count"):
            _count(row, name)

    async def start(self, episode: Episode) -> None:
        episode.state["count"] = _count(episode.row, "initial_count")

    @tool
    async def increment_counter(self, count: int, episode: Episode) -> dict[str, bool]:
        """Add to the counter.

        Args:
            count: How much to add.
        """
        episode.state["count"] += count
        return {"success": True}

    @tool
    async def get_counter_value(self, episode: Episode) -> dict[str, int]:
        """Read the counter."""
        return {"count": episode.state["count"]}

    async def score(self, episode: Episode) -> float:
        return float(episode.state["count"] == _count(episode.row, "expected_count"))


def _count(row: Row, name: str) -> int:
    """A column with gaps holds its whole numbers as floats."""
    whole = re.fullmatch(r"\s*([-+]?\d+)(?:\.0*)?\s*", str(row.get(name)))
    if not whole:
        raise BadInput(f"{name} should be a whole number, not {row.get(name)!r:.60}")
    return int(whole[1])

"""An example of tools with state: bring a counter from `initial_count` to `expected_count`."""

from ramet.envs.base import Environment, Episode, tool
from ramet.records import Row


class Counter(Environment):
    def check_row(self, row: Row) -> None:
        int(row["initial_count"]), int(row["expected_count"])

    async def start(self, episode: Episode) -> None:
        episode.state["count"] = int(episode.row["initial_count"])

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
        return float(episode.state["count"] == int(episode.row["expected_count"]))

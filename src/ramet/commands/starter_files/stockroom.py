"""A stockroom. Only its tool knows how many boxes are on a shelf, so the model has to look it up."""

import re
from typing import Any

import ramet

# A model this small makes no first call without seeing one. All rollouts share these tokens, so they cost little.
CALL = {"id": "1", "type": "function", "function": {"name": "count", "arguments": '{"shelf": 41}'}}
EXAMPLE: list[dict[str, Any]] = [
    {"role": "user", "content": "Count the boxes on shelf 41."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "52"},
    {"role": "assistant", "content": "We have 52."},
]


class Stockroom(ramet.Environment):
    def check_row(self, row: dict[str, Any]) -> None:
        if not {"shelf", "boxes"} <= row.keys():
            raise ValueError("a row needs a shelf and its number of boxes")

    async def start(self, episode: ramet.Episode) -> None:
        episode.messages[:0] = EXAMPLE
        episode.state["counted"] = False

    @ramet.tool
    def count(self, shelf: int, episode: ramet.Episode) -> int:
        """Count the boxes on a shelf."""
        if shelf != episode.row["shelf"]:
            raise LookupError(f"there is no shelf {shelf}")  # The model reads this, and may try again.
        episode.state["counted"] = True
        return int(episode.row["boxes"])

    def score(self, episode: ramet.Episode) -> dict[str, float]:
        """The call alone earns a part, so that rollouts differ before any of them is wholly right."""
        numbers = re.findall(r"\d+", episode.answer)
        right = episode.end_reason == "completed" and numbers == [str(episode.row["boxes"])]
        return {"counted": 0.3 * episode.state["counted"], "answered": 0.7 * right}

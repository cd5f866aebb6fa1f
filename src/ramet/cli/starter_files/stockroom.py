"""A stockroom. Only its tool knows how much there is of an item, so the model has to look it up."""

import json
import re
from typing import Any

import ramet


def example(question: str, item: str, stock: int) -> list[dict[str, Any]]:
    call = {"id": item, "type": "function", "function": {"name": "count", "arguments": json.dumps({"item": item})}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": item, "content": str(stock)},
        {"role": "assistant", "content": f"We have {stock}."},
    ]


# A model this small makes no first call without seeing some. All rollouts share these tokens, so they cost little.
EXAMPLES = [
    *example("How many nails are in stock?", "nails", 52),
    *example("Count the keys for me.", "keys", 17),
]


class Stockroom(ramet.Environment):
    def check_row(self, row: dict[str, Any]) -> None:
        if not {"item", "stock"} <= row.keys():
            raise ValueError("a row needs an item and its stock")

    async def start(self, episode: ramet.Episode) -> None:
        episode.messages[:0] = EXAMPLES
        episode.state["counted"] = False

    @ramet.tool
    def count(self, item: str, episode: ramet.Episode) -> int:
        """Count an item."""
        if item != episode.row["item"]:
            raise LookupError(f"there is no {item}")  # The model reads this, and may try again.
        episode.state["counted"] = True
        return int(episode.row["stock"])

    def score(self, episode: ramet.Episode) -> dict[str, float]:
        """The call alone earns a part, so that rollouts differ before any of them is wholly right."""
        numbers = re.findall(r"\d+", episode.answer)
        right = episode.end_reason == "completed" and numbers == [str(episode.row["stock"])]
        return {"counted": 0.3 * episode.state["counted"], "answered": 0.7 * right}

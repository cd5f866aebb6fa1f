"""A tool, which the library serves over MCP: look up how many of an item there are."""

import re
import zlib

import verifiers.v1 as vf

__all__ = ["Warehouse"]

ITEMS = [
    "bolts",
    "brushes",
    "chains",
    "clamps",
    "hinges",
    "hooks",
    "ladders",
    "nails",
    "pipes",
    "ropes",
    "screws",
    "valves",
]


def in_stock(item: str) -> int:
    return zlib.crc32(item.encode()) % 900 + 100


class Shelves(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    async def stock(self, item: str) -> str:
        """How many of an item there are."""
        return str(in_stock(item))


class ItemData(vf.TaskData):
    item: str


class ItemTask(vf.Task[ItemData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply) == [str(in_stock(self.data.item))])


class Warehouse(vf.Taskset[ItemTask]):
    @classmethod
    def toolsets(cls, config):
        return [Shelves(vf.SharedToolsetConfig())]

    def load(self):
        return [ItemTask(ItemData(prompt=f"How many {item} are there?", item=item), self.config.task) for item in ITEMS]


if __name__ == "__main__":
    Shelves.run()

"""What the agents share: a tool, the type of their answer, and the reward."""

from pydantic import BaseModel

STOCK = {"bolts": 12, "hinges": 7, "nails": 40, "screws": 25}


class Stock(BaseModel):
    count: int


def look_up(item: str) -> str:
    """Say how many of an item are in stock.

    Args:
        item: The item's name.
    """
    return str(STOCK.get(item, 0))


def correct(answer: str, row: dict) -> float:
    return float(answer == look_up(row["item"]))

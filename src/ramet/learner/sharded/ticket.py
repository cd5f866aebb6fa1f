"""How a rank finds its run, and proves that it belongs to it."""

import json
import struct
from dataclasses import asdict, dataclass
from typing import Self

TICKET_VARIABLE = "RAMET_RANK_TICKET"
GREETING = struct.Struct("!32sI")
"""The token and the rank, which are all that is read from a connection before it is trusted."""


@dataclass(frozen=True, slots=True)
class Ticket:
    """`gpu` counts among those that its process sees."""

    host: str
    port: int
    token: str
    rank: int = 0
    gpu: int = 0

    def written(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def read(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))

"""A reception desk. Only its directories know a person's room and phone, so the model has to ask the right one."""

import json
import re
from typing import Any

import ramet


def example(question: str, tool: str, person: str, result: str, answer: str) -> list[dict[str, Any]]:
    call = {"id": tool, "type": "function", "function": {"name": tool, "arguments": json.dumps({"person": person})}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": tool, "content": result},
        {"role": "assistant", "content": answer},
    ]


# A model this small makes no first call without seeing some. All rollouts share these tokens, so they cost little.
EXAMPLES = [
    *example("Which room is Tom in?", "find_room", "Tom", "412", "Tom is in room 412."),
    *example("What is the phone number of Priya?", "find_phone", "Priya", "7305", "Call Priya on 7305."),
]


class Reception(ramet.Environment):
    async def start(self, episode: ramet.Episode) -> None:
        episode.messages[:0] = EXAMPLES
        episode.state["looked_up"] = set()

    @ramet.tool
    async def find_room(self, person: str, episode: ramet.Episode) -> int:
        """Look up a person's room."""
        return self._look_up("room", person, episode)

    @ramet.tool
    async def find_phone(self, person: str, episode: ramet.Episode) -> int:
        """Look up a person's phone number."""
        return self._look_up("phone", person, episode)

    def score(self, episode: ramet.Episode) -> dict[str, float]:
        wanted = episode.row["wanted"]
        right = episode.end_reason == "completed" and re.findall(r"\d+", episode.answer) == [str(episode.row[wanted])]
        return {"looked_up": 0.3 * (wanted in episode.state["looked_up"]), "answered": 0.7 * right}

    def _look_up(self, field: str, person: str, episode: ramet.Episode) -> int:
        if person != episode.row["name"]:
            raise LookupError(f"nobody is called {person}")
        episode.state["looked_up"].add(field)
        return int(episode.row[field])

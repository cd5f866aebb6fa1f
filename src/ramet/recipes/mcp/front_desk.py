"""Grades an episode by its messages alone: the right call, and then the number that the server gave."""

import json
import re

import ramet
from ramet.recipes.tools.reception import EXAMPLES


class FrontDesk(ramet.Environment):
    async def start(self, episode: ramet.Episode) -> None:
        episode.messages[:0] = EXAMPLES

    def score(self, episode: ramet.Episode) -> dict[str, float]:
        played = episode.messages[len(EXAMPLES) :]
        wanted = {"name": f"find_{episode.row['wanted']}", "arguments": json.dumps({"person": episode.row["name"]})}
        calls = [call for message in played for call in message.get("tool_calls", ())]
        right_calls = [call["id"] for call in calls if call["function"] == wanted]
        found = [each["content"] for each in played if each.get("tool_call_id") in right_calls]
        answered = bool(found) and episode.end_reason == "completed" and re.findall(r"\d+", episode.answer) == found[:1]
        return {"looked_up": 0.5 * bool(found), "answered": 0.5 * answered}

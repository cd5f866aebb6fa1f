"""One turn: spell a word backwards."""

from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["Spelling"]

WORDS = [
    "drawer",
    "level",
    "parts",
    "stop",
    "time",
    "wolf",
    "keep",
    "live",
    "loop",
    "mood",
    "nuts",
    "pool",
    "raw",
    "star",
    "tops",
    "war",
]


class WordData(vf.TaskData):
    word: str


class WordTask(vf.Task[WordData]):
    @vf.reward(weight=1.0)
    async def likeness(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply.lower(), self.data.word[::-1]).ratio()

    @vf.metric
    async def letters(self, trace: vf.Trace) -> float:
        return len(trace.last_reply)


class Spelling(vf.Taskset[WordTask]):
    def load(self):
        for word in WORDS:
            data = WordData(system_prompt="Answer with one word.", prompt=f"Spell backwards: {word}", word=word)
            yield WordTask(data, self.config.task)

"""One turn: write some words in the opposite order."""

import random
from difflib import SequenceMatcher

import verifiers as vf
from datasets import Dataset

WORDS = [
    "apple",
    "bread",
    "cloud",
    "door",
    "eagle",
    "field",
    "glass",
    "horse",
    "island",
    "key",
    "lamp",
    "moon",
    "night",
    "ocean",
    "paper",
    "river",
    "stone",
    "tree",
]


def likeness(completion, answer) -> float:
    return SequenceMatcher(None, (completion[-1]["content"] or "").lower().split(), answer.split()).ratio()


def load_environment(words: int = 2, num_train: int = 200, num_eval: int = 32) -> vf.Environment:
    draw = random.Random(0)
    texts: dict[str, str] = {}
    for _ in range(10 * (num_train + num_eval)):
        chosen = draw.sample(WORDS, words)
        texts[" ".join(chosen)] = " ".join(reversed(chosen))
    rows = [{"question": f"Write these words in reverse order: {text}", "answer": texts[text]} for text in texts]
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(rows[num_eval : num_eval + num_train]),
        eval_dataset=Dataset.from_list(rows[:num_eval]),
        rubric=vf.Rubric(funcs=[likeness]),
    )

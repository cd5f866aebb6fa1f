"""Several turns: each brings new words, and the model answers with all of them so far, sorted."""

import random
import re
from difflib import SequenceMatcher

import verifiers as vf
from datasets import Dataset

WORDS = [
    "ant",
    "bee",
    "cat",
    "dog",
    "elk",
    "fox",
    "goat",
    "hen",
    "ibis",
    "jay",
    "koala",
    "lion",
    "mole",
    "newt",
    "owl",
    "pig",
    "quail",
    "rat",
    "seal",
    "toad",
    "wolf",
    "yak",
]


class SortingEnv(vf.MultiTurnEnv):
    @vf.stop
    async def all_words_given(self, state) -> bool:
        return len(state["trajectory"]) >= len(state["info"]["batches"])

    async def env_response(self, messages, state, **_):
        words = ", ".join(state["info"]["batches"][len(state["trajectory"])])
        return [vf.UserMessage(content=f"Add {words}, and sort the whole list again.")]


def sortedness(completion, info) -> float:
    """The mean over all turns, so one that was never reached counts as 0."""
    replies = [message["content"] or "" for message in completion if message["role"] == "assistant"]
    total, given = 0.0, []
    for reply, batch in zip(replies, info["batches"], strict=False):
        given = sorted(given + batch)
        total += SequenceMatcher(None, re.findall("[a-z]+", reply.lower()), given).ratio() ** 2
    return total / len(info["batches"])


def _rows(count: int, turns: int, seed: int) -> Dataset:
    draw, rows = random.Random(seed), []
    for _ in range(count):
        words = draw.sample(WORDS, 2 * turns)
        batches = [words[start : start + 2] for start in range(0, len(words), 2)]
        question = f"Sort from A to Z, and write only the list: {', '.join(batches[0])}"
        rows.append({"question": question, "answer": "", "info": {"batches": batches}})
    return Dataset.from_list(rows)


def load_environment(turns: int = 3, num_train: int = 200, num_eval: int = 32) -> vf.Environment:
    return SortingEnv(
        dataset=_rows(num_train, turns, seed=0),
        eval_dataset=_rows(num_eval, turns, seed=1),
        rubric=vf.Rubric(funcs=[sortedness]),
    )

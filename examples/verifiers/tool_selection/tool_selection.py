"""One turn: call the tools that are named, each once, and no others."""

import random

import verifiers as vf
from datasets import Dataset


def bell() -> str:
    """Ring the bell."""
    return "rung"


def door() -> str:
    """Open the door."""
    return "opened"


def fan() -> str:
    """Start the fan."""
    return "started"


def lamp() -> str:
    """Light the lamp."""
    return "lit"


TOOLS = [bell, door, fan, lamp]


def overlap(completion, info) -> float:
    """A call that is missing costs as much as one too many."""
    called = [call["name"] for message in completion for call in message.get("tool_calls") or ()]
    right = len(set(called) & set(info["wanted"]))
    return right / (len(called) + len(info["wanted"]) - right)


def _rows(count: int, seed: int) -> Dataset:
    draw = random.Random(seed)
    choices = [[tool.__name__ for tool in draw.sample(TOOLS, draw.randint(1, 3))] for _ in range(count)]
    return Dataset.from_list(
        [
            {"question": f"Call these tools: {', '.join(names)}", "answer": "", "info": {"wanted": names}}
            for names in choices
        ]
    )


def load_environment(num_train: int = 200, num_eval: int = 32) -> vf.Environment:
    return vf.ToolEnv(
        dataset=_rows(num_train, seed=0),
        eval_dataset=_rows(num_eval, seed=1),
        tools=list(TOOLS),
        max_turns=1,
        rubric=vf.Rubric(funcs=[overlap]),
    )

"""A rubric that scores a whole group: a judge compares each poem with its neighbour, in both orders.

Ramet's own `judges` do this for any environment, with more care. This shows how a rubric can.
"""

import asyncio
import html
import os
import re

import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI

SUBJECTS = [
    "rain",
    "snow",
    "harbours",
    "trains",
    "autumn",
    "bread",
    "kites",
    "rivers",
    "owls",
    "lanterns",
    "bridges",
    "orchards",
]
QUESTION = """Two writers were given this task: {task}

<poem_a>{a}</poem_a>

<poem_b>{b}</poem_b>

Which poem is {quality}? End your reply with A or B."""


async def prefers_first(client: AsyncOpenAI, model: str, **fields: str) -> bool:
    question = QUESTION.format(**{name: html.escape(text, quote=False) for name, text in fields.items()})
    messages = [{"role": "user", "content": question}]
    reply = await client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=64)
    if not (verdicts := re.findall(r"\b[AB]\b", reply.choices[0].message.content or "")):
        raise ValueError("the judge gave no verdict")  # So the group is not scored, where a tie would be trained on.
    return verdicts[-1] == "A"


def judged_by(judge_for, quality: str) -> vf.Environment:
    """`judge_for(state)` gives a client and its model's name."""

    async def wins(prompts, completions, states) -> list[float]:
        """Of a poem's two comparisons, the share that it won."""
        if len(completions) % 2:
            raise ValueError("poems are compared in pairs, so a group needs an even size")
        client, model = judge_for(states[0])
        poems = ["".join(message["content"] or "" for message in completion) for completion in completions]
        task = prompts[0][-1]["content"]
        first_won = await asyncio.gather(
            *(
                prefers_first(client, model, task=task, a=a, b=poems[n ^ 1], quality=quality)
                for n, a in enumerate(poems)
            )
        )
        return [(won + 1 - first_won[n ^ 1]) / 2 for n, won in enumerate(first_won)]

    rows = [{"question": f"Write two lines of verse about {subject}.", "answer": ""} for subject in SUBJECTS]
    return vf.SingleTurnEnv(dataset=Dataset.from_list(rows), rubric=vf.Rubric(funcs=[wins]))


def load_environment(base_url: str, model: str, quality: str = "more cheerful") -> vf.Environment:
    client = AsyncOpenAI(base_url=base_url, api_key=os.environ.get("JUDGE_API_KEY", "none"))
    return judged_by(lambda _: (client, model), quality)

"""From prompts to verdicts: concurrent, bounded, tried again, and counted.

A call ends as a verdict or as the reason why it has none. Only a fault that every call would meet is raised.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ramet.engines.base import ChatModel, LabelProbabilities
from ramet.errors import BadInput, EpisodeOver, NotScored, is_outage
from ramet.judges.prompts import LETTERS
from ramet.judges.settings import ModelJudgeSettings
from ramet.judges.verdicts import Scale, Verdict
from ramet.records import Prompt, Sampling
from ramet.runtime.coroutines import all_of
from ramet.runtime.seeds import seed_of

VerdictOrError: TypeAlias = Verdict | Exception


@dataclass(frozen=True, slots=True)
class Question:
    prompt: Prompt
    pass_number: int


class _Malformed(NotScored):
    pass


class JudgeClient:
    def __init__(self, settings: ModelJudgeSettings, model: ChatModel, scale: Scale, seed: int) -> None:
        self._settings = settings
        self._model = model
        self._scale = scale
        self._seed = seed
        self._slots = asyncio.Semaphore(settings.max_concurrency)

    async def ask(self, questions: Sequence[Question], counts: Counter[str]) -> list[VerdictOrError]:
        outcomes: dict[int, VerdictOrError] = {}
        pending = list(range(len(questions)))
        for attempt in range(1 + self._settings.max_retries):
            if any(_is_outage(outcomes.get(index)) for index in pending):
                await asyncio.sleep(self._settings.retry_wait_s * 2 ** (attempt - 1))
            found = await self._try([questions[index] for index in pending], attempt, counts)
            outcomes |= zip(pending, found, strict=True)
            counts["num_calls"] += len(found)
            counts["num_malformed"] += sum(isinstance(outcome, _Malformed) for outcome in found)
            pending = [i for i in pending if isinstance(outcomes[i], _Malformed) or _is_outage(outcomes[i])]
            if not pending:
                break
        return [outcomes[index] for index in range(len(questions))]

    async def _try(self, questions: Sequence[Question], attempt: int, counts: Counter[str]) -> list[VerdictOrError]:
        if self._settings.verdict == "text":
            return await all_of(self._read(question, attempt, counts) for question in questions)
        async with self._slots:
            found = await self._model.label_probabilities([question.prompt for question in questions], LETTERS)
        return [self._from_labels(each, counts) if isinstance(each, LabelProbabilities) else each for each in found]

    async def _read(self, question: Question, attempt: int, counts: Counter[str]) -> VerdictOrError:
        settings = self._settings
        # A greedy judge would only repeat what was malformed.
        sampling = Sampling(settings.temperature or (0.6 if attempt else 0), settings.top_p)
        # The seed follows the text, so the same answers get the same verdicts wherever they are judged.
        seed = seed_of(self._seed, question.prompt.messages, question.pass_number, attempt)
        try:
            async with self._slots:
                reply = await self._model.open(ordered=False).reply(question.prompt, sampling, seed)
        except (NotScored, EpisodeOver, BadInput) as error:
            return error
        counts.update(num_prompt_tokens=reply.turn.num_prompt, num_generated_tokens=reply.turn.num_sampled)
        if reply.turn.finish_reason == "length":
            return _Malformed(f"its verdict was cut off after {reply.turn.num_sampled} tokens (max_new_tokens)")
        text = reply.message["content"]
        return self._scale.read(text) or _Malformed(f"it gave no verdict, and said {text[-200:]!r}")

    def _from_labels(self, labels: LabelProbabilities, counts: Counter[str]) -> VerdictOrError:
        counts["num_prompt_tokens"] += labels.num_prompt
        first, second = labels.probabilities
        if not first + second > 0:
            return _Malformed("neither A nor B is among its likeliest first tokens")
        return self._scale.of_preference((first - second) / (first + second))


def _is_outage(outcome: VerdictOrError | None) -> bool:
    return isinstance(outcome, Exception) and is_outage(outcome)

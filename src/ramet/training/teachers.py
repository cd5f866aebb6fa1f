"""Has each environment's teacher score a step's rollouts, all in one call, so that it can share their prefixes.

Nothing is trained without its teacher. While one is down the step waits, and if that lasts, the run saves and stops
with the step's prompts still open.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ramet.engines.base import ChatModel
from ramet.envs.route_settings import TeacherSettings
from ramet.errors import BadInput, OutOfContext, RequestFailed, RunError, Unreachable
from ramet.records import Completion, Prompt, PromptGroupRecord, Row, Sample, TeacherScores, Turn
from ramet.redaction import masked
from ramet.rollout.retries import Retries
from ramet.training.observer import Observer

logger = logging.getLogger(__name__)


class TeacherModel(Protocol):
    vocabulary: int
    """How many ids it can score. A student whose head is padded further may sample others."""

    async def score(
        self, samples: Sequence[Sample], temperature: float, top_k: int | None, on_progress: Callable[[int], None]
    ) -> list[TeacherScores]:
        """`on_progress` is told how many of the samples are done."""


@dataclass(frozen=True, slots=True)
class Teacher:
    """One environment's. Several may share a `model`."""

    settings: TeacherSettings
    model: TeacherModel
    context_length: int
    student: ChatModel
    """It writes the teacher's prompts too."""

    def turns(self, completion: Completion, row: Row) -> tuple[Turn, ...]:
        """The sampled tokens, after the prompts that the teacher reads."""
        turns = completion.turns
        if self.settings.system_prompt is not None:
            text = masked(self.settings.system_prompt_for(row))
            client = self.student.open(ordered=False)
            calls = zip(completion.prompts, completion.replies, strict=True)
            turns = tuple(client.given(_told(prompt, text), each.message, each.turn).turn for prompt, each in calls)
        highest = max(max(turn.token_ids, default=0) for turn in turns)
        if highest >= self.model.vocabulary:
            raise BadInput(f"it has the token id {highest}, which is beyond the teacher's vocabulary")
        length = max(turn.num_prompt + turn.num_sampled for turn in turns)
        if length > self.context_length:
            raise OutOfContext(f"it has {length} tokens, and the teacher's context holds {self.context_length}")
        return turns


def _told(prompt: Prompt | None, text: str) -> Prompt:
    if prompt is None:
        raise BadInput("the teacher's system_prompt needs a prompt that is made of messages")
    first, *rest = prompt.messages
    if first["role"] == "system":
        return replace(prompt, messages=(first | {"content": f"{text}\n\n{first['content']}"}, *rest))
    return replace(prompt, messages=({"role": "system", "content": text}, *prompt.messages))


@dataclass
class Teachers:
    by_environment: Mapping[str, Teacher]
    retries: Retries
    observer: Observer

    async def score(self, records: Sequence[PromptGroupRecord], temperature: float) -> list[PromptGroupRecord]:
        """The records, with the teacher's scores on each usable rollout of an environment that has one."""
        completions = [list(record.completions) for record in records]
        calls: defaultdict[tuple[TeacherModel, int | None], dict[tuple[int, int], Sample]] = defaultdict(dict)
        for number, record in enumerate(records):
            teacher = self.by_environment.get(record.task.env)
            if teacher is None:
                continue
            for index, completion in record.usable.items():
                try:
                    sample = Sample(teacher.turns(completion, record.task.row), reward=0.0)
                    calls[teacher.model, teacher.settings.top_k][number, index] = sample
                except (BadInput, OutOfContext) as error:
                    completions[number][index] = completion.unscored(f"the teacher cannot read it: {error}")

        for (model, top_k), samples in calls.items():
            found = await self._ask(model, list(samples.values()), temperature, top_k)
            for (number, index), scores in zip(samples, found, strict=True):
                task = records[number].task
                if not np.isfinite(scores.logprobs).all():
                    raise RunError(
                        f"{task.place}: the teacher of {task.env!r} gave log-probabilities that are not finite"
                    )
                settings = self.by_environment[task.env].settings
                scores = replace(scores, weight=settings.weight, forward_share=settings.forward_share)
                completions[number][index] = replace(completions[number][index], teacher=scores)
        return [replace(record, completions=tuple(own)) for record, own in zip(records, completions, strict=True)]

    async def _ask(
        self, model: TeacherModel, samples: list[Sample], temperature: float, top_k: int | None
    ) -> list[TeacherScores]:
        def on_progress(done: int) -> None:
            self.observer.progressed("scoring by the teacher", done, len(samples))

        limit = self.retries.settings.max_outage_s
        down_since = None
        failures = 0
        while True:
            try:
                return await model.score(samples, temperature, top_k, on_progress)
            except Unreachable as error:
                if down_since is None:
                    down_since = time.monotonic()
                    logger.warning("Paused by an outage: %s. No row is used up. Waiting for up to %g s.", error, limit)
                elif time.monotonic() - down_since >= limit:
                    raise RunError(
                        f"a teacher's outage has lasted longer than {limit:g} s (rollout_failure.max_outage_s): "
                        f"{error}. Once that is fixed, the same command goes on with the prompts that were waiting"
                    ) from error
            except RequestFailed as error:
                raise RunError(str(error)) from error
            self.observer.working("paused by a teacher's outage")
            await self.retries.back_off(failures)
            failures += 1

"""One training step: collect groups, update the weights on them, and sync the weights to the sampler.

Both `ramet train` and `ramet check` take their steps here.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ramet.engines.base import Engine, Request
from ramet.learner.base import Learner
from ramet.learner.settings import LossSettings
from ramet.records import Metrics, Outcome, Sample
from ramet.runtime.coroutines import all_of
from ramet.training.batch import Batch, BatchGroup, admit
from ramet.training.collector import Collector
from ramet.training.observer import Observer
from ramet.training.teachers import Teachers

_PROBE_PERIOD_STEPS = 10
_PROBE_PROMPTS = 4
_PROBE_TOKENS = 32


@dataclass(slots=True)
class Step:
    groups: list[BatchGroup]
    metrics: Metrics
    started: float
    engine_busy_before: float
    reached_learner: bool = False
    """Until then, a failure leaves the weights as they were."""
    learned: bool = False
    """True once the learner has updated its weights, even if the weight sync then failed."""


async def sync_weights(engine: Engine, version: int) -> None:
    """Give the sampler the learner's weights as they are, and an empty cache."""
    async with engine.updating(version):
        pass


@dataclass
class StepRunner:
    """`collect` may be cancelled at any time. `learn` must run to its end, as it changes the weights."""

    collector: Collector[Any]
    engine: Engine
    learner: Learner
    loss: LossSettings
    observer: Observer
    teachers: Teachers | None = None
    _unmeasured_steps: int = 0

    async def collect(self) -> Step:
        started = time.perf_counter()
        busy = self.engine.busy_seconds
        groups, metrics = await self.collector.collect()
        if self.teachers:
            collected = time.perf_counter()
            groups = await self._with_teacher_scores(self.teachers, groups)
            metrics["timing/teacher"] = time.perf_counter() - collected
        if self._unmeasured_steps + 1 >= _PROBE_PERIOD_STEPS:
            self._unmeasured_steps = 0
            metrics |= await self._measure_mismatch(groups)
        return Step(groups, metrics, started, busy)

    async def learn(self, step: Step, number: int) -> None:
        collected = time.perf_counter()
        self.observer.working("learning")
        try:
            async with self.engine.updating(number):
                batch = Batch(step.groups, self.collector.settings, self.loss)
                step.reached_learner = True
                step.metrics = await batch.train(self.learner, number) | step.metrics
                step.learned = True
            self.collector.advance()
        finally:
            step.metrics["timing/rollouts"] = collected - step.started - (step.metrics.get("timing/teacher") or 0)
            step.metrics["timing/learning"] = time.perf_counter() - collected
            step.metrics["timing/sampling"] = self.engine.busy_seconds - step.engine_busy_before
        unmeasured = step.metrics["max_trajectory_age"] and (step.metrics["num_on_policy_tokens"] or 0) < _PROBE_TOKENS
        self._unmeasured_steps = self._unmeasured_steps + 1 if unmeasured else 0

    async def _with_teacher_scores(self, teachers: Teachers, groups: Sequence[BatchGroup]) -> list[BatchGroup]:
        """Groups are admitted again, as they may have lost a rollout that the teacher cannot read."""
        records = [group.record for group in groups if group.outcome is Outcome.TRAINED]
        scored = iter(await teachers.score(records, self.collector.sampling.temperature))
        settings = self.collector.settings
        return [admit(next(scored), settings) if group.outcome is Outcome.TRAINED else group for group in groups]

    async def _measure_mismatch(self, groups: Sequence[BatchGroup]) -> Metrics:
        """The mismatch between sampler and learner shows only in on-policy tokens, and a stale batch has hardly any.

        So some are sampled for the purpose, on the step's prompts, and never trained on.
        """
        sampled = [group.record for group in groups if group.record.objective != "sft"]
        rollouts = [each for record in sampled for each in record.completions if each.turns]
        first_turns = sorted((each.turns[0] for each in rollouts), key=lambda turn: -turn.num_sampled)
        # No longer than the reply that the prompt has had, which is known to fit the context.
        requests = [
            Request(turn.prompt_ids, min(turn.num_sampled, _PROBE_TOKENS), self.collector.sampling, seed)
            for seed, turn in enumerate(first_turns[:_PROBE_PROMPTS])
        ]
        if not requests:
            return {}
        turns = await all_of(map(self.engine.generate, requests))
        samples = await self.learner.measure([Sample((turn,), reward=0.0) for turn in turns])
        gaps = np.concatenate([np.array(sample.prev_logprobs) - sample.logprobs for sample in samples])
        return {"on_policy_mult_prob_error": float(np.exp(np.abs(gaps)).mean()), "num_on_policy_tokens": len(gaps)}

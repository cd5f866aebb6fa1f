"""The learner of a run that has the whole policy in its own process."""

from pathlib import Path

from ramet.learner.memory import Activations
from ramet.learner.passes import Objective
from ramet.learner.settings import LearnerSettings
from ramet.learner.updates import TreeLearner
from ramet.learner.worker import Worker
from ramet.model.companions import Companions
from ramet.model.policy import Policy


class LocalLearner(TreeLearner):
    def __init__(
        self,
        policy: Policy,
        companions: Companions,
        settings: LearnerSettings,
        objective: Objective,
        total_steps: int,
        activations: Activations | None = None,
    ) -> None:
        self._worker = Worker(policy, companions, settings, objective, total_steps, activations)
        super().__init__(self._worker, settings, objective.loss, total_steps)

    def restore(self, folder: Path) -> None:
        self._worker.restore(folder)

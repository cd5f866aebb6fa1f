"""What the built-in graders share."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any, ClassVar

from ramet.envs.base import Episode
from ramet.envs.builtin.settings import GraderSettings
from ramet.envs.runner import Runner
from ramet.errors import ConfigError
from ramet.records import Score
from ramet.runtime.processes.pool import TimedOut, WorkerPool


class KillableGrader(Runner):
    """Grades in worker processes. A grader times out only on an absurd answer, which therefore gets 0."""

    grader: ClassVar[str]
    """A function in this package, as `module:name`, that returns a `Score`."""
    packages: ClassVar[tuple[str, ...]] = ()
    """What it imports from the `graders` extra."""

    has_grader_timeout = True

    def __init__(self, settings: GraderSettings) -> None:
        require_packages(*self.packages)
        self.settings = settings
        self._workers = WorkerPool(f"{__package__}.{self.grader}", settings.grader_timeout_s)

    async def score(self, episode: Episode) -> Score:
        return await self.grade(episode.answer, episode.row)

    async def grade(self, *arguments: Any) -> Score:
        try:
            score: Score = await self._workers(*arguments)
        except TimedOut:
            return Score(0.0, metrics={"grader_timeouts": 1}, details={"extracted_answer": None})
        return replace(score, metrics={**score.metrics, "grader_timeouts": 0})

    async def close(self) -> None:
        await self._workers.close()


def require_packages(*names: str) -> None:
    missing = [name for name in names if find_spec(name) is None]
    if missing:
        raise ConfigError(f"needs Ramet's 'graders' extra, for {' and '.join(missing)}")

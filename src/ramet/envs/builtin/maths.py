"""Maths. The last box is graded, and nothing else."""

from dataclasses import replace

from ramet.envs.base import Episode
from ramet.envs.builtin.base import KillableGrader, last_box, required_text
from ramet.envs.builtin.judge import Judge, question_of
from ramet.envs.builtin.settings import MathSettings
from ramet.records import Row, Score


class Maths(KillableGrader):
    grader = "maths_grader:grade"
    packages = ("math_verify",)

    def __init__(self, settings: MathSettings) -> None:
        super().__init__(settings)
        self._judge = Judge(settings.judge) if settings.judge else None

    def check_row(self, row: Row) -> None:
        required_text(row, "expected_answer")

    async def score(self, episode: Episode) -> Score:
        expected, box = required_text(episode.row, "expected_answer"), (last_box(episode.answer) or "").strip()
        score = await self.grade(box, expected) if box else Score(0.0, metrics={"grader_timeouts": 0})
        reward, metrics = score.reward, {**score.metrics, "library_reward": score.reward or 0.0}
        if self._judge is not None and score.details.get("undecided"):
            reward = metrics["judge_accuracy"] = await self._judge.agrees(
                question_of(episode), expected, box, swap=True
            )
        details = {"expected_answer": expected, "extracted_answer": score.details.get("extracted_answer")}
        return replace(score, reward=reward, metrics=metrics, details=details)

    async def close(self) -> None:
        await super().close()
        if self._judge is not None:
            await self._judge.close()

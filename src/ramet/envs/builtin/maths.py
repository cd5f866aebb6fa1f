"""Maths. The last box is graded, and nothing else."""

import re
from dataclasses import replace

from ramet.envs.base import Episode
from ramet.envs.builtin.base import KillableGrader
from ramet.envs.builtin.forms import Form
from ramet.envs.builtin.golds import marked_answer, required_text
from ramet.envs.builtin.judge import AnswerJudge, question_of
from ramet.envs.builtin.markup import last_box
from ramet.envs.builtin.maths_golds import is_broken_formula
from ramet.envs.builtin.settings import MathSettings
from ramet.errors import BadInput
from ramet.records import Row, Score

_CONCLUSION = re.compile(r"\b(?:[Tt]he (?:final )?answer is:?|[Aa]nswer:) *(\S.{0,200})\Z")
_WORD = re.compile(r"(?<![\\\w{])[A-Za-z]{3,}\b")
_MAX_WORDS = 5
# What JSON or Python makes of \frac, \boxed, \times and the like, if the backslash is not doubled.
_LOST_BACKSLASH = re.compile(r"[\a\b\f\v][a-z]+|\t(?:imes|ext|heta|an|frac)\b|\r(?:ight|ho)\b")


class Maths(KillableGrader):
    grader = "maths_grader:grade"
    packages = ("math_verify",)

    def __init__(self, settings: MathSettings) -> None:
        super().__init__(settings)
        self._judge = AnswerJudge(settings.judge) if settings.judge else None

    def check_row(self, row: Row) -> None:
        gold = _gold(row)
        if not gold.strip("$. ") or last_box(f"\\boxed{{{gold}}}") != gold:
            raise BadInput(f"expected_answer is empty or its braces do not match, so no box can hold it: {gold!r:.80}")
        if self._judge is None and len(_WORD.findall(gold)) > _MAX_WORDS:
            raise BadInput(
                f"expected_answer is prose with no final answer after #### or in \\boxed{{}}, which only a `judge` can "
                f"compare with: {gold!r:.80}"
            )

    def check_gold(self, row: Row) -> None:
        """A copy of the gold always earns the reward. This finds golds that no correct reply would spell that way."""
        gold = _gold(row)
        written = str(row["expected_answer"])
        # Trimming the gold takes off such a character at its start.
        lost = _LOST_BACKSLASH.search(written if written.strip() == gold else gold)
        if lost:
            raise BadInput(f"expected_answer has {lost[0]!r}, where a command's backslash was read as an escape")
        if self._judge is None and is_broken_formula(gold):
            raise BadInput(f"expected_answer cannot be parsed as a formula: {gold!r:.80}")

    def forms(self, row: Row) -> list[Form]:
        return [Form.BOX]

    async def score(self, episode: Episode) -> Score:
        expected = _gold(episode.row)
        box = (last_box(episode.answer) or "").strip()
        score = await self.grade(box, expected) if box else Score(0.0, metrics={"grader_timeouts": 0})
        reward = score.reward
        metrics = {**score.metrics, "library_reward": score.reward or 0.0}
        if self._judge is not None and score.details.get("undecided"):
            reward = await self._judge.agrees(question_of(episode), expected, box, swap=True)
            metrics["judge_accuracy"] = reward
        details = {"expected_answer": expected, "extracted_answer": score.details.get("extracted_answer")}
        return replace(score, reward=reward, metrics=metrics, details=details)

    async def close(self) -> None:
        await super().close()
        if self._judge is not None:
            await self._judge.close()


def _gold(row: Row) -> str:
    """If the row holds a worked solution, the gold is its final answer."""
    text = required_text(row, "expected_answer")
    conclusion = _CONCLUSION.search(text)
    return (last_box(text) or marked_answer(text) or (conclusion[1] if conclusion else text)).strip()

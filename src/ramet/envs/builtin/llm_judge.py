"""Free-form answers, which a judge compares with the expected one."""

import re
from dataclasses import replace

from ramet.chat.messages import mapping_of
from ramet.envs.base import Episode
from ramet.envs.builtin.base import KillableGrader
from ramet.envs.builtin.golds import required_text
from ramet.envs.builtin.judge import AnswerJudge, question_of
from ramet.envs.builtin.settings import LlmJudgeSettings
from ramet.errors import ConfigError
from ramet.records import Row, Score


class LlmJudge(KillableGrader):
    grader = "llm_judge:narrow"
    settings: LlmJudgeSettings

    def __init__(self, settings: LlmJudgeSettings) -> None:
        super().__init__(settings)
        template = settings.prompt_template.read_text(encoding="utf-8-sig") if settings.prompt_template else None
        if template is not None and not ("{expected_answer}" in template and "{generated_answer}" in template):
            raise ConfigError("has a prompt_template without {expected_answer} or {generated_answer}")
        self._judge = AnswerJudge(settings.judge, template, (settings.equal_label, settings.not_equal_label))

    def check_row(self, row: Row) -> None:
        _expected(row)
        re.compile(self._pattern(row) or "")

    async def score(self, episode: Episode) -> Score:
        score = Score(details={"extracted_answer": episode.answer.strip() or None})
        pattern = self._pattern(episode.row)
        if pattern:
            score = await self.grade(episode.answer, pattern)
        expected = _expected(episode.row)
        answer = score.details["extracted_answer"]
        reward = 0.0
        if answer:
            swap = self.settings.check_twice_swap
            reward = await self._judge.agrees(question_of(episode), expected, answer, swap=swap)
        return replace(score, reward=reward, details={"expected_answer": expected, "extracted_answer": answer})

    async def close(self) -> None:
        await super().close()
        await self._judge.close()

    def _pattern(self, row: Row) -> str | None:
        own = mapping_of(row.get("template_metadata"), "template_metadata").get("output_regex")
        return own or self.settings.response_extract_regex


def narrow(text: str, pattern: str) -> Score:
    """The last match's first group that is not blank, else that match, else the whole text."""
    matches = list(re.finditer(pattern, text, re.MULTILINE | re.DOTALL))
    if matches:
        text = next((group for group in matches[-1].groups() if group and group.strip()), matches[-1][0])
    return Score(details={"extracted_answer": text.strip() or None})


def _expected(row: Row) -> str:
    holder = row if row.get("expected_answer") is not None else mapping_of(row.get("metadata"), "metadata")
    return required_text(holder, "expected_answer")

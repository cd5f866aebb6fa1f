"""Translation, rewarded with the sentence-level chrF against a reference."""

from ramet.envs.builtin.base import KillableGrader
from ramet.envs.builtin.forms import Form
from ramet.envs.builtin.golds import required_text
from ramet.records import Row


class Translation(KillableGrader):
    grader = "translation_grader:grade"
    packages = ("sacrebleu",)

    def check_row(self, row: Row) -> None:
        required_text(row, "translation")

    def forms(self, row: Row) -> list[Form]:
        return [Form.BARE]

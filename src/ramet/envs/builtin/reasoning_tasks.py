"""The procedural tasks of the `reasoning-gym` package, each with that package's scorer."""

from ramet.chat.messages import mapping_of
from ramet.envs.builtin.base import KillableGrader, required_text
from ramet.records import Row


class ReasoningGym(KillableGrader):
    grader = "reasoning_grader:grade"
    packages = ("reasoning_gym",)

    def check_row(self, row: Row) -> None:
        required_text(mapping_of(row.get("metadata"), "metadata"), "source_dataset")

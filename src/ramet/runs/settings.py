import re
from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt

from ramet.settings import Conflicts, Settings


def _duration(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(\d+:){2,3}\d+", value):
        raise ValueError(f'should look like "DD:HH:MM:SS", in quotes, not {value!r}')
    return str(value)


class CheckpointSettings(Settings):
    enabled: bool = True
    """Write checkpoints. Without them, the trained weights are lost when the run ends."""
    save_period: PositiveInt = 10
    """Save every this many steps, and after the last."""
    keep_top_k: PositiveInt | None = 3
    """Keep this many of the best checkpoints, and the latest. Null keeps all."""
    metric_name: Annotated[str, Field(pattern=r"^(val|train):.+")] | None = "val:reward"
    """What makes a checkpoint the best: `val:` or `train:` and a metric's name. Checkpoints without that metric rank
    last, and ties go to the newer. Null ranks by age alone. In a run without rewards, `reward` stands for `sft_loss`
    or else `teacher_kl`."""
    higher_is_better: bool = True
    """Whether a higher value of `metric_name` is better. For `sft_loss` and `teacher_kl`, a lower one always is."""
    save_optimizer: bool = True
    """Save the optimiser's state, which is twice the size of the model. Without it, a resumed optimiser starts anew."""
    checkpoint_must_save_by: Annotated[str, BeforeValidator(_duration)] | None = None
    """A wall-clock limit from the command's start, by which the run has saved: `"DD:HH:MM:SS"` or `"HH:MM:SS"`."""

    @property
    def budget_s(self) -> int | None:
        if self.checkpoint_must_save_by is None:
            return None
        parts = map(int, reversed(self.checkpoint_must_save_by.split(":")))
        return sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))

    def conflicts(self) -> Conflicts:
        if not self.enabled:
            yield from self.without_effect("while checkpoints are off", "checkpoint_must_save_by")

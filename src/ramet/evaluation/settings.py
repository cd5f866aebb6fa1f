from pydantic import PositiveInt

from ramet.settings import AnyPath, Conflicts, FolderOrHubName, Settings


class EvalSettings(Settings):
    num_repeats: PositiveInt | None = None
    """The number of rollouts of each prompt, and the highest k. Null takes `grpo.val_num_generations_per_prompt`."""
    limit: PositiveInt | None = None
    """Use the first this many rows of each set. Null uses all, unless `grpo.max_val_samples` is changed."""
    concurrency: PositiveInt = 256
    """The number of concurrent rollouts, rounded down to whole prompts."""
    checkpoints: AnyPath | None = None
    """The folder of a training run. Each of its checkpoints is evaluated, in place of `policy.model_name`."""
    baseline: FolderOrHubName | None = None
    """Compare with this, prompt by prompt: another model, which is evaluated first, or an earlier run's folder."""
    allow_other_rules: bool = False
    """Compare with an earlier run's folder even if its environments, judges or shaping were other ones."""
    gym_output: AnyPath | None = None
    """Also write the rollouts to this `.jsonl` file in NeMo Gym's form, with Gym's companion files beside it."""
    overwrite: bool = False
    """Replace the files of `gym_output` if they exist."""

    def conflicts(self) -> Conflicts:
        if self.checkpoints:
            yield from self.without_effect("with checkpoints, as it takes a single model", "baseline", "gym_output")
        if self.baseline is None:
            yield from self.without_effect("without baseline", "allow_other_rules")
        if self.gym_output is None:
            yield from self.without_effect("without gym_output", "overwrite")

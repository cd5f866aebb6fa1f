from pydantic import PositiveInt

from ramet.settings import AnyPath, FolderOrHubName, Settings


class EvalSettings(Settings):
    num_repeats: PositiveInt | None = None
    """The rollouts of each prompt, which is the highest k. Null takes `grpo.val_num_generations_per_prompt`."""
    limit: PositiveInt | None = None
    """Use the first this many rows of each set. Null uses all, unless `grpo.max_val_samples` has been changed."""
    concurrency: PositiveInt = 256
    """The rollouts that run at once, rounded down to whole prompts."""
    baseline: FolderOrHubName | None = None
    """Compare with this, prompt by prompt: another model, which is evaluated first, or an earlier run's folder."""
    gym_output: AnyPath | None = None
    """Also write the rollouts to this `.jsonl` file in NeMo Gym's form, with Gym's companion files beside it."""

from importlib.util import find_spec

from ramet.settings import Conflicts, Settings


class WandbSettings(Settings):
    project: str = "ramet"
    """The Weights & Biases project that the run joins."""
    name: str | None = None
    """The run's name. Null is that of the run folder."""
    entity: str | None = None
    """The team or user. Null is the login's default."""


class LoggerSettings(Settings):
    tensorboard_enabled: bool = False
    """Also write the metrics as TensorBoard events, to `tensorboard/` in the run folder."""
    wandb_enabled: bool = False
    """Also send the metrics and the config, with its secrets masked, to Weights & Biases."""
    wandb: WandbSettings = WandbSettings()

    def conflicts(self) -> Conflicts:
        if not self.wandb_enabled:
            yield from self.without_effect("without wandb_enabled", "wandb")

    def missing_extras(self) -> Conflicts:
        for extra, enabled in (("tensorboard", self.tensorboard_enabled), ("wandb", self.wandb_enabled)):
            # A folder of that name, which both tools leave behind, is found too, and has no origin.
            if enabled and not getattr(find_spec(extra), "origin", None):
                yield f"{extra}_enabled", f"needs Ramet's {extra!r} extra"

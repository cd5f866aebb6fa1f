from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from ramet.envs.route_settings import RouteSettings
from ramet.settings import AnyPath, Conflicts, Url, near_config


class GymSettings(RouteSettings):
    """Any other key is laid over the Gym config, as on Gym's command line."""

    model_config = ConfigDict(extra="allow")

    config_paths: list[Annotated[str, BeforeValidator(near_config)]] = Field(default_factory=list)
    """Gym's YAML files: beside this config, or under a search root."""
    search_dirs: list[AnyPath] = Field(default_factory=list)
    """Roots for Gym's relative paths. They come before `NEMO_GYM_EXTRA_ROOTS`, the working directory and Gym itself."""
    venv: AnyPath | None = None
    """A venv that has `nemo-gym`, for all servers. Null builds venvs from their requirements."""
    python: Annotated[str, BeforeValidator(near_config)] | None = None
    """The version or the interpreter that venvs are built on. Null takes what Gym or the server asks for."""
    package: str = "nemo-gym==0.7.0"
    """What is installed in place of a server's reference to a Gym checkout that is not there."""
    launch_simple_agent: bool = False
    """Run Gym's `simple_agent` itself. By default Ramet plays that part in process, which is much faster."""
    attach: dict[str, Url] = Field(default_factory=dict)
    """Entries that are running already, as `name: URL`."""
    head_url: Url | None = None
    """The head server of a running Gym, which gives the config. Nothing is then launched."""

    def conflicts(self) -> Conflicts:
        if self.head_url:
            yield from self.without_effect("with head_url", "config_paths", "venv", "python", "package")
        elif not self.config_paths and not self.model_extra:
            yield "config_paths", "is required"
        if self.venv:
            yield from self.without_effect("with venv", "python", "package")

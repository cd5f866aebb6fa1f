import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from ramet.settings import AnyPath, CodeReference, Conflicts, Keywords, Settings, near_config

PORT = "{port}"


def _base_url(value: str) -> str:
    if not re.fullmatch(r"(ws|http)s?://[^\s/@?#]+(/[^\s?#]*)?", value):
        raise ValueError("should look like ws://host:port, with no password or query in it")
    return str(value).rstrip("/")


class OpenEnvSettings(Settings):
    url: Annotated[str, AfterValidator(_base_url)] | None = None
    """A running [OpenEnv server](openenv.md), with `ws`, `wss`, `http` or `https`."""
    api_key: str | None = None
    """The bearer token of that server."""
    command: list[Annotated[str, BeforeValidator(near_config)]] = Field(default_factory=list)
    """The command that starts a server on 127.0.0.1, in place of `url`. `{port}` stands for its port."""
    folder: AnyPath | None = None
    """Where the command runs. Null means the current folder."""
    variables: dict[str, Annotated[str, BeforeValidator(str)]] = Field(default_factory=dict)
    """Environment variables for the command. `{port}` stands for its port here too."""
    replicas: PositiveInt = 1
    """How many servers the command starts. Most hold only one episode at a time."""
    reset: Keywords = Field(default_factory=dict)
    """Arguments for every reset. A row's own `reset` is merged over them."""
    observation: CodeReference | None = None
    """A function `(observation, row)` that gives the text which the model is shown."""
    action: CodeReference | None = None
    """A function `(answer, observation)` that gives the action as a mapping, or text that tells the model why its
    answer is none."""

    def conflicts(self) -> Conflicts:
        if bool(self.url) == bool(self.command):
            yield "", "needs exactly one of url and command"
        elif self.url:
            yield from self.without_effect("with url", "folder", "variables", "replicas")
        else:
            yield from self.without_effect("without url", "api_key")
            if not any(PORT in each for each in (*self.command, *self.variables.values())):
                yield "command", f"has to be told its port, as in [..., --host, 127.0.0.1, --port, '{PORT}']"
            if self.folder and not self.folder.is_dir():
                yield "folder", f"there is no folder {self.folder}"

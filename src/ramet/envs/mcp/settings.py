"""MCP servers as hosts describe them, in a config or in a host's own JSON file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationError,
    model_validator,
)

from ramet.envs.mcp.host_files import SECTIONS, read_entries
from ramet.redaction import looks_generated, secrets_in
from ramet.settings import AnyPath, Conflicts, FilePath, Settings, folder_of, near_config, reason_of

_SYNONYMS = {
    "transport": "type",
    "serverUrl": "url",
    "httpUrl": "url",
    "includeTools": "tools",
    "excludeTools": "exclude_tools",
    "disabledTools": "exclude_tools",
}
_TYPES = {"local": "stdio", "streamable-http": "http", "streamable_http": "http", "streamableHttp": "http"}
_FOR_HOSTS = {"alwaysAllow", "autoApprove", "description", "dev", "gallery", "name", "timeout", "trust", "version"}
"""They concern a host's user interface. Hosts disagree on the unit of `timeout`."""

_PROCESSES_AT_ONCE = 16
_CONNECTIONS_AT_ONCE = 256


def _text(value: object) -> object:
    """YAML reads a port or `true` as something else than text."""
    return str(value).lower() if isinstance(value, int | float) else value


def _url(value: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]+\S*", value):
        raise ValueError("should look like http://host:port/mcp")
    return value


_Text: TypeAlias = Annotated[str, BeforeValidator(_text)]


class McpServerSettings(Settings):
    command: str | None = None
    """A program that speaks [MCP](mcp.md) on its standard input and output. `python` means Ramet's interpreter."""
    args: list[_Text] = Field(default_factory=list)
    """Its arguments."""
    env: dict[str, _Text] = Field(default_factory=dict)
    """Its environment variables. It inherits only `HOME`, `LOGNAME`, `PATH`, `SHELL`, `TERM` and `USER`."""
    cwd: AnyPath | None = None
    """Its working directory. Null means the config's folder."""
    url: Annotated[str, AfterValidator(_url)] | None = None
    """A running server, in place of `command`."""
    headers: dict[str, _Text] = Field(default_factory=dict)
    """Sent with every request to it."""
    type: Literal["stdio", "http", "sse"] | None = None
    """Null means `stdio` for a command, `sse` for a URL whose path ends in `/sse`, and else Streamable HTTP."""
    disabled: bool = False
    """Leave this server out."""
    tools: Annotated[list[str], Field(min_length=1)] | None = None
    """Offer only these of its tools. Null offers all."""
    exclude_tools: list[str] = Field(default_factory=list)
    """Do not offer these."""
    tool_prefix: str = ""
    """Put before each tool's name, to tell it from another server's."""
    shared: bool = False
    """Use one session for all episodes. That is much cheaper, and right only if no call leaves state behind."""
    max_sessions: PositiveInt | None = None
    """How many episodes have a session at once, while the others wait. Null means 16 for a command, and 256 for a
    URL."""
    timeout_s: PositiveFloat | None = None
    """The server counts as hung if a tool call takes this long. Null means the environment's `timeout_s`."""
    startup_timeout_s: PositiveFloat = 120.0
    """The same for opening a session."""

    @model_validator(mode="before")
    @classmethod
    def _from_host(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        values = {_SYNONYMS.get(key, key): value for key, value in written.items() if key not in _FOR_HOSTS}
        if isinstance(values.get("type"), str):
            values["type"] = _TYPES.get(values["type"], values["type"])
        if values.get("tools") == ["*"]:
            del values["tools"]
        if values.get("command") and not values.get("cwd"):
            values["cwd"] = folder_of(values["command"])
            # In full, so that a run that resumes notices a change to the server's code.
            if isinstance(values.get("args"), list):
                values["args"] = [near_config(word) if _is_code(word) else word for word in values["args"]]
        return values

    @property
    def transport(self) -> str:
        if self.url is None:
            return "stdio"
        return self.type or ("sse" if self.url.partition("?")[0].rstrip("/").endswith("/sse") else "http")

    @property
    def session_limit(self) -> int:
        return self.max_sessions or (_PROCESSES_AT_ONCE if self.command else _CONNECTIONS_AT_ONCE)

    def conflicts(self) -> Conflicts:
        if bool(self.command) == bool(self.url):
            yield "", "needs exactly one of command and url"
        elif self.type and (self.type == "stdio") != bool(self.command):
            yield "type", f"{self.type} needs a {'url' if self.command else 'command'}"
        elif self.url:
            yield from self.without_effect("with url", "args", "env", "cwd")
        else:
            yield from self.without_effect("with command", "headers")
            if self.cwd and not self.cwd.is_dir():
                yield "cwd", f"there is no folder {self.cwd}"
        if self.shared:
            yield from self.without_effect("with shared", "max_sessions")


def _is_code(word: object) -> bool:
    return isinstance(word, str) and word.endswith(".py")


def _read_servers(path: Path) -> dict[str, McpServerSettings]:
    """Raises `ValueError` with all that is wrong."""
    servers, problems = {}, []
    for name, entry in read_entries(path).entries.items():
        try:
            servers[name] = McpServerSettings.model_validate(entry)
            problems += [(name, key, reason) for key, reason in servers[name].conflicts()]
        except ValidationError as failure:
            problems += [(name, key, reason) for key, reason in _reasons(failure)]
    if problems:
        listed = (f"{f'{name}.{key}'.rstrip('.')}: {reason}" for name, key, reason in problems)
        raise ValueError(f"{path}: {'; '.join(listed)}")
    return servers


def _reasons(failure: ValidationError) -> Conflicts:
    for error in failure.errors():
        reason = "unknown key" if error["type"] == "extra_forbidden" else reason_of(error)
        # The value may hold a secret, which is not known to be one before the file has been read.
        yield ".".join(map(str, error["loc"])), reason.partition(", not ")[0]


def _readable(path: Path) -> Path:
    _read_servers(path)
    return path


def _unwrapped(value: Any) -> Any:
    """A host's whole file may have been pasted."""
    if isinstance(value, dict) and list(value) == [SECTIONS[0]]:
        return value[SECTIONS[0]]
    return value


McpServers: TypeAlias = Annotated[
    Annotated[dict[str, McpServerSettings], BeforeValidator(_unwrapped), Tag("inline")]
    | Annotated[FilePath, AfterValidator(_readable), Tag("in a file")],
    Discriminator(lambda value: "in a file" if isinstance(value, str | Path) else "inline"),
]
"""A file stays a path, so that nothing in it is saved with the run."""


def enabled_servers(servers: McpServers) -> dict[str, McpServerSettings]:
    described = _read_servers(servers) if isinstance(servers, Path) else servers
    return {name: settings for name, settings in described.items() if not settings.disabled}


def secrets_of_servers(servers: McpServers) -> Iterator[str]:
    """Whatever a variable or a header is called, its value is a secret if it looks like one."""
    described = _read_servers(servers) if isinstance(servers, Path) else servers
    variables = [read_entries(servers).variables] if isinstance(servers, Path) else []
    for values in [*variables, *(each.env | each.headers for each in described.values())]:
        yield from secrets_in([values, {"secret": list(filter(looks_generated, values.values()))}])
    yield from secrets_in([each.model_dump(mode="json") for each in described.values()])

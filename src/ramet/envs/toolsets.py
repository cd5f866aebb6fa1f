"""Tools that keep state for an episode, as an MCP server's or a workspace's do."""

from collections.abc import Sequence
from typing import Any, Protocol

from ramet.records import Tool


class Toolset(Protocol):
    """`episode` is a `ManagedEpisode`, whose module imports this one."""

    async def list_tools(self) -> Sequence[Tool]:
        """Called once, before the model loads. Raises `ConfigError` if the tools cannot be had."""

    async def start(self, episode: Any) -> Sequence[Tool]:
        """Take what the episode needs, and give the tools' schemas."""

    async def call(self, episode: Any, name: str, arguments: dict[str, Any]) -> str:
        """The result as text. Raises `ToolError` for a fault of the model, and `Outage` for any other."""

    async def release(self, episode: Any) -> None:
        """After scoring, however the episode ended, even if `start` failed or never ran. It may be in another task."""

    async def close(self) -> None: ...

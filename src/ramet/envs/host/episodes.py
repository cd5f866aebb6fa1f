"""Keeps an episode in the run in sync with its copy in the code host."""

from dataclasses import dataclass
from typing import Any, Self

from ramet.envs.runner import ManagedEpisode
from ramet.errors import Outage
from ramet.records import Message, Row, Tool

_STATUS = ("index", "answer", "end_reason", "truncated", "tool_errors", "started", "closed", "played")


@dataclass(frozen=True, slots=True)
class Snapshot:
    """An episode as the run has it. `status` holds the attributes that the copy takes over as they are."""

    key: int
    row: Row
    messages: list[Message]
    tools: list[Tool]
    num_replies: int
    has_toolsets: bool
    toolset_tools: list[str]
    """The names of the tools that only the run can call."""
    status: dict[str, Any]

    @classmethod
    def of(cls, key: int, episode: ManagedEpisode) -> Self:
        status = {name: getattr(episode, name) for name in _STATUS}
        toolsets = bool(episode.runner.toolsets), list(episode.toolsets)
        return cls(key, episode.row, episode.messages, episode.tools, len(episode.replies), *toolsets, status)


@dataclass(frozen=True, slots=True)
class Changes:
    """What the user's code, or a method of `Environment` that it calls, may have changed in the copy."""

    row: bytes | None
    """For a `HeldRow`, where a reward function will need one."""
    messages: list[Message]
    tools: list[Tool]
    tool_errors: int
    started: bool
    played: bool
    outage: Outage | None
    """The verdict on the episode's failed tool calls, whose record is in the host."""

    def apply(self, episode: ManagedEpisode) -> None:
        episode.messages = self.messages
        episode.tools = self.tools
        episode.tool_errors = self.tool_errors
        episode.started = self.started
        episode.played = self.played
        episode.suspect_calls.in_host = self.outage

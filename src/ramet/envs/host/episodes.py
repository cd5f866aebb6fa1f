"""Keeps an episode in the run in sync with its copy in the code host."""

from dataclasses import dataclass
from typing import Self

from ramet.envs.runner import ManagedEpisode
from ramet.envs.tool_faults import SuspectCalls
from ramet.errors import Outage
from ramet.records import EndReason, Message, Row, Tool


@dataclass(frozen=True, slots=True)
class Snapshot:
    """An episode as the run has it."""

    key: int
    row: Row
    index: int
    messages: list[Message]
    tools: list[Tool]
    answer: str
    end_reason: EndReason
    truncated: bool
    tool_errors: int
    num_replies: int
    started: bool
    closed: bool
    played: bool

    @classmethod
    def of(cls, key: int, episode: ManagedEpisode) -> Self:
        return cls(
            key,
            episode.row,
            episode.index,
            episode.messages,
            episode.tools,
            episode.answer,
            episode.end_reason,
            episode.truncated,
            episode.tool_errors,
            len(episode.replies),
            episode.started,
            episode.closed,
            episode.played,
        )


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
        episode.suspect_calls = SuspectCalls()
        if self.outage is not None:
            episode.suspect_calls.add_outage(str(self.outage))

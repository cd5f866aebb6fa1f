"""Hands each group of a `verifiers` environment to its worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.errors import BadInput
from ramet.gateway.group_server import GroupServer
from ramet.records import Row


@dataclass(frozen=True, slots=True)
class Member:
    """An environment as the worker describes it. `rows` counts those of each split."""

    together: bool
    required_fields: Sequence[str]
    rows: Mapping[str, int]
    reads_reasoning: bool = False
    """Whether its rubric looks for `<think>` tags in a reply's text."""


class VerifiersRunner(Runner):
    def __init__(self, name: str, member: Member, server: GroupServer, *, in_turns: bool) -> None:
        self._name = name
        self._member = member
        self._server = server
        self._in_turns = in_turns
        self.scores_together = member.together

    def check_row(self, row: Row) -> None:
        missing = [name for name in self._member.required_fields if name not in row]
        if missing:
            raise BadInput(f"a task needs the fields {missing}")

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        results, _ = await self._server.run(episodes, in_turns=self._in_turns, member=self._name)
        return results

"""Environments made of a reward function, and perhaps some tools."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from ramet.envs.calling import call
from ramet.envs.host.sessions import row_to_score, state_intact
from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.envs.scores import one_each
from ramet.envs.tools import Toolbox


class RewardFunction(Runner):
    """Without a function, episodes are only played, for judges to score.

    A function that scores `together` is shown the answers of the episodes that could be played, and no others.
    """

    def __init__(
        self, function: Callable[..., Any] | None, tools: Sequence[Callable[..., Any]] = (), *, together: bool = False
    ) -> None:
        self.toolbox = Toolbox(tools)
        self.scores_together = together
        self.gives_reward = function is not None
        self._function = function

    def answer_of(self, episode: ManagedEpisode) -> str:
        return episode.answer

    async def score(self, episode: ManagedEpisode) -> Any:
        if self._function is None:
            return None
        with state_intact([episode]):
            return await call(self._function, self.answer_of(episode), row_to_score(episode))

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        if self._function is None or not self.scores_together:
            return await super().run_rollouts(episodes)
        faults = await asyncio.gather(*map(self.play, episodes), return_exceptions=True)
        played = [episode for episode, fault in zip(episodes, faults, strict=True) if fault is None]
        if not played:
            return faults
        with state_intact(played):
            results = await call(self._function, list(map(self.answer_of, played)), row_to_score(episodes[0]))
            rewards = iter(one_each(results, len(played)))
        return [next(rewards) if fault is None else fault for fault in faults]

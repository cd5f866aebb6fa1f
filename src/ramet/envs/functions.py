"""Environments made of a reward function, and perhaps some tools."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from ramet.envs.base import Environment, Episode, Reward
from ramet.envs.calling import call
from ramet.envs.host.sessions import row_to_score, state_intact
from ramet.envs.scores import one_each


class RewardFunction(Environment):
    def __init__(
        self, function: Callable[..., Any], tools: Sequence[Callable[..., Any]] = (), *, killable: bool = False
    ) -> None:
        self.tools = tools
        self._function = function
        self._bounds_its_scoring = killable

    async def score(self, episode: Episode) -> Reward:
        return await score_alone(self._function, episode, episode.answer)


class Unscored(Environment):
    """Only plays its episodes, for judges to score."""

    _gives_reward = False

    async def score(self, episode: Episode) -> Reward:
        return None


class GroupRewardFunction(Environment):
    """The function is shown the answers of the episodes that could be played, and no others."""

    def __init__(self, function: Callable[..., Any], tools: Sequence[Callable[..., Any]] = ()) -> None:
        self.tools = tools
        self._function = function

    async def run_rollouts(self, episodes: Sequence[Episode]) -> Sequence[Reward | BaseException]:
        faults = await asyncio.gather(*map(self.play, episodes), return_exceptions=True)
        return await score_together(self._function, episodes, [e.answer for e in episodes], faults)


async def score_alone(function: Callable[..., Any], episode: Episode, answer: str) -> Reward:
    with state_intact([episode]):
        reward: Reward = await call(function, answer, row_to_score(episode))
    return reward


async def score_together(
    function: Callable[..., Any], episodes: Sequence[Episode], answers: Sequence[str], faults: Sequence[Any]
) -> list[Any]:
    played = [answer for answer, fault in zip(answers, faults, strict=True) if fault is None]
    with state_intact([episode for episode, fault in zip(episodes, faults, strict=True) if fault is None]):
        row = row_to_score(episodes[0])
        rewards = iter(one_each(await call(function, played, row), len(played)) if played else ())
    return [next(rewards) if fault is None else fault for fault in faults]

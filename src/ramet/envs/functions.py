"""Environments made of one reward function."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from ramet.envs.base import Environment, Episode, Reward, call


class RewardFunction(Environment):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    async def score(self, episode: Episode) -> Reward:
        reward: Reward = await call(self._function, episode.answer, episode.row)
        return reward


class GroupRewardFunction(Environment):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    async def run_rollouts(self, episodes: Sequence[Episode]) -> Sequence[Reward | BaseException]:
        await asyncio.gather(*map(self.play, episodes))
        rewards: Sequence[Reward] = await call(self._function, [e.answer for e in episodes], episodes[0].row)
        return rewards

"""Hands each group of a sharded environment to one of its shard's instances."""

from collections.abc import Sequence

from ramet.envs.base import Environment, Episode, Reward
from ramet.integrations.shards.cluster import Cluster
from ramet.records import Row


class ShardedRunner(Environment):
    """Stands for an environment on every instance of its shard. `like` is one that is never connected."""

    scores_again = False

    def __init__(self, name: str, route: str, like: Environment, cluster: Cluster) -> None:
        self._name = name
        self._route = route
        self._like = like
        self._cluster = cluster
        self.scores_together = like.scores_together
        self.waits_for_siblings = like.waits_for_siblings

    def check_row(self, row: Row) -> None:
        self._like.check_row(row)

    async def run_rollouts(self, episodes: Sequence[Episode]) -> Sequence[Reward | BaseException]:
        instance = await self._cluster.instance_for(self._route, episodes)
        results, self.scores_together = await instance.play(self._name, episodes)
        return results

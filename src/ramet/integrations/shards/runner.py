"""Hands each group of a sharded environment to one of its shard's instances."""

from collections.abc import Sequence

from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.integrations.shards.cluster import Cluster
from ramet.records import Row


class ShardedRunner(Runner):
    """Stands for an environment on every instance of its shard. `like` is a copy that is never connected."""

    scores_again = False

    def __init__(self, name: str, route: str, like: Runner, cluster: Cluster) -> None:
        self._name = name
        self._route = route
        self._like = like
        self._cluster = cluster
        self.scores_together = like.scores_together

    def check_row(self, row: Row) -> None:
        self._like.check_row(row)

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        instance = await self._cluster.instance_for(self._route, episodes)
        results, self.scores_together = await instance.play(self._name, episodes)
        return results

"""Hands each group of a sharded environment to one of its shard's instances."""

from collections.abc import Sequence

from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.integrations.shards.cluster import Cluster


class ShardedRunner(Runner):
    """Stands for an environment on every instance of its shard."""

    scores_again = False

    def __init__(self, name: str, route: str, cluster: Cluster, *, scores_together: bool) -> None:
        self._name = name
        self._route = route
        self._cluster = cluster
        self.scores_together = scores_together

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        instance = await self._cluster.instance_for(self._route, episodes)
        results, self.scores_together = await instance.play(self._name, episodes)
        return results

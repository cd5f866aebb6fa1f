"""Which shard serves a route, and which of its instances gets the next group."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from ramet.errors import ShardConfigError
from ramet.integrations.gym.entries import AGENTS, RESOURCES
from ramet.integrations.shards.plan import labels_of, problem

ENVIRONMENT = "environment"
"""The kind of a Python or `verifiers` environment."""

EntriesByShard: TypeAlias = Mapping[str, Mapping[str, Collection[str]]]
"""Each entry comes with its kinds."""

_ROUTABLE = {AGENTS, RESOURCES, ENVIRONMENT}


def route_map(entries_by_shard: EntriesByShard) -> dict[str, str]:
    """From each name that a row may use to its shard."""
    shards = entries_by_shard.items()
    return {name: shard for shard, entries in shards for name, kinds in entries.items() if _ROUTABLE & set(kinds)}


def check_entries(entries_by_shard: EntriesByShard, allowed: Collection[str]) -> None:
    """Raises with every entry that several shards have."""
    problems = []
    for name in dict.fromkeys(name for entries in entries_by_shard.values() for name in entries):
        hosts = [shard for shard, entries in entries_by_shard.items() if name in entries]
        if len(hosts) > 1 and any(_ROUTABLE & set(entries_by_shard[shard][name]) for shard in hosts):
            reason = f"{hosts} all have {name!r}, so its rows have no one place"
            problems.append(problem("shards", reason, "route_in_two_shards"))
        elif len(hosts) > 1 and name not in allowed:
            reason = f"{hosts} would each start {name!r}; if that is meant, list it in allowed_duplicate_entries"
            problems.append(problem("shards", reason, "duplicate_entry"))
    if problems:
        raise ShardConfigError(*problems)


class Dispatcher:
    """Each shard's instances take turns. A turn goes to the first of those that are up and have the least load."""

    def __init__(self, routes: Mapping[str, str], replicas: Mapping[str, int]) -> None:
        self._routes = routes
        self._labels = {shard: labels_of(shard, count) for shard, count in replicas.items()}
        self._next: Counter[str] = Counter()

    def pick(self, route: str, load: Callable[[str], int | None] = lambda _: 0) -> str | None:
        """An instance's label, or None if all are down, which `load` tells by None."""
        if route not in self._routes:
            reason = f"none serves {route!r}; they serve {list(self._routes)}"
            raise ShardConfigError(problem("shards", reason, "unknown_route"))
        shard = self._routes[route]
        labels, start = self._labels[shard], self._next[shard]
        loads = [(load(labels[turn % len(labels)]), turn) for turn in range(start, start + len(labels))]
        up = [pair for pair in loads if pair[0] is not None]
        if not up:
            return None
        _, turn = min(up)
        self._next[shard] = turn + 1
        return labels[turn % len(labels)]

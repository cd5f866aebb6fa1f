from pydantic import PositiveFloat

from ramet.settings import Conflicts, Settings


class ClusterSettings(Settings):
    ray_address: str | None = None
    """The head of a running Ray cluster, as `host:port` or `auto`. A sharded learner's ranks and a Ray Serve deployment
    are placed on it. Null keeps both on this machine."""
    placement_timeout_s: PositiveFloat = 600.0
    """How long the cluster may take to find room for them."""

    def conflicts(self) -> Conflicts:
        if self.ray_address is None:
            yield from self.without_effect("without ray_address", "placement_timeout_s")

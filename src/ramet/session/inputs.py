"""Everything about a run that can be checked without a model: config, environments and data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ramet.config.schema import Config
from ramet.data.overlap import overlapping_rows
from ramet.data.settings import SourceSettings
from ramet.data.stream import TaskStream
from ramet.data.table import Table
from ramet.envs.route_settings import RouteSettings
from ramet.envs.runner import Runner
from ramet.errors import complaint
from ramet.integrations.gym.family import GymFamily
from ramet.integrations.shards.cluster import Cluster
from ramet.integrations.shards.loading import Shards
from ramet.integrations.verifiers import sources as verifiers
from ramet.judges.base import ComparisonStrategy
from ramet.records import Row
from ramet.rewards.shaping.lengths import LengthPenalty
from ramet.runtime.servers.launcher import Fleet

logger = logging.getLogger(__name__)


@dataclass
class Inputs:
    config: Config
    environments: dict[str, Runner] = field(default_factory=dict)
    local_graders: dict[str, Runner] = field(default_factory=dict)
    """For each built-in grader that runs in another process, one in this process, which only checks rows."""
    settings: dict[str, RouteSettings] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    """From every name that a row may use to its environment."""
    strategies: dict[str, ComparisonStrategy] = field(default_factory=dict)
    """The judges that are the user's own classes."""
    gym: GymFamily | None = None
    """Unless there are `shards`, each of which has its own."""
    shards: Shards | None = None
    cluster: Cluster | None = None
    vf: dict[str, verifiers.Described] = field(default_factory=dict)
    fleet: Fleet = field(default_factory=Fleet)
    train: list[Table] = field(default_factory=list)
    validation: dict[str, list[Table]] = field(default_factory=dict)
    tokenizer: Any = None
    """The policy's, once a model that samples token ids has been opened."""

    @cached_property
    def _lengths(self) -> LengthPenalty | None:
        settings = self.config.shaping.length_penalty
        return LengthPenalty(settings, effort=None, tokenizer=None) if settings else None

    @property
    def gyms(self) -> list[GymFamily]:
        return list(filter(None, [shard.gym for shard in self.shards.shards] if self.shards else [self.gym]))

    @property
    def tables(self) -> list[Table]:
        return [*self.train, *(table for tables in self.validation.values() for table in tables)]

    def stream(self, state: dict[str, Any] | None = None) -> TaskStream:
        """Without the rows that validation has too. One that goes on from a `state` keeps the rows that it had."""
        config, validation = self.config, [table for tables in self.validation.values() for table in tables]
        overlaps = [overlapping_rows(table, validation) for table in self.train]
        if state:
            left_out = state.get("left_out", [])
        else:
            leaves_rows = sum(map(len, overlaps)) < sum(map(len, self.train))
            left_out = overlaps if leaves_rows else []
        epochs = config.grpo.max_num_epochs
        stream = TaskStream(
            self.train, seed=config.seed, shuffle=config.data.shuffle, max_epochs=epochs, left_out=left_out
        )
        if state:
            stream.restore(state)
        for table, overlap, omitted in zip(self.train, overlaps, stream.left_out, strict=True):
            name, trained = table.source.name, len(set(overlap) - set(omitted))
            if omitted:
                logger.info(
                    "%d rows of %s are left out of training, as validation has their prompts.", len(omitted), name
                )
            if trained:
                logger.warning("Validation has the prompts of %d rows of %s, which this run trains on.", trained, name)
        return stream

    def offers_tools(self, name: str) -> bool:
        """As far as is known before it runs. An agent or a server may bring more."""
        has_own = name in self.environments and bool(self.environments[name].toolbox.schemas)
        return has_own or any(name in table.routes_with_tools for table in self.tables)

    def key_of(self, name: str) -> str:
        if (package := name.partition("/")[0]) in self.config.env.vf:
            return f"env.vf.{package}"
        return f"env.{name}" if name in self.config.env.named else "env.nemo_gym"

    def row_checker(self, name: str) -> Runner:
        return self.local_graders.get(name) or self.environments[name]

    def problems_of(self, source: SourceSettings, name: str, rows: Sequence[Row]) -> list[str | None]:
        """What is wrong with each of these rows of an environment."""
        is_agent = name in self.config.env.named and self.config.env.named[name].agent
        if source.system_prompt is not None and is_agent:
            return [f"the source's system_prompt has no effect on {name}, whose agent gets only the row"] * len(rows)
        if source.prompt_file and (is_agent or name.partition("/")[0] in self.vf):
            problem = f"the source's prompt_file has no effect on {name}, which makes its prompts from the row"
            return [problem] * len(rows)
        found = self.row_checker(name).problems_of(rows) if name in self.environments else [None] * len(rows)
        problems = [problem or self._profile_problem(name, row) for problem, row in zip(found, rows, strict=True)]
        return [problem and f"for {name}, {problem}" for problem in problems]

    def _profile_problem(self, name: str, row: Row) -> str | None:
        try:
            if self._lengths is not None:
                self._lengths.profile(name, row)
        except Exception as error:
            return complaint(error)
        return None

"""A config with the environments and the data that it names, all checked before any model loads."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ramet.config.schema import Config
from ramet.data.overlap import overlapping_rows
from ramet.data.stream import TaskStream
from ramet.data.table import Table
from ramet.engines.base import ChatModel
from ramet.envs.mcp.settings import enabled_servers
from ramet.envs.settings import EnvironmentSettings
from ramet.judges.base import ComparisonStrategy
from ramet.providers.base import ProvidedEnvironment, Provider
from ramet.runtime.hooks import Hook
from ramet.runtime.servers.launcher import Fleet

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PolicyModels:
    """The policy, as each environment sees it. An endpoint has no tokenizer."""

    by_environment: Mapping[str, ChatModel]
    tokenizer: Any = None


@dataclass(frozen=True)
class Session:
    config: Config
    provider: Provider
    close_provider: Callable[[], Awaitable[None]]
    """Closes it before the session ends. Only the first call acts."""
    fleet: Fleet
    """The health of the provider's servers."""
    names: Mapping[str, str]
    """From every name that a row may use to its environment."""
    strategies: Mapping[str, ComparisonStrategy]
    """The judges that are the user's own classes."""
    train: list[Table]
    validation: Mapping[str, list[Table]]

    @property
    def environments(self) -> Mapping[str, ProvidedEnvironment]:
        return self.provider.environments

    @property
    def validation_tables(self) -> list[Table]:
        return [table for tables in self.validation.values() for table in tables]

    @property
    def tables(self) -> list[Table]:
        return [*self.train, *self.validation_tables]

    def with_settings(self, **sections: Any) -> Self:
        return replace(self, config=self.config.model_copy(update=sections))

    def offers_tools(self, name: str) -> bool:
        """As far as is known before it runs. An agent or a server may bring more."""
        environment = self.environments[name]
        settings = environment.settings
        has_own = bool(environment.runner.toolbox.schemas)
        if isinstance(settings, EnvironmentSettings) and not settings.agent:
            has_own |= bool(settings.tools or settings.workspace or enabled_servers(settings.mcp_servers))
        return has_own or any(name in table.routes_with_tools for table in self.tables)

    def stream(self, state: dict[str, Any] | None = None) -> TaskStream:
        """Without the rows that validation has too. One that resumes from a `state` keeps the rows that it had."""
        config = self.config
        overlaps = [overlapping_rows(table, self.validation_tables) for table in self.train]
        if state:
            left_out = state.get("left_out", [])
        else:
            leaves_rows = sum(map(len, overlaps)) < sum(map(len, self.train))
            left_out = overlaps if leaves_rows else []
        epochs = config.grpo.max_num_epochs
        sampler = Hook("data.sampler", config.data.sampler, config.data.args) if config.data.sampler else None
        stream = TaskStream(
            self.train,
            seed=config.seed,
            shuffle=config.data.shuffle,
            max_epochs=epochs,
            left_out=left_out,
            sampler=sampler,
        )
        if state:
            stream.restore(state)
        for table, overlap, omitted in zip(self.train, overlaps, stream.left_out, strict=True):
            name, count, trained = table.source.name, len(omitted), len(set(overlap) - set(omitted))
            if count:
                logger.info("%d rows of %s are left out of training, as validation has their prompts.", count, name)
            if trained:
                logger.warning("Validation has the prompts of %d rows of %s, which this run trains on.", trained, name)
        return stream

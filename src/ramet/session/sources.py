"""Reads the config's data sources into tables, and has each row checked by its environment."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from ramet.chat.demonstrations import demonstration_of
from ramet.data.settings import SourceSettings
from ramet.data.table import Table
from ramet.envs.builtin.sft import Sft
from ramet.envs.workspace.files import check_row
from ramet.envs.workspace.settings import WorkspaceSettings
from ramet.errors import BadInput, ConfigError, Problems, complaint
from ramet.providers.base import Dataset, Provider
from ramet.records import Prompt, Row
from ramet.rewards.shaping.lengths import LengthPenalty


@dataclass(frozen=True, slots=True)
class SourceReader:
    provider: Provider
    names: Mapping[str, str]
    lengths: LengthPenalty | None
    """It reads a profile from each row, which may be wrong."""
    problems: Problems
    stack: AsyncExitStack

    def tables(self, sources: Sequence[SourceSettings], split: str) -> list[Table]:
        tables = []
        for given in sources:
            with self.problems.collected():
                for source, repeats in self._datasets(given, split):
                    check = partial(self._problems_of, source)
                    tables.append(Table(source, self.names, check, repeats, self._first_prompt))
                    self.stack.callback(tables[-1].close)
        return tables

    def _datasets(self, source: SourceSettings, split: str) -> list[Dataset]:
        """A source that stands for several datasets shares its weight out among them."""
        if source.gym is None and source.vf is None:
            return [Dataset(source)]
        datasets = self.provider.datasets(source, split)
        if not datasets:
            known = sorted(self.provider.dataset_names())
            raise ConfigError(f"the Gym config declares no dataset of the type or name {source.gym!r}; it has {known}")
        weight = source.weight and source.weight / len(datasets)
        return [Dataset(each.model_copy(update={"weight": weight}), repeats) for each, repeats in datasets]

    def _problems_of(self, source: SourceSettings, name: str, rows: Sequence[Row]) -> list[str | None]:
        found: Sequence[str | None] = [None] * len(rows)
        environment = self.provider.environments.get(name)
        if environment:
            ignored = source.changed(*environment.ignored_source_keys)
            if ignored:
                reason = environment.ignored_source_keys[ignored[0]]
                return [f"the source's {ignored[0]} has no effect on {name}, {reason}"] * len(rows)
            found = environment.row_checker.problems_of(rows)
            workspace = getattr(environment.settings, "workspace", None)
            if workspace:
                found = [each or _workspace_problem(workspace, row) for each, row in zip(found, rows, strict=True)]
        problems = [problem or self._shaping_problem(name, row) for problem, row in zip(found, rows, strict=True)]
        return [problem and f"for {name}, {problem}" for problem in problems]

    def _first_prompt(self, name: str, prompt: Prompt, row: Row) -> Prompt:
        environment = self.provider.environments.get(name)
        if environment and isinstance(environment.runner, Sft):
            return next((first for first, _ in demonstration_of(prompt, row)), prompt)
        if environment and environment.settings.teacher:
            environment.settings.teacher.system_prompt_for(row)
        return prompt

    def _shaping_problem(self, name: str, row: Row) -> str | None:
        try:
            if self.lengths:
                self.lengths.profile(name, row)
        except Exception as error:
            return complaint(error)
        return None


def _workspace_problem(settings: WorkspaceSettings, row: Row) -> str | None:
    try:
        check_row(settings, row)
    except BadInput as error:
        return complaint(error)
    return None

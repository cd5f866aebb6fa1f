"""Opens the entries of `env.vf`, and turns the sources that name them into files."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from ramet.config.schema import Config
from ramet.data.settings import DEFAULT_SET, DataSettings, SourceSettings
from ramet.errors import ConfigError
from ramet.integrations.verifiers.package import VerifiersPackage
from ramet.integrations.verifiers.runner import Member
from ramet.integrations.verifiers.worker.files import rows_file
from ramet.runtime.coroutines import all_of
from ramet.runtime.venvs import default_cache


@dataclass(frozen=True, slots=True)
class Described:
    package: VerifiersPackage
    members: Mapping[str, Member]
    folder: Path

    def count(self, name: str, split: str) -> int:
        """The rows of the package, or of one of its members."""
        return sum(each.rows.get(split, 0) for key, each in self.members.items() if _within(key, name))


async def describe_all(config: Config, names: list[str], stack: AsyncExitStack) -> dict[str, Described | ConfigError]:
    async def describe(name: str) -> Described | ConfigError:
        package = VerifiersPackage(name, config.env.vf[name], config.policy.tokenizer.name or config.policy.model_name)
        stack.push_async_callback(package.close)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ramet-rows-")))
        try:
            return Described(package, await package.describe(folder, default_cache()), folder)
        except ConfigError as error:
            return error

    return dict(zip(names, await all_of(map(describe, names)), strict=True))


def with_own_rows(data: DataSettings, described: Mapping[str, Described]) -> DataSettings:
    """The data of a config that names no training rows."""

    def sources(split: str) -> list[SourceSettings]:
        return [SourceSettings(vf=name, split=split) for name, each in described.items() if each.count(name, split)]

    validation = data.validation or ({DEFAULT_SET: own} if (own := sources("eval")) else {})
    return data.model_copy(update={"train": sources("train") or None, "validation": validation})


def as_file(source: SourceSettings, described: Mapping[str, Described], split: str) -> SourceSettings:
    """`split` holds unless the source names one."""
    name, split = str(source.vf), source.split or split
    entry = described[name.partition("/")[0]]
    if not entry.count(name, split):
        known = sorted(f"{key}[{each}]" for key, member in entry.members.items() for each in member.rows)
        raise ConfigError(f"env.vf has no {split} rows of {name!r}; it has {', '.join(known) or 'none'}")
    path = rows_file(entry.folder, split)
    if name != entry.package.name:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl", dir=entry.folder, delete=False) as part:
            part.writelines(_lines_of(path, name))
        path = Path(part.name)
    return source.model_copy(update={"path": path, "split": split})


def _lines_of(path: Path, name: str) -> Iterator[str]:
    with path.open(encoding="utf-8") as file:
        yield from (line for line in file if _within(json.loads(line)["task_source"], name))


def _within(member: str, name: str) -> bool:
    return f"{member}/".startswith(f"{name}/")

"""The runs under the paths that were given, and what the page can ask about each."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from ramet.errors import ConfigError
from ramet.redaction import masked_config, secrets_in_config
from ramet.report.diagnosis import Finding, RunHistory, findings
from ramet.report.sweeps import Pool, pools_of
from ramet.report.viewer.activity import Activity
from ramet.report.viewer.detail import group_detail
from ramet.report.viewer.index import Index
from ramet.report.viewer.summary import Summary
from ramet.report.viewer.tail import Records, parsed, stamp_of
from ramet.report.viewer.tokens import TokenTexts
from ramet.runs.folder import check_format, step_of
from ramet.runs.setups import SETUPS, Setup, read_setups, setup_at

_DEPTH = 3
_WATCHED = ("config.yaml", SETUPS, "metrics.jsonl", "comparison.json")
_EVALUATED = "rollouts/validation_000000.jsonl"
"""The one file that grows while an evaluation goes on."""


class ViewedRun:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.metrics = Records(path / "metrics.jsonl")
        self.ledger = Records(path / "ledger.jsonl")
        self.index = Index(path / "rollouts")
        self._activity = Activity(path)
        self._vocabulary = TokenTexts(path / "tokenizer.json")
        self._setups: tuple[object, list[Setup]] = (None, [])
        self._rows: tuple[object, dict[str, str]] = (None, {})
        self._history = RunHistory({})
        self._diagnosed = self.metrics.lines
        self._num_diagnosed = 0

    @property
    def config(self) -> dict[str, Any]:
        return self.setups[-1].config

    @property
    def setups(self) -> list[Setup]:
        """Masked again, as an earlier release found fewer secrets."""
        stamp = stamp_of(self.path / "config.yaml"), stamp_of(self.path / SETUPS)
        if stamp != self._setups[0]:
            self._setups = stamp, [replace(each, config=masked_config(each.config)) for each in self._read_setups()]
        return self._setups[1]

    def setups_with_rows(self) -> list[Setup]:
        """With the fingerprint of the training rows that a checkpoint has, as earlier releases saved no other."""
        stamp = stamp_of(self.path / "checkpoints")
        if stamp != self._rows[0]:
            self._rows = stamp, {}
            with suppress(OSError, LookupError, TypeError, ValueError):
                state = parsed(max(self.path.glob("checkpoints/step_*/state.json")).read_bytes())
                checksums = state["data"]["identity"]["checksum of the rows"]
                self._rows = stamp, {"the rows' checksum": "+".join(f"{each:08x}" for each in checksums)}
        first, *later = self.setups
        return [replace(first, fingerprints=first.fingerprints | self._rows[1]), *later]

    def secrets(self) -> set[str]:
        """Those that an earlier release has left in the config, and perhaps in the records."""
        return set[str]().union(*(secrets_in_config(each.config) for each in self._read_setups()))

    def _read_setups(self) -> list[Setup]:
        config = _saved_config(self.path)
        with suppress(ConfigError, OSError, TypeError):
            return read_setups(self.path, config) or [Setup(config, {})]
        return [Setup(config, {})]

    def check(self) -> None:
        config = _saved_config(self.path)
        if config:
            check_format(config["format_version"], self.path)

    def listing(self) -> dict[str, Any]:
        """`stamp` changes whenever the overview or the metrics may have."""
        # First, so that a run that is said to have ended comes with all that it wrote.
        state = self._activity.state()
        stamps = [stamp_of(self.path / name) for name in _WATCHED]
        others = [stamp_of(self.path / name) for name in (_EVALUATED, "logs/ramet.log")]
        changed = max(each.changed_ns for each in (*stamps, *others)) / 1e9
        return {"name": self.name, "state": state, "stamp": str(hash((state, *stamps))), "changed": changed}

    def overview(self) -> dict[str, Any]:
        self.check()
        self.metrics.read()
        comparison = None
        with suppress(OSError):
            comparison = parsed((self.path / "comparison.json").read_bytes())
        return {"config": self.config, "findings": list(map(asdict, self._findings())), "comparison": comparison}

    def _findings(self) -> list[Finding]:
        """The history takes only the new lines, unless the metrics were cut back or the config has changed."""
        config = self.config
        lines = self.metrics.lines
        if self._history.config is not config or self._diagnosed is not lines:
            self._history = RunHistory(config)
            self._diagnosed = lines
            self._num_diagnosed = 0
        for line in lines[self._num_diagnosed :]:
            self._history.add(line)
        self._num_diagnosed = len(lines)
        return findings(self._history) if config else []

    def detail(self, group: Summary) -> dict[str, Any]:
        self._vocabulary.refresh()
        config = setup_at(self.setups, max(0, step_of(Path(group.file)))).config
        return group_detail(self.index.bytes_of(group), group.identity["group_id"], config, self._vocabulary)


class Runs:
    """A run that appears later in a folder of runs joins them, and a deleted one leaves. A name never changes."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.named: dict[str, ViewedRun] = {}
        self._roots = [path.resolve() for path in paths]
        for given, root in zip(paths, self._roots, strict=True):
            if not root.is_dir():
                raise ConfigError(f"{given} is not a folder" if root.exists() else f"there is no folder {given}")
            if not any(self._folders(root, _DEPTH)):
                raise ConfigError(f"{given} is not a run folder and holds none: no config.yaml has a format_version")
        self.discover()
        for run in self.named.values():
            if run.path in self._roots:
                run.check()

    def discover(self) -> list[ViewedRun]:
        known = [run.path for run in self.named.values()]
        paths = dict.fromkeys([*known, *(path for root in self._roots for path in self._folders(root, _DEPTH))])
        for path in list(paths)[len(known) :]:
            name = _shortest_name(path, [other for other in paths if other != path])
            self.named[name] = ViewedRun(name, path)
        return [run for run in self.named.values() if run.path.is_dir()]

    def pools(self) -> list[Pool]:
        """Of two runs with one seed, the one with more metrics counts."""
        runs = [run for run in self.named.values() if "seed" in run.config]
        runs.sort(key=lambda run: -stamp_of(run.path / "metrics.jsonl").size)
        return pools_of({run.name: run.setups_with_rows() for run in runs})

    def listings(self) -> dict[str, dict[str, Any]]:
        listings = {run.name: run.listing() for run in self.discover()}
        for pool in self.pools():
            for name in listings.keys() & pool.runs.values():
                listings[name] |= {"pool": min(pool.runs.values()), "label": pool.label}
            for name in listings.keys() & pool.repeats:
                listings[name]["repeats"] = pool.repeats[name]
        return listings

    def _folders(self, path: Path, depth: int) -> Iterator[Path]:
        with suppress(OSError):
            if self._is_run(path):
                yield path
                if self._is_run(path / "baseline"):
                    yield path / "baseline"
            elif depth:
                for child in sorted(each for each in path.iterdir() if not each.name.startswith(".") and each.is_dir()):
                    yield from self._folders(child, depth - 1)

    def _is_run(self, path: Path) -> bool:
        # A run writes its log before its config, which waits for the model to load.
        known = any(run.path == path for run in self.named.values())
        return known or (path / "logs" / "ramet.log").is_file() or bool(_saved_config(path))


def _saved_config(folder: Path) -> dict[str, Any]:
    try:
        config = yaml.load((folder / "config.yaml").read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (OSError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) and "format_version" in config else {}


def _shortest_name(path: Path, others: Sequence[Path]) -> str:
    for length in range(2 if path.name == "baseline" else 1, len(path.parts)):
        if all(other.parts[-length:] != path.parts[-length:] for other in others):
            return "/".join(path.parts[-length:])
    return str(path)

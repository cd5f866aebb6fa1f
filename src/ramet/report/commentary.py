"""Prints the diagnosis: each warning as it arises, and all that holds at the end."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ramet.errors import describe
from ramet.report.diagnosis import Finding, RunHistory, findings
from ramet.report.diagnosis.judges import position_bias

logger = logging.getLogger(__name__)

_REPEAT_FACTOR = 10

_Subject: TypeAlias = tuple[str, str | None, str]


class Commentary:
    def __init__(self, config: Mapping[str, Any], earlier: Iterable[Mapping[str, Any]] = ()) -> None:
        self._history: RunHistory | None = RunHistory(config)
        self._said: dict[_Subject, tuple[int, Finding]] = {}
        for line in earlier:
            self._history.add(line)

    def hear(self, line: Mapping[str, Any]) -> None:
        """A warning that lasts is said again once the run is ten times as long."""
        if self._history:
            self._history.add(line)
        if line["split"] != "train":
            return
        for finding in self._findings():
            said_at, _ = self._said.get(_subject(finding), (0, None))
            if finding.severity == "warning" and line["step"] >= _REPEAT_FACTOR * said_at:
                self._said[_subject(finding)] = line["step"], finding
                logger.warning("%s", _paragraph(finding))

    def conclude(self) -> None:
        found = self._findings()
        if found:
            present = set(map(_subject, found))
            logger.info("%s", summary(found, [said for key, (_, said) in self._said.items() if key not in present]))

    def _findings(self) -> list[Finding]:
        """Environments name metrics as they like, and no surprise among those may end a run."""
        try:
            return findings(self._history) if self._history else []
        except Exception as error:
            self._history = None
            logger.warning("The diagnosis failed, and the run goes on without it: %s.", describe(error), exc_info=error)
            return []


class BiasWatch:
    """For a judge that is served, and so has no run to diagnose it. It warns once."""

    def __init__(self, judge: str, settings: Mapping[str, Any]) -> None:
        self._judge = judge
        self._settings = settings
        self._lead = self._count = 0.0
        self._said = False

    def hear(self, metrics: Mapping[str, float]) -> None:
        self._lead += metrics.get("num_net_first", 0)
        self._count += metrics.get("num_verdicts", 0)
        words = position_bias(self._judge, self._settings, self._lead, self._count, "so far")
        if words and not self._said:
            self._said = True
            logger.warning("%s. %s\n  %s", *words)


def summary(found: Sequence[Finding], earlier: Sequence[Finding] = ()) -> str:
    count = sum(finding.severity == "warning" for finding in found) + len(earlier)
    lines = [f"\nDiagnosis: {count or 'no'} {'warning' if count == 1 else 'warnings'}."]
    lines += [f"- {_paragraph(finding)}" for finding in found]
    lines += [f"- Earlier in the run: {_paragraph(finding)}" for finding in earlier]
    return "\n".join([*lines, ""])


def _subject(finding: Finding) -> _Subject:
    return finding.topic, finding.env, finding.title


def _paragraph(finding: Finding) -> str:
    heading = f"{finding.title} in {finding.env}" if finding.env else finding.title
    return "\n  ".join(filter(None, [f"{heading}. {finding.evidence}", finding.advice]))

"""Says the diagnosis aloud: each warning as it arises, and all that holds at the end."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from ramet.report.diagnosis import Case, Finding, findings

logger = logging.getLogger(__name__)

_REPEAT_FACTOR = 10


class Commentary:
    def __init__(self, config: Mapping[str, Any], earlier: Iterable[Mapping[str, Any]] = ()) -> None:
        self._case = Case(config)
        self._said_at: dict[tuple[str, str], int] = {}
        for line in earlier:
            self._case.add(line)

    def hear(self, line: Mapping[str, Any]) -> None:
        """A warning that lasts is said again once the run is ten times as long."""
        self._case.add(line)
        for finding in findings(self._case) if line["split"] == "train" else ():
            key = finding.topic, finding.metric
            if finding.severity == "warning" and line["step"] >= _REPEAT_FACTOR * self._said_at.get(key, 0):
                self._said_at[key] = line["step"]
                logger.warning("%s", _paragraph(finding))

    def conclude(self) -> None:
        if found := findings(self._case):
            logger.info("%s", summary(found))


def summary(found: list[Finding]) -> str:
    count = sum(finding.severity == "warning" for finding in found)
    verdict = {0: "nothing looks wrong", 1: "1 warning"}.get(count, f"{count} warnings")
    return "\n".join([f"\nDiagnosis: {verdict}.", *(f"- {_paragraph(finding)}" for finding in found), ""])


def _paragraph(finding: Finding) -> str:
    heading = f"{finding.title} in {finding.env}" if finding.env else finding.title
    return "\n  ".join(filter(None, [f"{heading}. {finding.evidence}", finding.advice]))

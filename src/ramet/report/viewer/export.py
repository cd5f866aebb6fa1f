"""The page with the server's answers inside it, as one file."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from random import Random
from typing import Any

import msgspec

from ramet.redaction import credentials_in, hiding, masked_json, secrets_in
from ramet.report.viewer.page import page
from ramet.report.viewer.runs import Runs, ViewedRun
from ramet.report.viewer.summary import Summary
from ramet.runtime.encoding import dumps, loads

ROLLOUT_BYTES = 48 << 20
"""Before compression. A browser unpacks and parses all of it when the file is opened."""


@dataclass(frozen=True, slots=True)
class Export:
    html: bytes
    held: int
    total: int
    """`held` of the `total` rollouts are in the file."""


def export(runs: Runs, budget: int = ROLLOUT_BYTES) -> Export:
    answers = {name: _answers(runs.named[name], listing) for name, listing in runs.listings().items()}
    groups = list(_fair_order(runs))
    held = 0
    for run, group in groups:
        if group.end - group.start > budget:
            continue
        found = run.detail(group)
        if found["rollouts"]:  # A run that goes on may have deleted the group since it was listed.
            detail = dumps(found)
            answers[run.name]["details"].append([group.file, group.identity["group_id"], msgspec.Raw(detail)])
            budget -= len(detail)
            held += len(group.rewards)
    total = sum(len(group.rewards) for _, group in groups)
    content = dumps({"runs": list(answers.values()), "held": held, "total": total})
    # The file is made to be shared, and its runs may come from before a secret was known to be one.
    secrets = secrets_in(dict(os.environ)).union(credentials_in(content.decode()))
    with hiding(secrets.union(*(run.secrets() for run in runs.named.values()))):
        return Export(page(masked_json(content, loads, dumps)), held, total)


def _answers(run: ViewedRun, listing: dict[str, Any]) -> dict[str, Any]:
    return {
        "listing": listing,
        "overview": run.overview(),
        "metrics": run.metrics.since(limit=None),
        "ledger": run.ledger.since(limit=None),
        "groups": run.index.since(whole=True),
        "details": [],
    }


def _fair_order(runs: Runs) -> Iterator[tuple[ViewedRun, Summary]]:
    """A random group of every step, then another, so that whatever fits is a sample of the whole run."""
    files: defaultdict[tuple[str, str], list[tuple[ViewedRun, Summary]]] = defaultdict(list)
    for run in runs.named.values():
        for _, group in run.index.announced_after(0):
            files[run.name, group.file].append((run, group))
    random = Random(0)
    piles = [random.sample(files[key], len(files[key])) for key in random.sample(sorted(files), len(files))]
    return (entry for layer in zip_longest(*piles) for entry in layer if entry)

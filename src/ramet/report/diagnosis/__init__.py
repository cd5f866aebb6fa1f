"""Why a run does or does not learn, in words.

Findings are a function of `metrics.jsonl` and the saved config alone, so the terminal, `ramet check` and the viewer
agree, and any run folder can be diagnosed later.
"""

from ramet.report.diagnosis import faults, judges, signal, timing, trends
from ramet.report.diagnosis.history import Finding, RunHistory

__all__ = ["Finding", "RunHistory", "findings"]

# Causes come before their effects.
_RULES = (
    faults.sampler_mismatch,
    faults.stale_rollouts,
    faults.lost_prompts,
    judges.bad_judges,
    faults.tool_errors,
    faults.truncation,
    signal.no_spread,
    signal.entropy_collapse,
    signal.rare_environment,
    trends.reward_hacking,
    trends.length_growth,
    trends.no_progress,
    timing.time_spent,
)


def findings(history: RunHistory) -> list[Finding]:
    """What holds at the latest step, warnings first."""
    found = [finding for rule in _RULES for finding in rule(history)]
    return sorted(found, key=lambda finding: finding.severity != "warning")

"""Rules on group judges."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ramet.report.diagnosis.history import Finding, RunHistory, Span, surely_above

_FEW = 12


def bad_judges(history: RunHistory) -> Iterator[Finding]:
    for span in history.played():
        for judge in span.judges():
            settings = (history.setting("judges") or {}).get(judge, {})
            yield from _failures(history, span, judge, settings)
            yield from _position_bias(history, span, judge, settings)
            yield from _length_bias(history, span, judge)


def _failures(history: RunHistory, whole: Span, judge: str, settings: Mapping[str, Any]) -> Iterator[Finding]:
    span, failed, count = _recent(history, whole, judge, "num_failed", "num_comparisons", 16)
    if not count or not surely_above(failed / count, count, 0.1):
        return
    evidence = f"{failed:.0f} of its {count:.0f} comparisons in {span.when} gave no verdict."
    advice = f"The log has the first one's cause. If it is slow, raise judges.{judge}.timeout_s."
    if settings.get("model") and settings.get("verdict") == "text":
        advice += f" If its verdicts are cut off, raise judges.{judge}.max_new_tokens."
        if settings.get("type") == "pairwise":
            advice += f" If it cannot keep to the form, set judges.{judge}.verdict to probabilities."
    title = f"The judge {judge!r} often fails"
    yield Finding.at(span, "judge_failures", f"judge/{judge}/failure_rate", title, evidence, advice)


def _position_bias(history: RunHistory, whole: Span, judge: str, settings: Mapping[str, Any]) -> Iterator[Finding]:
    span, lead, count = _recent(history, whole, judge, "num_net_first", "num_verdicts", 100)
    words = position_bias(judge, settings, lead, count, f"in {span.when}")
    if words:
        yield Finding.at(span, "judge_bias", f"judge/{judge}/position_bias", *words)


def position_bias(
    judge: str, settings: Mapping[str, Any], lead: float, count: float, when: str
) -> tuple[str, str, str] | None:
    """The title, the evidence and the advice, if the first answer's lead in `count` verdicts shows one."""
    if not _leans(lead, count, 0.5):
        return None
    evidence = (
        f"It prefers whichever answer is shown {'first' if lead > 0 else 'second'}: {lead / count:+.2f} over "
        f"{count:.0f} verdicts {when}, where 0 is fair."
    )
    if not settings.get("model"):
        advice = "That becomes reward, unless the judge's own code shows each pair in both orders."
    elif settings.get("both_orders"):
        advice = f"Both orders cancel that, but such verdicts give no signal. Try a stronger judges.{judge}.model."
    else:
        advice = f"That becomes reward. Set judges.{judge}.both_orders to cancel it."
    return f"The judge {judge!r} has a position bias", evidence, advice


def _length_bias(history: RunHistory, whole: Span, judge: str) -> Iterator[Finding]:
    span, lead, count = _recent(history, whole, judge, "num_net_longer", "num_rankings", 50)
    if not _leans(lead, count, 0.7):
        return
    evidence = (
        f"Of two answers it prefers the {'longer' if lead > 0 else 'shorter'} {(1 + abs(lead) / count) / 2:.0%} of the "
        f"time, over {count:.0f} groups in {span.when}."
    )
    advice = f"Unless that is meant, tell it in judges.{judge}.default_principle that length is no merit"
    advice += ", or offset it with shaping.length_penalty." if lead > 0 else "."
    title = f"The judge {judge!r} has a length bias"
    yield Finding.at(span, "judge_bias", f"judge/{judge}/length_bias", title, evidence, advice)


def _recent(
    history: RunHistory, whole: Span, judge: str, part: str, among: str, needed: int
) -> tuple[Span, float, float]:
    span = history.recent(whole, whole.values(f"judge/{judge}/{among}"), needed)
    return span, span.total(f"judge/{judge}/{part}"), span.total(f"judge/{judge}/{among}")


def _leans(lead: float, count: float, bound: float) -> bool:
    """Each case adds at most 1 either way, so a fair judge's lead deviates by at most the root of their number."""
    return count >= _FEW and abs(lead) > max(bound * count, 3 * math.sqrt(count))

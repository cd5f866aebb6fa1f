"""Reads the reply of `/v1/completions` or `/inference/v1/generate`, whole or streamed."""

from dataclasses import replace
from typing import Any

from ramet.errors import RunError, Unreachable, describe, is_transient
from ramet.records import FinishReason
from ramet.runtime.http.client import HttpResponse

_EVENT = b"data:"


def is_keep_alive(data: bytes) -> bool:
    """Whether a part of a stream holds only comments, which a server may send although its engine is hung."""
    return all(line.startswith(b":") for line in data.splitlines() if line)


def choices_in(answer: HttpResponse) -> list[Any]:
    """The one choice, or its pieces in their order."""
    _refuse_failure(answer)
    events = [line.removeprefix(_EVENT).strip() for line in answer.body.splitlines() if line.startswith(_EVENT)]
    choices = []
    for body in [event for event in events if event != b"[DONE]"] or [answer.body]:
        part = replace(answer, body=body)
        found = part.json()
        # A stream has begun with the status 200 by the time that its request is refused.
        if "error" in found:
            _refuse_failure(replace(part, status=found["error"]["code"]))
        choices += found.get("choices", [])
    if not choices:
        raise Unreachable(answer.complaint())
    return choices


def sampled(choices: list[Any], server: str) -> tuple[tuple[int, ...], tuple[float, ...], FinishReason]:
    """The ids, their log-probabilities, and why they end."""
    try:
        ids = tuple(token for choice in choices for token in choice["token_ids"])
        logprobs = tuple(float(each) for choice in choices for each in _logprobs_in(choice["logprobs"]))
        stop: FinishReason = "stop_string" if isinstance(choices[-1].get("stop_reason"), str) else "end_token"
        reasons: dict[str, FinishReason] = {"length": "length", "stop": stop}
        return ids, logprobs, reasons[choices[-1]["finish_reason"]]
    except (LookupError, TypeError) as error:
        raise Unreachable(f"{server} gave no tokens or no finish ({describe(error)})") from error


def _logprobs_in(logprobs: dict[str, Any]) -> list[float]:
    if "content" in logprobs:
        return [each["logprob"] for each in logprobs["content"]]
    return list(logprobs["token_logprobs"])


def _refuse_failure(answer: HttpResponse) -> None:
    # The 404 is for an adapter, which a restarted server lacks.
    if answer.status == 404 or is_transient(answer.status):
        raise Unreachable(answer.complaint())
    if answer.status >= 300:
        raise RunError(answer.complaint())

"""Another server's `/compare` as a strategy: NeMo Gym's `genrm_compare`, or `ramet serve`.

Neither says whether a comparison failed through an outage, so each that fails is taken for one.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ramet.chat import responses as responses_api
from ramet.errors import NotScored
from ramet.judges.base import Comparison, Response
from ramet.judges.verdicts import tie_broken
from ramet.records import Message
from ramet.redaction import masked
from ramet.runtime.http.client import Client

_KEYS = ("score_1", "score_2", "ranking")
_GYMS_DEFAULT_VERDICT = (3.0, 3.0, 3.5)
"""What Gym records for a judge that gave no verdict. A real ranking is a whole number."""


class RemoteJudge:
    def __init__(self, client: Client, max_retries: int) -> None:
        self._client = client
        self._attempts = 1 + max_retries

    async def compare(
        self,
        conversation: Sequence[Message],
        responses: Sequence[Response],
        principle: str | None,
        reference: str | None,
    ) -> Comparison:
        request = {
            "conversation_history": [{key: message[key] for key in ("role", "content")} for message in conversation],
            "response_objs": list(map(_response_object, responses)),
            "principle": principle,
            "reference": reference,
        }
        body = (await self._client.post("/compare", masked(request), attempts=self._attempts)).json()
        try:
            rewards = body["rewards"]
            verdicts = body.get("comparison_results") or []
            metrics = body.get("metrics") or {}
            if "num_failed" in metrics:
                return Comparison(rewards, metrics, verdicts, body.get("error"), met_outage=bool(metrics["num_failed"]))
            return _without_default_verdicts(rewards, verdicts, metrics)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise NotScored(f"its reply is no comparison: {body!r:.200}") from error


def _response_object(response: Response) -> dict[str, Any]:
    message = {"role": "assistant", "content": response.answer, "reasoning_content": response.reasoning}
    return {"output": responses_api.items_of([message]), "usage": {"output_tokens": response.num_tokens}}


def _without_default_verdicts(
    rewards: Sequence[float], verdicts: Sequence[Mapping[str, Any]], metrics: Mapping[str, float]
) -> Comparison:
    """Take the made-up ties out of each reward's mean, and keep whatever terms were added to it."""
    real = [verdict for verdict in verdicts if tuple(map(verdict.get, _KEYS)) != _GYMS_DEFAULT_VERDICT]
    corrected: list[float | None] = list(rewards)
    if len(real) < len(verdicts):
        for index, reward in enumerate(rewards):
            kept = _scores_of(index, real)
            corrected[index] = reward - fmean(_scores_of(index, verdicts)) + fmean(kept) if kept else None
    gaps = (first - second for first, second in map(_rewards_of, real))
    counts = {
        "num_comparisons": len(verdicts),
        "num_failed": len(verdicts) - len(real),
        "num_verdicts": len(real),
        "num_net_first": sum((gap > 0) - (gap < 0) for gap in gaps),
    }
    error = "the server's judge gave no verdict" if counts["num_failed"] else None
    return Comparison(corrected, {**metrics, **counts}, real, error, met_outage=error is not None)


def _rewards_of(verdict: Mapping[str, Any]) -> tuple[float, float]:
    first, second, ranking = (verdict[key] for key in _KEYS)
    return tie_broken(first, second, ranking, weight=1)


def _scores_of(index: int, verdicts: Sequence[Mapping[str, Any]]) -> list[float]:
    sides = (zip((each["response_i"], each["response_j"]), _rewards_of(each), strict=True) for each in verdicts)
    return [score for pair in sides for member, score in pair if member == index]

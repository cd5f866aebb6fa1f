"""Learns from an endpoint's refusals which fields it takes. No change that it makes alters what is sampled."""

from collections.abc import Set
from typing import Any

_NEUTRAL = {"temperature": 1, "top_p": 1}


class ApiDialect:
    def __init__(self) -> None:
        self._dropped: set[str] = set()
        self._limit_key = "max_tokens"

    def adapted(self, request: dict[str, Any]) -> dict[str, Any]:
        return {
            self._limit_key if key == "max_tokens" else key: value
            for key, value in request.items()
            if key not in self._dropped or value != _NEUTRAL.get(key, value)
        }

    def learn_from(self, complaint: str, sent: dict[str, Any], optional: Set[str]) -> None:
        """Hosted services refuse vLLM's options, and reasoning models `max_tokens` and any other sampling."""
        if "max_tokens" in sent and "max_completion_tokens" in complaint and "support" in complaint.lower():
            self._limit_key = "max_completion_tokens"
        self._dropped |= {key for key in sent.keys() & {*optional, *_NEUTRAL} if key in complaint}

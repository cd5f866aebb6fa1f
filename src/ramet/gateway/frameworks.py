"""What Ramet knows of agent frameworks: how they find the gateway, and how they give up."""

import re

from ramet.errors import describe
from ramet.runtime.telemetry import opt_outs

_TURN_LIMITS = re.compile(r"\b(MaxTurnsExceeded|GraphRecursionError|\w+CallLimitExceededError|UsageLimitExceeded):")
"""Those of openai-agents, LangGraph, LangChain and pydantic-ai."""


def client_variables(base_url: str) -> dict[str, str]:
    """For an agent program. Anthropic's client adds `/v1` itself."""
    return opt_outs() | {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": "unused",
    }


def is_turn_limit(error: Exception) -> bool:
    """Whether a framework's own limit has ended the agent. A program's error quotes its last lines."""
    return _TURN_LIMITS.search(describe(error)) is not None

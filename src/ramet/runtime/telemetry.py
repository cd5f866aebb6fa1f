"""Switches off the libraries and agent frameworks that report to their makers by default."""

import os
import sys

_AGENTS_TRACING = "OPENAI_AGENTS_DISABLE_TRACING"
_OPT_OUTS = {
    _AGENTS_TRACING: "1",
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",  # browser-use and Chroma
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HAYSTACK_TELEMETRY_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MEM0_TELEMETRY": "False",
}


def opt_outs() -> dict[str, str]:
    """Environment variables, with the user's value for each one that is set."""
    return {name: os.environ.get(name, value) for name, value in _OPT_OUTS.items()}


def switch_off_telemetry() -> None:
    """In this process, and so in those that it starts."""
    # openai-agents reads its variable only once, and a notebook may have tried the agent before it trains it.
    switch = getattr(sys.modules.get("agents.tracing"), "set_tracing_disabled", None)
    if switch and _AGENTS_TRACING not in os.environ:
        switch(True)
    os.environ.update(opt_outs())

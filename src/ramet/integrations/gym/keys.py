"""Which top-level keys under `env.nemo_gym` have an effect."""

from collections.abc import Iterable
from difflib import get_close_matches

from ramet.errors import Problem
from ramet.integrations.gym.settings import KEY, GymSettings
from ramet.integrations.gym.shard_settings import SHARDING_KEYS

# Gym's own top-level keys that Ramet honours, or that its servers read.
_GYM_KEYS = (
    *("disallowed_ports", "port_range_low", "port_range_high", "server_spinup_timeout_seconds", "uv_venv_dir"),
    *("skip_verification", "skip_verification_reward", "ray_head_node_address", "cache_dir", "results_dir"),
    *("hf_token", "observability_enabled", "model_call_capture_dir", "nemo_gym_log_dir"),
)


def unused_keys(keys: Iterable[str], mentioned: str, entries: Iterable[str]) -> dict[str, Problem]:
    """The problem with each top-level key that is neither Gym's own nor interpolated in the text `mentioned`."""
    known = [*GymSettings.model_fields, *SHARDING_KEYS, *_GYM_KEYS]
    problems = {}
    for key in sorted(set(keys).difference(known)):
        is_interpolated = f"${{{key}" in mentioned or f"select:{key}" in mentioned
        if key.startswith("policy_") or not is_interpolated:
            (nearest,) = get_close_matches(key, [*known, *entries], 1, 0)
            problems[key] = Problem(f"{KEY}.{key}", f"nothing uses this key; did you mean {nearest}?")
    return problems

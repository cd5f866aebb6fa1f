"""Which top-level keys under `env.nemo_gym` have an effect."""

from collections.abc import Iterable
from difflib import get_close_matches

from ramet.integrations.gym.settings import GymSettings
from ramet.integrations.shards.plan import SHARDING_KEYS

# Gym's own top-level keys that Ramet honours, or that its servers read.
_GYM_KEYS = (
    *("disallowed_ports", "port_range_low", "port_range_high", "server_spinup_timeout_seconds", "uv_venv_dir"),
    *("skip_verification", "skip_verification_reward", "ray_head_node_address", "cache_dir", "results_dir"),
    *("hf_token", "observability_enabled", "model_call_capture_dir", "nemo_gym_log_dir"),
)


def unused_keys(keys: Iterable[str], mentioned: str, entries: Iterable[str]) -> dict[str, str]:
    """The problem with each top-level key that is neither Gym's own nor interpolated in the text `mentioned`."""
    known = [*GymSettings.model_fields, *SHARDING_KEYS, *_GYM_KEYS]
    near = [*known, *entries]
    return {
        key: f"env.nemo_gym.{key}: nothing uses this key; did you mean {get_close_matches(key, near, 1, 0)[0]}?"
        for key in sorted(keys)
        if key not in known
        and (key.startswith("policy_") or not any(f"{before}{key}" in mentioned for before in ("${", "select:")))
    }

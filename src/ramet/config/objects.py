"""Python objects in a config: wrapped on the way in, and refused where they cannot work."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from ramet.config.schema import Config
from ramet.data.settings import is_rows
from ramet.errors import Problem, masking_errors
from ramet.records import PythonObject
from ramet.runtime.objects import held, hold, is_object, release, secrets_of_object
from ramet.settings import flattened

_TO_WORKERS = (
    "Define functions and classes at the top of a module and import them from there, and give them plain values as args"
)


def with_objects_held(config: Mapping[str, Any], stack: AsyncExitStack) -> dict[str, Any]:
    """A copy with a `PythonObject` for each object, which can be found by its reference until `stack` closes."""
    known: dict[int, PythonObject] = {}

    def wrapped(value: Any, keys: tuple[Any, ...]) -> Any:
        has_rows = keys[:2] in (("data", "train"), ("data", "validation")) and is_rows(value, keys[-1])
        # In `args`, a subclass such as `Counter` is the user's own object.
        is_walked = "args" not in keys[:-1] or type(value) in (dict, list, tuple) or OmegaConf.is_config(value)
        if OmegaConf.is_list(value):
            value = list(value)
        if isinstance(value, Mapping) and is_walked:
            return {key: wrapped(item, (*keys, key)) for key, item in value.items()}
        if isinstance(value, list | tuple) and is_walked and not has_rows:
            return [wrapped(item, (*keys, index)) for index, item in enumerate(value)]
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if isinstance(value, str | int | float | os.PathLike | None):
            return value
        if id(value) not in known:
            known[id(value)] = hold(value, is_rows=has_rows)
            stack.callback(release, known[id(value)])
            stack.enter_context(masking_errors(secrets_of_object(value)))
        return known[id(value)]

    return dict(wrapped(config, ()))


def lost_objects(values: dict[str, Any]) -> Iterator[Problem]:
    """A saved config only describes them."""
    for key, value in flattened(values):
        if is_object(value) and not held(value):
            yield Problem(
                key,
                f"was the {value.rpartition('>')[0].removeprefix('<python ')} in the Python program that started the "
                "run, and a saved config cannot hold that. Run the program again with the same run_dir, or name a "
                "file in its place",
            )


def misplaced_objects(config: Config) -> Iterator[Problem]:
    """Those that a setting of any type has let in."""
    for key, value in flattened(config.model_dump()):
        if isinstance(value, PythonObject):
            yield Problem(key, f"should be text, a number, a list or a mapping, not {value!r}")


def unreachable_objects(config: Config) -> Iterator[Problem]:
    values = dict(flattened(config.model_dump()))
    for prefix, cause in _in_workers(config):
        for key, value in values.items():
            if f"{key}.".startswith(f"{prefix}.") and is_object(value):
                reason = f"{held(value) or value} exists only in this process, and {cause} needs it in another"
                yield Problem(key, f"{reason}. {_TO_WORKERS}; or do without {cause}")


def _in_workers(config: Config) -> Iterator[tuple[str, str]]:
    """The keys whose code runs in another process, each with the setting that causes this."""
    for name, settings in config.env.named.items():
        if config.env.is_on_a_shard(name):
            yield f"env.{name}", "env.nemo_gym.shards"
        elif settings.server:
            yield f"env.{name}", "server: true"
        elif settings.grader_timeout_s is not None:
            for key in ("reward", "group_reward", "reward_funcs", "args"):
                yield f"env.{name}.{key}", "grader_timeout_s"
    if config.policy.dtensor_v2_cfg.enabled:
        yield "loss_fn", "policy.dtensor_v2_cfg.enabled"

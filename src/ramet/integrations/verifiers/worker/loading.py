"""Tells which API an environment is written for, and loads it."""

import importlib
import importlib.util
import os
import sys
from importlib import metadata
from pathlib import Path

from ramet.errors import ConfigError
from ramet.integrations.verifiers.worker.base import NO_HOSTED_MODEL, Adapter, WorkerJob

_V1_ONLY = {"eval_taskset": None, "rollouts_per_episode": 1, "client": "eval"}
_CLASSIC_ADVICE = "A classic environment needs verifiers==0.3.1 among its packages"


def load(job: WorkerJob) -> Adapter:
    if importlib.util.find_spec("verifiers") is None:
        raise ConfigError(f"{sys.executable} has no verifiers. Name its `packages`, or a `venv` that has them")
    # Where clients and judges go that name no endpoint. The library's default is a hosted service.
    os.environ.setdefault("PRIME_INFERENCE_URL", job.own_url + NO_HOSTED_MODEL)
    source, _, factory = job.settings["environment_name"].partition(":")
    module = _module_of(source)
    version = metadata.version("verifiers")
    if tuple(int(part) for part in version.split(".")[:2]) >= (0, 4):
        if factory or _is_classic(module):
            raise ConfigError(f"it is written for the classic API, which verifiers {version} lacks. {_CLASSIC_ADVICE}")
        from ramet.integrations.verifiers.worker.v1 import V1

        return V1(job, module)
    if not hasattr(importlib.import_module(module), factory or "load_environment"):
        advice = "" if factory else ". A v1 taskset needs verifiers 0.4"
        raise ConfigError(f"{module} has no {factory or 'load_environment'}{advice}")
    for name, default in _V1_ONLY.items():
        if job.settings[name] != default:
            raise ConfigError(f"{name} has no effect on a classic environment")
    from ramet.integrations.verifiers.worker.classic import Classic

    return Classic(job, module, factory)


def _module_of(source: str) -> str:
    if not source.endswith(".py"):
        return source.rpartition("/")[2].partition("@")[0].replace("-", "_")
    stem = Path(source).stem
    found = importlib.util.find_spec(stem) if stem.isidentifier() else None
    if found is None or found.origin != source:
        raise ConfigError(f"{source} cannot be imported as {stem}; give the file a name that is free for a module")
    return stem


def _is_classic(module: str) -> bool:
    if "." not in module and importlib.util.find_spec(f"verifiers.v1.tasksets.{module}"):
        return False
    try:
        loaded = importlib.import_module(module)
    except (AttributeError, ImportError) as error:
        if (error.name or "").startswith("verifiers") or "'verifiers'" in str(error):
            return True
        raise
    exported = getattr(loaded, "__all__", ["load_environment"])
    return hasattr(loaded, "load_environment") and "load_environment" in exported

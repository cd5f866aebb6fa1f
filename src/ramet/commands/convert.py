"""`ramet convert`: a NeMo RL recipe becomes a config, and a report says what has become of each key."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from ramet.config.keys import ANY_NAME, fields, section_of
from ramet.config.schema import Config
from ramet.config.validate import validate
from ramet.errors import ConfigError
from ramet.integrations.nemo_rl import conversion
from ramet.integrations.nemo_rl.draft import Schema
from ramet.integrations.nemo_rl.report import report
from ramet.integrations.nemo_rl.writing import as_yaml
from ramet.runtime.files import replace_file
from ramet.runtime.terminal import printable


def convert(recipe: Path, overrides: Iterable[str], output: Path | None, gpu_gib: float = 80) -> None:
    template_file = output.resolve().with_name(f"{output.stem}.jinja") if output else None
    converted = conversion.convert(recipe, overrides, schema(), template_file)
    account = printable(_with_memory_plan(converted, gpu_gib))
    if output is None:
        print(as_yaml(converted, None), end="", flush=True)
        print(f"\n{account}", file=sys.stderr)
    else:
        files = {output: as_yaml(converted, output.resolve().parent)}
        if template_file and converted.template:
            files[template_file] = converted.template
        _create(files)
        print(f"{account}\nWrote {' and '.join(map(str, files))}.")


def schema() -> Schema:
    """A recipe has a single `verifiers` environment, whose keys stand directly under `env.vf`."""
    named = {key.replace(f"env.vf.{ANY_NAME}", "env.vf"): field for key, field in fields(Config)}
    fixed = {key: field for key, field in named.items() if ANY_NAME not in key}
    sections = {key for key, field in fixed.items() if section_of(field.annotation)}
    return Schema(fixed, sections, lambda values: validate(values, "train")[1])


def _with_memory_plan(converted: conversion.Conversion, gpu_gib: float) -> str:
    """The report, in which a recipe that does not fit has that left to do."""
    values = _with_local_models(converted.for_memory_plan)
    config = validate(values, "train")[0] if values else None
    if config is None:
        return (
            f"{report(converted)}\nMemory is not planned, which takes a valid policy and each model's config.json on "
            f"this machine.\nRun `ramet check --static --gpu-memory {gpu_gib:g}` on the result."
        )
    from ramet.session.memory import plan_config

    try:
        plan_config(config, list(config.env.named.values()), config.policy.model_name, gpu_gib)
    except ConfigError as error:
        return report(replace(converted, to_do=[*converted.to_do, f"on GPUs of {gpu_gib:g} GB: {error}"]))
    return f"{report(converted)}\nBy the memory plan, it fits GPUs of {gpu_gib:g} GB."


def _with_local_models(values: dict[str, Any]) -> dict[str, Any] | None:
    """With each model named by its folder, or None if one has none. A conversion downloads nothing."""
    values = deepcopy(values)
    (env,) = values["env"].values()
    for model in (values["policy"], *(env[key] for key in ("teacher", "reward_model") if key in env)):
        folder = _folder_of(str(model.get("model_name")))
        if folder is None:
            return None
        model["model_name"] = str(folder)
    return values


def _folder_of(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):  # It is no possible path, or no possible name on the Hub.
        if Path(name, "config.json").is_file():
            return Path(name)
        cached = try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str):
            return Path(cached).parent
    return None


def _create(files: dict[Path, str]) -> None:
    for path in files:
        if path.exists() or path.is_symlink():
            raise ConfigError(f"{path} exists already; remove it, or name another file")
    for path, text in files.items():
        try:
            if not path.parent.exists():
                path.parent.mkdir(parents=True)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from error
        replace_file(path, text.encode())

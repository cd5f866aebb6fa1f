"""Fingerprints of what lies behind a config's paths: code, templates, validation rows and models."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ramet.config.saved import as_saved
from ramet.model.fingerprints import MODEL, model_fingerprint, whole_fingerprint
from ramet.runs.setups import Setup
from ramet.runtime.objects import held
from ramet.session.session import Session
from ramet.settings import flattened

_TEMPLATE_KEYS = (".prompt_file", ".prompt_template")


def named_files(config: Mapping[str, Any]) -> list[Path]:
    """The code and the templates of a saved config's environments, judges, hooks and sources."""
    sections = [config.get(name) for name in ("env", "judges", "shaping", "grpo", "loss_fn")]
    values = dict(flattened([*sections, config["data"].get("sampler")]))
    paths = {Path(f"{value}:".partition(".py:")[0] + ".py") for value in values.values() if ".py:" in f"{value}:"}
    values |= flattened(config["data"], "data")
    paths |= {Path(str(value)) for key, value in values.items() if value and key.endswith(_TEMPLATE_KEYS)}
    # Gym's config may hold a template's text, which is too long a name for `Path.is_file`.
    return sorted(filter(os.path.isfile, paths))


def file_fingerprint(path: Path) -> str:
    return f"{zlib.crc32(path.read_bytes()):08x}"


def _folder_fingerprint(folder: Path) -> str:
    """Without Python's caches, which come and go as the user tries the code."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    listing = repr([(str(path.relative_to(folder)), file_fingerprint(path)) for path in files])
    return f"{zlib.crc32(listing.encode()):08x}"


def setup_of(session: Session, model: str) -> Setup:
    """The model must be on this machine by now, if it ever will be."""
    config = as_saved(session.config)
    config["policy"]["model_name"] = model
    found = {str(path): file_fingerprint(path) for path in named_files(config)}
    for _, value in flattened(config):
        given = held(value)
        if given and given.fingerprint:
            found[value] = given.fingerprint
    for name, tables in session.validation.items():
        limit, rows = session.config.grpo.max_val_samples, sum(map(len, tables))
        sample = [limit] if limit is not None and limit < rows else []
        checksums = repr([*(table.checksum for table in tables), *sample])
        found[f"the validation set {name!r}"] = f"{zlib.crc32(checksums.encode()):08x}"
    for name, judge in session.config.judges.items():
        if judge.calls_a_model and judge.base_url is None and not judge.is_policy:
            found[judge_key(name)] = whole_fingerprint(str(judge.model))
    for name, environment in session.environments.items():
        teacher = environment.settings.teacher
        if teacher and teacher.base_url is None:
            found[f"the teacher of {name!r}"] = whole_fingerprint(teacher.model_name)
    for name, settings in session.config.env.named.items():
        for key in ("files", "check_files"):
            folder = getattr(settings.workspace, key, None)
            if folder:
                found[str(folder)] = _folder_fingerprint(folder)
        if settings.reward_model:
            found[reward_model_key(name)] = whole_fingerprint(settings.reward_model.model_name)
    weights = model_fingerprint(model)
    return Setup(config, found | ({MODEL: weights} if weights else {}))


def reward_model_key(name: str) -> str:
    return f"the reward model of {name!r}"


def judge_key(name: str) -> str:
    return f"the model of the judge {name!r}"

"""The copy of a config that a run folder keeps."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ramet.config.schema import Config

MASK = "<secret>"

_SECRET_KEY = re.compile(r"((api|access|secret|private).?key|token|secret|password|credentials?|authorization)$", re.I)
_URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*):[^/@\s]+(?=@)")


def as_saved(config: Config) -> dict[str, Any]:
    """Every setting, with absolute paths and masked secrets. It is itself a config that can be run."""
    values = config.model_dump(mode="json")
    # An environment's name is no secret's, whatever it ends in.
    return {**_masked(values), "env": {name: _masked(section) for name, section in values["env"].items()}}


def is_secret(key: object) -> bool:
    return _SECRET_KEY.search(str(key)) is not None


def secrets_in(values: Any) -> set[str]:
    """The values under the keys that name a secret, for masking other text. A short one would match too much."""
    leaves = flattened(values)
    return {
        value
        for key, value in leaves
        if isinstance(value, str) and len(value) > 6 and any(map(is_secret, key.split(".")))
    }


def flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list) and value:
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flattened(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _masked(value: Any, *, secret: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, secret=secret or is_secret(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secret=secret) for item in value]
    if secret and value is not None:
        return MASK
    if not isinstance(value, str):
        return value
    # Escaped, so that the text is not interpolated a second time when the copy is run.
    return _URL_PASSWORD.sub(rf"\1:{MASK}", value).replace("${", r"\${")

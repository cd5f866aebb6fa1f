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
    saved: dict[str, Any] = _masked(config.model_dump(mode="json"), free=False, secret=False)
    return saved


def flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list) and value:
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flattened(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _masked(value: Any, *, free: bool, secret: bool) -> Any:
    """Only the `free` keys under an environment's `args` can name a secret; none of Ramet's own does."""
    if isinstance(value, dict):
        return {
            key: _masked(item, free=free or key == "args", secret=secret or (free and bool(_SECRET_KEY.search(key))))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_masked(item, free=free, secret=secret) for item in value]
    if secret and value is not None:
        return MASK
    if not isinstance(value, str):
        return value
    # Escaped, so that the text is not interpolated a second time when the copy is run.
    return _URL_PASSWORD.sub(rf"\1:{MASK}", value).replace("${", r"\${")

"""The copy of a config that a run folder keeps."""

import re
from typing import Any

from ramet.config.schema import Config
from ramet.settings import MASK, is_secret, map_leaves

_URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*):[^/@\s]+(?=@)")


def as_saved(config: Config) -> dict[str, Any]:
    """Every setting, with absolute paths and masked secrets. It is itself a config that can be run."""
    values = config.model_dump(mode="json")
    # The name of an environment or a judge is no secret's, whatever it ends in.
    named = {key: {name: _masked(section) for name, section in values[key].items()} for key in ("env", "judges")}
    return {**_masked(values), **named, "shaping": map_leaves(values["shaping"], _masked)}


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

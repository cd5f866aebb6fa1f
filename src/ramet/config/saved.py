"""The copies of a config that a run folder keeps."""

from typing import Any

from ramet.config.schema import Config
from ramet.records import FORMAT_VERSION
from ramet.redaction import masked_config


def as_saved(config: Config) -> dict[str, Any]:
    """Every setting's value, with absolute paths and masked secrets."""
    return masked_config(_values(config))


def as_runnable(config: Config) -> dict[str, Any]:
    """The same as a config that can be run. What came from an environment variable refers to it again."""

    def spelled(name: object, value: Any, shown: Any) -> Any:
        reference = next((each for each in config.references if each.gave(name, value)), None)
        if reference is not None:
            return reference.text if shown == value else reference.without_default
        if isinstance(shown, dict):
            return {key: spelled(key, *pair) for key, pair in zip(shown, _pairs(value, shown), strict=True)}
        if isinstance(shown, list):
            return [spelled(name, *pair) for pair in zip(value, shown, strict=True)]
        # Escaped, so that the text is not interpolated a second time.
        return shown.replace("${", r"\${") if isinstance(shown, str) else shown

    values = _values(config)
    runnable: dict[str, Any] = spelled(None, values, masked_config(values))
    return runnable


def _values(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json") | {"format_version": FORMAT_VERSION}


def _pairs(value: dict[str, Any], shown: dict[str, Any]) -> "zip[tuple[Any, Any]]":
    return zip(value.values(), shown.values(), strict=True)

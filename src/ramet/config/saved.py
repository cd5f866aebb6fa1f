"""The copies of a config that a run folder keeps."""

from collections.abc import Callable
from typing import Any

from ramet.config.schema import Config
from ramet.config.variables import Reference
from ramet.records import FORMAT_VERSION
from ramet.redaction import masked_config


def as_saved(config: Config) -> dict[str, Any]:
    """Every setting's value, with absolute paths and masked secrets.

    An environment or a judge may take anything from an environment variable, so there the value is only described.
    """

    def described(reference: Reference, shown: Any) -> Any:
        return reference.description if shown == reference.value and reference.may_be_private else shown

    values = _values(config)
    shown = masked_config(values)
    return shown | {key: _spelled(config, key, values[key], shown[key], described, str) for key in ("env", "judges")}


def as_runnable(config: Config) -> dict[str, Any]:
    """The same as a config that can be run. What came from an environment variable refers to it again."""

    def written(reference: Reference, shown: Any) -> str:
        return reference.text if shown == reference.value else reference.without_default

    values = _values(config)
    # Text is escaped, so that it is not interpolated a second time.
    runnable = _spelled(config, None, values, masked_config(values), written, lambda text: text.replace("${", r"\${"))
    return dict(runnable)


def _spelled(
    config: Config,
    name: object,
    value: Any,
    shown: Any,
    of_reference: Callable[[Reference, Any], Any],
    of_text: Callable[[str], str],
) -> Any:
    """`shown` is the masked `value`."""
    reference = next((each for each in config.references if each.gave(name, value)), None)
    if reference is not None:
        return of_reference(reference, shown)
    if isinstance(shown, dict):
        pairs = zip(shown.items(), value.values(), strict=True)
        return {key: _spelled(config, key, own, item, of_reference, of_text) for (key, item), own in pairs}
    if isinstance(shown, list):
        return [_spelled(config, name, *pair, of_reference, of_text) for pair in zip(value, shown, strict=True)]
    return of_text(shown) if isinstance(shown, str) else shown


def _values(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json") | {"format_version": FORMAT_VERSION}

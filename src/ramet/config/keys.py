"""The valid keys of a config, and the one that a wrong key probably means."""

from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from ramet.settings import Settings

# What other trainers call a setting whose name here is too far off to be guessed.
_OTHER_NAMES = {
    "learning_rate": "policy.optimizer.lr",
    "output_dir": "run_dir",
    "beta": "loss_fn.reference_policy_kl_penalty",
    "gradient_checkpointing": "policy.activation_checkpointing",
    "dtype": "policy.precision",
}

ANY_NAME = "<name>"


def section_of(annotation: Any) -> tuple[type[Settings], bool] | None:
    """The settings class inside an annotation, and whether it lies in a mapping under names of the user's choice."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation, False
    for section, is_named in filter(None, map(section_of, get_args(annotation))):
        return section, is_named or get_origin(annotation) is dict
    return None


def fields(model: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key, sections included, depth first."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        found = section_of(field.annotation)
        if found:
            yield from fields(found[0], f"{prefix}{name}.{ANY_NAME}." if found[1] else f"{prefix}{name}.")
    if model.named_section is not None:
        yield from fields(model.named_section, f"{prefix}{ANY_NAME}.")


def nearest(root: type[Settings], location: tuple[str | int, ...], shown_parent: str, others: Iterable[str]) -> str:
    """The valid key nearest to an unknown one, whose section the user knows as `shown_parent` and also has `others`."""
    section, named = root, False
    for part in location[:-1]:
        if named or isinstance(part, int):
            named = False
        elif part not in section.model_fields:
            section = section.named_section or section
        else:
            section, named = section_of(section.model_fields[part].annotation) or (section, named)
    wrong, prefix = str(location[-1]), f"{shown_parent}." if shown_parent else ""

    # A candidate is (name, full key, bonus): a near miss in the same section beats one of equal spelling elsewhere.
    candidates = [(name, prefix + name, 0.15) for name in (*section.model_fields, *others)]
    candidates += [(key.rpartition(".")[2], key, 0.1 * key.startswith(prefix)) for key, _ in fields(root)]
    candidates += [(name, key, 0.05) for name, key in _OTHER_NAMES.items()]

    def closeness(candidate: tuple[str, str, float]) -> tuple[bool, float]:
        name, key, bonus = candidate
        return name == wrong, SequenceMatcher(None, wrong.lower(), name).ratio() + bonus - 0.01 * (ANY_NAME in key)

    return max(candidates, key=closeness)[1]

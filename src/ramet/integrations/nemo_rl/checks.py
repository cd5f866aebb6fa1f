"""The last passes over a draft: idle keys and secrets are taken out, and what `train` would refuse is listed."""

import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ramet.config.validate import validate
from ramet.integrations.nemo_rl.draft import Draft, Fate, nested
from ramet.integrations.nemo_rl.environments import gym_problems
from ramet.integrations.nemo_rl.recipe import MISSING, is_open
from ramet.integrations.nemo_rl.table import Kind
from ramet.redaction import credentials_in, is_secret
from ramet.settings import flattened, map_leaves

_IDLE = "has no effect"
_UNKNOWN = "unknown key"
_REQUIRED_VARIABLE = re.compile(r"(?<!\\)\$\{oc\.env:(\w+)\}")
_WITH_FALLBACK = re.compile(r"\$\{oc\.env:(\w+),(?:'((?:\\'|[^'])*)'|([^${}']*))\}")
_SECRET_VARIABLE = "RECIPE_SECRET_"
# A short text, a special token, a stand-in or an interpolation.
_NO_SECRET = re.compile(r"^.{0,6}$|^<|^dummy| None$|\$\{", re.I)


def withdraw_refused(draft: Draft) -> None:
    """Taking one key out can leave another idle."""
    while sum(draft.withdraw(key, fate) for key, fate in _refused(draft)):
        if draft.value("grpo.stop_at_validation_metric") is None:
            draft.withdraw("grpo.stop_at_validation_threshold", Fate(Kind.NEEDLESS, reason="there is no metric for it"))


def keep_secrets_out(draft: Draft) -> set[str]:
    """A variable takes the place of each, also where the recipe has interpolated it. Returns their names."""
    variables: dict[str, str] = {}
    numbers = count(1)
    texts = [(key, value) for key, value in flattened(nested(draft.values)) if isinstance(value, str)]
    # The shortest first, as a header may only add a word to a key.
    for key, value in sorted(texts, key=lambda text: len(text[1])):
        is_named = is_secret(key.rpartition(".")[2])
        for found in _WITH_FALLBACK.finditer(value) if is_named else ():
            if not _NO_SECRET.search(found[2] or found[3] or "") and found[0] not in variables:
                variables[found[0]] = found[1]
                draft.to_do.append(f"{key}: what it falls back on is not written, so set the variable {found[1]}")
        for secret in [value] if is_named else credentials_in(value):
            if not _NO_SECRET.search(secret) and not any(known in secret for known in variables):
                # A name of our own, since the usual one may be set to another service's key.
                variables[secret] = f"{_SECRET_VARIABLE}{next(numbers)}"
                draft.to_do.append(f"{key}: its secret is not written, so set the variable {variables[secret]} to it")
    anywhere = re.compile("|".join(map(re.escape, sorted(variables, key=len, reverse=True))))

    def hidden(leaf: Any) -> Any:
        return anywhere.sub(lambda found: f"${{oc.env:{variables[found[0]]}}}", leaf) if isinstance(leaf, str) else leaf

    if variables:
        draft.values = {key: map_leaves(value, hidden) for key, value in draft.values.items()}
    return set(variables.values())


def left_to_do(draft: Draft, named_variables: set[str]) -> list[str]:
    values = _plain(draft)
    open_keys = {key: value for key, value in flattened(values) if is_open(value)}
    missing = [f"{key}: needs a value" for key, value in open_keys.items() if value == MISSING]
    unset = {name: key for key, value in open_keys.items() for name in _REQUIRED_VARIABLE.findall(value)}
    missing += [
        f"{key}: needs the variable {name}"
        for name, key in unset.items()
        if name not in os.environ and name not in named_variables
    ]
    gym = values.get("env", {}).get("nemo_gym")
    # A missing file hides some conflicts and makes up others, so those are the probe's to find.
    found = [problem for problem in validate(values, "train")[1] if _IDLE not in problem or problem.startswith("env")]
    found += validate(_probe(draft), "train")[1]
    found += gym_problems(gym) if isinstance(gym, dict) else ()
    known = [problem for problem in found if not _is_about(problem, list(open_keys))]
    return list(dict.fromkeys([*missing, *draft.to_do, *known]))


def _is_about(problem: str, open_keys: list[str]) -> bool:
    key, _, reason = problem.partition(": ")
    section = key.rpartition(".")[0] if reason.startswith(_IDLE) else key
    return any(f"{each}.".startswith(f"{section}.") for each in open_keys)


def _refused(draft: Draft) -> Iterator[tuple[str, Fate]]:
    problems = [problem.partition(": ")[::2] for problem in validate(_probe(draft), "train")[1]]
    # The schema judges a section without its wrong and open values, so there its word on the others is a guess.
    unsure = {key.rpartition(".")[0] for key, reason in problems if reason.startswith("should")}
    for key, reason in problems:
        if reason.startswith(_UNKNOWN):
            yield key, Fate(Kind.LOST, reason="there is no such key here")
        elif reason.startswith(_IDLE) and key.rpartition(".")[0] not in unsure:
            yield key, Fate(Kind.NEEDLESS, reason=f"it {reason}")


def _probe(draft: Draft) -> dict[str, Any]:
    """The draft with a model, data and an environment that are sound wherever it is checked."""
    values = _plain(draft)
    present = {"train": draft.has("data.train"), "validation": draft.validates}
    splits = [split for split in present if present[split] or draft.has("env.vf")]
    return values | {
        "policy": values.get("policy", {}) | {"model_name": "probe"},
        "data": {split: {"dataset": "probe"} for split in splits},
        "env": {"probe": {"type": "math"}},
    }


def _plain(draft: Draft) -> dict[str, Any]:
    values: dict[str, Any] = map_leaves(
        nested(draft.values), lambda leaf: str(leaf) if isinstance(leaf, Path) else leaf
    )
    return values

"""The last passes over a draft: they remove keys without effect and secrets, and list what `train` would refuse."""

import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ramet.errors import Problem
from ramet.integrations.nemo_rl.draft import Draft, Fate, dotted, nested
from ramet.integrations.nemo_rl.environments import gym_problems
from ramet.integrations.nemo_rl.recipe import MISSING, is_open
from ramet.integrations.nemo_rl.table import Kind
from ramet.redaction import credentials_in, is_secret
from ramet.settings import flattened, map_leaves

_REQUIRED_VARIABLE = re.compile(r"(?<!\\)\$\{oc\.env:(\w+)\}")
_WITH_FALLBACK = re.compile(r"\$\{oc\.env:(\w+),(?:'((?:\\'|[^'])*)'|([^${}']*))\}")
_TEMPLATE = "policy.tokenizer.chat_template"
_SECRET_VARIABLE = "RECIPE_SECRET_"
# A short text, a special token, a stand-in or an interpolation.
_NO_SECRET = re.compile(r"^.{0,6}$|^<|^dummy| None$|\$\{", re.I)


def withdraw_refused(draft: Draft) -> None:
    """Taking one key out can leave another without effect."""
    while sum(draft.withdraw(key, fate) for key, fate in _refused(draft)):
        if draft.value("grpo.stop_at_validation_metric") is None:
            draft.withdraw("grpo.stop_at_validation_threshold", Fate(Kind.NEEDLESS, reason="there is no metric for it"))


def keep_secrets_out(draft: Draft) -> set[str]:
    """Replace each secret with a variable, also where the recipe has interpolated it. Returns the variables' names."""
    variables: dict[str, str] = {}
    numbers = count(1)
    texts = [(key, value) for key, value in flattened(nested(draft.values)) if isinstance(value, str)]
    # The shortest first, as a header may only add a word to a key.
    for key, value in sorted(texts, key=lambda text: len(text[1])):
        is_named = is_secret(key.rpartition(".")[2])
        fallbacks = _WITH_FALLBACK.finditer(value) if is_named else ()
        secrets = [value] if is_named else credentials_in(value)
        for found in fallbacks:
            if not _NO_SECRET.search(found[2] or found[3] or "") and found[0] not in variables:
                variables[found[0]] = found[1]
                draft.to_do.append(f"{key}: what it falls back on is not written, so set the variable {found[1]}")
        for secret in secrets:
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
    # A missing file hides some conflicts and makes up others, so those are the probe's to find.
    found = [each for each in draft.schema.problems(values) if not _has_no_effect(each) or each.key.startswith("env")]
    found += draft.schema.problems(_probe(draft))
    gym = values.get("env", {}).get("nemo_gym")
    if isinstance(gym, dict):
        found += gym_problems(gym)
    later = [*open_keys, _TEMPLATE] if draft.template else list(open_keys)
    known = [str(problem) for problem in found if not _is_about(problem, later)]
    lacking = [f"{dotted(key)}: {fate.reason}" for key, fate in draft.fates.items() if fate.kind is Kind.LACKING]
    return list(dict.fromkeys([*missing, *draft.to_do, *lacking, *known]))


def for_memory_plan(draft: Draft) -> dict[str, Any]:
    """A config that takes the draft's GPU memory, and is sound even while that lacks its data or its servers."""
    values, probe = _plain(draft), _probe(draft)
    for env in values.get("env", {}).values():
        for key in ("teacher", "reward_model"):
            model = env.get(key) if isinstance(env, dict) else None
            if isinstance(model, dict) and "model_name" in model:  # Gym's entries may have any name.
                probe["env"]["probe"][key] = model
    return probe | {"policy": values.get("policy", {}), "judges": {}}


def _has_no_effect(problem: Problem) -> bool:
    return problem.reason.startswith("has no effect")


def _is_about(problem: Problem, open_keys: list[str]) -> bool:
    section = problem.key.rpartition(".")[0] if _has_no_effect(problem) else problem.key
    return any(f"{each}.".startswith(f"{section}.") for each in open_keys)


def _refused(draft: Draft) -> Iterator[tuple[str, Fate]]:
    problems = draft.schema.problems(_probe(draft))
    # The schema judges a section without its wrong and open values, so there its word on the others is a guess.
    unsure = {each.key.rpartition(".")[0] for each in problems if each.reason.startswith("should")}
    for problem in problems:
        if problem.reason.startswith("unknown key") and not draft.value(problem.key, True):
            yield problem.key, Fate(Kind.NEEDLESS, reason="it is switched off")
        elif problem.reason.startswith("unknown key"):
            yield problem.key, Fate(Kind.LOST, reason="there is no such key here")
        elif _has_no_effect(problem) and problem.key.rpartition(".")[0] not in unsure:
            yield problem.key, Fate(Kind.NEEDLESS, reason=f"it {problem.reason}")


def _probe(draft: Draft) -> dict[str, Any]:
    """The draft with a model, data and an environment that are sound wherever it is checked."""
    values = _plain(draft)
    present = {"train": draft.has("data.train"), "validation": draft.validates}
    splits = [split for split in present if present[split] or draft.has("env.vf")]
    env: dict[str, Any] = {"type": "sft" if draft.loop == "sft" else "math"}
    if draft.has_teacher:
        env["teacher"] = {"model_name": "probe", "replaces_reward": True}
    return values | {
        "policy": values.get("policy", {}) | {"model_name": "probe"},
        "data": {split: {"dataset": "probe"} for split in splits},
        "env": {"probe": env},
    }


def _plain(draft: Draft) -> dict[str, Any]:
    return dict(map_leaves(nested(draft.values), lambda leaf: str(leaf) if isinstance(leaf, Path) else leaf))

"""The recipe's environments: Gym's, one of `verifiers`, or NeMo RL's own."""

from collections.abc import Iterator, Sequence
from typing import Any

from ramet.errors import ConfigError, Problem
from ramet.integrations.gym.entries import POLICY, kinds_of
from ramet.integrations.gym.settings import unused_keys
from ramet.integrations.nemo_rl import objectives, sources
from ramet.integrations.nemo_rl.draft import Draft, Fate
from ramet.integrations.nemo_rl.recipe import MISSING
from ramet.integrations.nemo_rl.table import Kind
from ramet.integrations.shards.plan import plan
from ramet.settings import flattened

_GYM = "env.nemo_gym"
_GYM_CHECKOUT = "3rdparty/Gym-workspace/Gym"
_TURNS = "grpo.max_rollout_turns"
_ENOUGH_TURNS = 10_000
_POLICY_OVERRIDE = "policy_model is Ramet's gateway, so set this under policy.generation or policy.tokenizer"
_TIMEOUT = "async_rl.rollout_failure.nemo_gym.rollout_timeout_s"


def translate(draft: Draft) -> None:
    if draft.loop == "sft":
        sources.translate(draft, for_gym=False)
        objectives.supervised(draft)
        used = []
    elif draft.get("env.vf"):
        used = _verifiers(draft)
    elif draft.uses_gym:
        used = _gym(draft)
    else:
        used = _own(draft)
    objectives.add_teacher(draft, used)
    draft.needless("Gym is not in use", _TIMEOUT)
    sections = draft.get("env")
    if isinstance(sections, dict):
        unused = [("env", name) for name in sections if name not in used and isinstance(sections[name], dict)]
        draft.needless("no rows go to this environment", *unused)


def _verifiers(draft: Draft) -> list[str]:
    kept = (("data", "shuffle"), ("data", "tokenizer_kwargs"), ("data", "max_input_seq_length"))
    draft.needless("the environment brings its rows", *(key for key in draft.pending("data") if key[:2] not in kept))
    _leave_turns_to_environment(draft)
    draft.pin("policy.generation.parse_reasoning", False, "as in NeMo RL, the whole reply is graded")
    _paths(draft, "env.vf", lists=("packages",), single=("venv",))
    if not (draft.get("env.vf.packages") or draft.get("env.vf.venv")):
        draft.to_do.append("env.vf.packages: name the environment's package and verifiers==0.3.1, or give env.vf.venv")
    return ["vf"]


def _own(draft: Draft) -> list[str]:
    names = sources.translate(draft, for_gym=False)
    for name in names:
        section = ("env", name)
        grader = (*section, "math_verify_impl")
        if draft.get(grader) == "dapo_math_verify":
            draft.derive((*section, "type"), "string_match", grader)
            draft.differences.append(f"env.{name} reads what follows the last `Answer:` with Ramet's own rules.")
        elif name == "reward_model":
            model = draft.get((*section, "model_name"), MISSING)
            draft.derive((*section, "reward_model"), draft.found(model) or model, (*section, "model_name"))
            draft.lose(section, "it tunes NeMo RL's worker for the reward model", Kind.MINOR)
        elif name in ("math", "math_default"):
            draft.derive((*section, "type"), "math")
            grading = f"env.{name} grades the last \\boxed{{}} of an answer, so prompts must ask for one."
            draft.differences.append(grading)
        else:
            draft.lose(section, "this environment is NeMo RL's own code; write it as a reward function or a class")
            draft.derive((*section, "reward"), MISSING)
    draft.pin("policy.generation.parse_reasoning", False, "as in NeMo RL, the whole reply is graded")
    draft.pin(_TURNS, 1, "NeMo RL's default")
    return names


def _gym(draft: Draft) -> list[str]:
    sources.translate(draft, for_gym=True)
    _leave_turns_to_environment(draft)
    _gym_paths(draft)
    if draft.get(f"{_GYM}.shards"):
        draft.pin(f"{_GYM}.routing", "round_robin", "as in NeMo RL; least_in_flight minds the load")
    seconds = draft.get(_TIMEOUT)
    if seconds is not None:
        draft.derive(f"{_GYM}.timeout_s", seconds)
        draft.derive(f"{_GYM}.group_timeout_s", seconds, _TIMEOUT)
    draft.lose(f"{_GYM}.common_overrides.{POLICY}", _POLICY_OVERRIDE)
    key = f"{_GYM}.common_inherited_overlays"
    names = draft.get(key)
    if isinstance(names, list) and POLICY in names:
        draft.derive(key, _without_policy(names), key)
        if names == [POLICY]:
            draft.withdraw(key, Fate(Kind.NEEDLESS, reason="policy_model is Ramet's gateway"))
    draft.needless("it is not set", *(key for key in draft.pending(_GYM) if len(key) == 3 and draft.get(key) is None))
    return ["nemo_gym"]


def _leave_turns_to_environment(draft: Draft) -> None:
    draft.needless("NeMo RL leaves the limit on turns to such an environment", f"{draft.loop}.max_rollout_turns")
    draft.pin(_TURNS, _ENOUGH_TURNS, "as in NeMo RL, the environment ends its episodes")


def _gym_paths(draft: Draft) -> None:
    _paths(draft, _GYM, lists=("config_paths", "search_dirs"), single=("nemo_gym_log_dir", "venv", "vllm_venv"))
    key = f"{_GYM}.shards"
    if isinstance(draft.get(key), list):
        draft.derive(key, [_shard(draft, shard) for shard in draft.get(key)], key)
    checkout = draft.found(_GYM_CHECKOUT)
    if checkout:
        draft.pin(f"{_GYM}.search_dirs", [checkout], "NeMo RL's checkout of Gym")


def _paths(draft: Draft, section: str, *, lists: Sequence[str], single: Sequence[str]) -> None:
    for name in (*lists, *single):
        key = f"{section}.{name}"
        value = draft.get(key)
        if name in lists and isinstance(value, list):
            draft.derive(key, _located(draft, value), key)
        elif name in single and value:
            draft.derive(key, draft.path(value), key)


def _located(draft: Draft, paths: list[Any]) -> list[Any]:
    """What is not found here is left to Gym's search roots, or is the name of a package."""
    return [draft.found(path) or path for path in paths]


def _shard(draft: Draft, shard: Any) -> Any:
    if not isinstance(shard, dict):
        return shard
    if isinstance(shard.get("overrides"), dict) and POLICY in shard["overrides"]:
        draft.to_do.append(f"{_GYM}.shards: {shard.get('name')} overrides {POLICY} in vain; {_POLICY_OVERRIDE}")
    if isinstance(shard.get("config_paths"), list):
        shard = shard | {"config_paths": _located(draft, shard["config_paths"])}
    if isinstance(shard.get("inherited_overlays"), list):
        shard = shard | {"inherited_overlays": _without_policy(shard["inherited_overlays"])}
    return shard


def _without_policy(names: list[Any]) -> list[Any]:
    return [name for name in names if name != POLICY]


def gym_problems(gym: dict[str, Any]) -> Iterator[Problem]:
    """What `train` would say of the converted `env.nemo_gym`, as far as that shows without Gym's files."""
    try:
        planned = plan(gym)
    except ConfigError as error:
        yield from error.problems
        return
    configs = [shard.config for shard in planned.shards] if planned else [gym]
    for config in configs:
        variables = [str(name) for name, value in config.items() if not isinstance(value, dict)]
        for name in unused_keys(variables, repr(config), ()):
            yield Problem(f"{_GYM}.{name}", "remove it, unless one of Gym's files interpolates it")
        for name, entry in config.items():
            if _is_stray(name, entry, config.get("config_paths")):
                yield Problem(f"{_GYM}.{name}", "remove it, unless one of config_paths defines this entry")


def _is_stray(name: str, entry: Any, paths: Any) -> bool:
    """Whether an overlay probably tunes an entry that no file brings. Gym passes over those, and Ramet refuses them."""
    if name == POLICY or not kinds_of(entry):
        return False
    keys = [key.split(".") for key, _ in flattened(entry)]
    if any({"entrypoint", "_copy", "_inherit_from"} & set(key) for key in keys):
        return False
    stems = [str(name).removesuffix("_simple_agent").removesuffix("_resources_server"), *keys[0][1:2]]
    return not any(stem in str(paths) for stem in stems)

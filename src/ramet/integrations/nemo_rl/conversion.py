"""From a recipe to a config. Each leaf gets one fate: from the steps that know it, or else from the table."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from ramet.errors import ConfigError
from ramet.integrations.nemo_rl import algorithm, checks, environments, genrm, hardware, learner, objectives
from ramet.integrations.nemo_rl.differences import differences
from ramet.integrations.nemo_rl.draft import Draft, Fate, Key, Schema, as_key, dotted, is_within, nested
from ramet.integrations.nemo_rl.recipe import LOOPS, is_open, read_recipe
from ramet.integrations.nemo_rl.table import Kind, Rule, rule_at

_OFF_BY_DEFAULT = ("grpo.reward_scaling", "grpo.reward_shaping", "grpo.async_grpo")
# Their `enabled` is a setting here too, or belongs to another program.
_NOT_SWITCHES = (
    *("checkpointing", "policy.generation.colocated", "grpo.length_penalty", "grpo.length_bonus"),
    *("env", "data.tokenizer_kwargs", "policy.tokenizer", "policy.generation.vllm_kwargs", "policy.router_replay"),
)
_OTHER_SWITCHES = (
    *("env.should_use_nemo_gym", "env.use_genrm_compare", "loss_fn.use_kl_in_reward"),
    "policy.generation.colocated.enabled",
)
# Written even at their defaults: a reader looks for them, or their section would vanish without them.
_ALWAYS_WRITTEN = (
    *("grpo.num_prompts_per_step", "grpo.num_generations_per_prompt", "policy.optimizer.lr", "policy.lora.dim"),
    *("policy.lora.alpha", "shaping.reward_scaling.enabled", "shaping.reward_shaping.enabled"),
)


@dataclass(frozen=True, slots=True)
class Conversion:
    """`given` and `fates` have each leaf of the recipe. The config's paths are absolute `Path`s.

    `template` is the text for the file that the config names as its chat template, if that has yet to be written.
    """

    config: dict[str, Any]
    template: str | None
    pins: dict[Key, str]
    given: dict[Key, Any]
    fates: dict[Key, Fate]
    differences: list[str]
    to_do: list[str]
    for_memory_plan: dict[str, Any]


def convert(recipe: Path, overrides: Iterable[str], schema: Schema, template_file: Path | None = None) -> Conversion:
    draft = Draft(read_recipe(recipe, overrides), recipe, schema, template_file)
    objectives.refuse_unsupported(draft)
    _switched_off(draft)
    for part in (learner, hardware, environments, genrm, algorithm):
        part.translate(draft)
    for key in draft.pending():
        draft.fates[key] = _by_table(draft, key)
    algorithm.pin(draft)
    checks.withdraw_refused(draft)
    variables = checks.keep_secrets_out(draft)
    written = [key for key, value in draft.values.items() if not _is_default(schema, key, value)]
    draft.values = {key: draft.values[key] for key in _in_reference_order(schema, written)}
    pins = {key: reason for key, reason in draft.pins.items() if key in draft.values}
    to_do = checks.left_to_do(draft, variables)
    return Conversion(
        config=nested(draft.values),
        template=draft.template,
        pins=pins,
        given=draft.given,
        fates=draft.fates,
        differences=list(differences(draft)),
        to_do=to_do,
        for_memory_plan=checks.for_memory_plan(draft),
    )


def _switched_off(draft: Draft) -> None:
    for key, value in draft.given.items():
        is_switch = key[-1] == "enabled" and len(key) > 1 and not any(is_within(key, each) for each in _NOT_SWITCHES)
        if is_open(value) and (is_switch or dotted(key) in _OTHER_SWITCHES):
            raise ConfigError(f"{dotted(key)}: the conversion needs true or false here; give one as {dotted(key)}=...")
        if is_switch and value is False:
            draft.switched_off(key[:-1])
    for section in _OFF_BY_DEFAULT:
        if not draft.get(f"{section}.enabled"):
            draft.switched_off(section)
    for logger in ("wandb", "mlflow", "swanlab"):
        if not draft.get(f"logger.{logger}_enabled"):
            draft.switched_off(f"logger.{logger}")
    if not draft.get("logger.monitor_gpus"):
        draft.switched_off("logger.gpu_monitoring")
    draft.needless(f"the recipe's algorithm is {draft.loop}", *(loop for loop in LOOPS if loop != draft.loop))


def _by_table(draft: Draft, key: Key) -> Fate:
    value = draft.given[key]
    rule, rest = _rule_for(draft.schema, key)
    target = (*as_key(rule.target), *rest)
    if rule.kind is Kind.MOVED and _is_meaningful(draft.schema, target, value):
        draft.values[target] = value
        draft.pins.pop(target, None)
        return Fate(Kind.MOVED, target)
    if value is None or rule.kind is Kind.MOVED:
        return Fate(Kind.NEEDLESS, reason="it is not set")
    if rule.kind is not Kind.NEEDLESS and value in rule.neutral:
        return Fate(Kind.NEEDLESS, reason="it asks for nothing that differs here")
    if rule.kind is Kind.LOST and _is_idle(draft, key, rule):
        return Fate(Kind.NEEDLESS, reason="it is switched off")
    if rule.kind is Kind.DERIVED:
        return Fate(Kind.LOST, reason=f"it could not be turned into {rule.target}")
    return Fate(rule.kind, reason=rule.reason)


def _is_idle(draft: Draft, key: Key, rule: Rule) -> bool:
    """Whether a switch beside the key turns it off. NeMo RL names the switch of `x_size` as `x` or `use_x`."""
    words = str(key[-1]).split("_")
    stems = ["_".join(words[:length]) for length in range(1, len(words))]
    switches = [form.format(stem) for stem in stems for form in ("{}", "use_{}", "enable_{}", "{}_enabled")]
    if rule.switch and not draft.get((*key[:-1], rule.switch)):
        return True
    return any(draft.get((*key[:-1], name)) is False for name in switches)


def _rule_for(schema: Schema, key: Key) -> tuple[Rule, Key]:
    """The rule of the nearest key above that has one or is a setting here, and the path beneath that key."""
    for depth in range(len(key), 0, -1):
        above, rest = key[:depth], key[depth:]
        name = dotted(above)
        if name in schema.fields and name not in schema.sections:
            return Rule(Kind.MOVED, name), rest
        rule = rule_at(above)
        if rule:
            return rule, rest
    if is_within(key, "env.nemo_gym"):
        return Rule(Kind.MOVED, "env.nemo_gym"), key[2:]
    if str(key[0]).startswith("_"):
        return Rule(Kind.NEEDLESS, reason="it only serves interpolations"), ()
    return Rule(Kind.LOST, reason="there is no such key here"), ()


def _is_meaningful(schema: Schema, target: Key, value: Any) -> bool:
    """An empty value matters where null is a setting's value, and within another program's config."""
    if value is not None and value != {}:
        return True
    field = schema.fields.get(dotted(target))
    if field is None:
        return not is_within(target, "shaping")
    return value is None and NoneType in get_args(field.annotation) and dotted(target) not in schema.sections


def _is_default(schema: Schema, key: Key, value: Any) -> bool:
    field = schema.fields.get(dotted(key))
    if field is None or field.is_required() or dotted(key) in _ALWAYS_WRITTEN:
        return False
    default = field.get_default(call_default_factory=True)
    return bool(value == default) and isinstance(value, bool) == isinstance(default, bool)


def _in_reference_order(schema: Schema, keys: list[Key]) -> list[Key]:
    """A key that the schema does not know comes last in its section."""
    ranks = {name: rank for rank, name in enumerate(schema.fields)}

    def place(key: Key) -> list[int]:
        names = [dotted(key[: depth + 1]) for depth in range(len(key))]
        return [*(ranks[name] for name in names if name in ranks), len(ranks)]

    return sorted(keys, key=place)

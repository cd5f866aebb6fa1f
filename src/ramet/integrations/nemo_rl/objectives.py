"""What the recipe's rollouts teach, if it is not their reward: a row's own messages, or a teacher's tokens."""

from typing import Any

from ramet.errors import ConfigError
from ramet.integrations.nemo_rl.draft import Draft, Key, dotted
from ramet.integrations.nemo_rl.named_sets import MEDIA_SETS
from ramet.integrations.nemo_rl.recipe import MISSING

_BATCH = "policy.train_global_batch_size"
_OPD = "on_policy_distillation"
_TEACHERS = f"{_OPD}.teacher_model_by_agent_name"


def refuse_unsupported(draft: Draft) -> None:
    for section in ("teachers", "loss_fn.projection_matrix_path"):
        if draft.get(section):
            raise ConfigError(f"{section}: the recipe distils off-policy across tokenizers, which Ramet does not do")
    for key, value in draft.given.items():
        if _asks_for_media(key, value):
            raise ConfigError(
                f"{dotted(key)}: is {value}, so the recipe trains on images, audio or video, and Ramet only on text. "
                "If its rows are all text, override this key"
            )


def _asks_for_media(key: Key, value: Any) -> bool:
    section, name = key[0], key[-1]
    if section == "data" and name == "dataset_name":
        return value in MEDIA_SETS
    if section == "data" and name in ("processor", "env_name"):
        return "vlm" in str(value)
    if section == "policy" and "limit_mm_per_prompt" in key:
        return isinstance(value, int) and value > 0
    return section == "policy" and name in ("is_vlm", "is_tokenizer_processor") and value is True


def supervised(draft: Draft) -> None:
    draft.derive("env.sft.type", "sft")
    if draft.get("sft.only_unmask_final"):
        draft.derive("env.sft.only_unmask_final", True, "sft.only_unmask_final")
    draft.derive("grpo.num_prompts_per_step", draft.get(_BATCH, 32), _BATCH)
    batches, size = "sft.val_batches", "sft.val_global_batch_size"
    rows = draft.number(batches, 0) * draft.number(size, 0)
    draft.derive("grpo.max_val_samples", rows if rows > 0 else None, batches, size)


def add_teacher(draft: Draft, names: list[str]) -> None:
    """To each of these environments. Their rewards are only reported, as in NeMo RL."""
    for name in names:
        section = ("env", name, "teacher")
        if draft.loop == "distillation":
            _top_k_teacher(draft, section)
        elif draft.has_teacher:
            _sampled_token_teacher(draft, section)
        else:
            draft.switched_off(_OPD)
            return
        draft.derive((*section, "replaces_reward"), True)


def _top_k_teacher(draft: Draft, section: tuple[str, ...]) -> None:
    model = draft.get("teacher.model_name", MISSING)
    draft.derive((*section, "model_name"), draft.found(model) or model, "teacher.model_name")
    if draft.get("teacher.precision") in ("bfloat16", "float32"):
        draft.derive((*section, "precision"), draft.get("teacher.precision"), "teacher.precision")
    draft.derive((*section, "top_k"), draft.get("distillation.topk_logits_k", 64), "distillation.topk_logits_k")
    kind, weight = draft.get("loss_fn.kl_type", "mixed"), "loss_fn.mixed_kl_weight"
    draft.derive((*section, "kl_type"), kind, "loss_fn.kl_type")
    if kind == "mixed":
        draft.derive((*section, "mixed_kl_weight"), draft.get(weight, 0.5), weight)
    draft.needless("the KL is not mixed", weight)


def _sampled_token_teacher(draft: Draft, section: tuple[str, ...]) -> None:
    models = {key[-1]: value for key, value in draft.given.items() if dotted(key[:-1]) == _TEACHERS}
    model = models.get(str(draft.get(f"{_OPD}.default_teacher_alias")), next(iter(models.values()), MISSING))
    same = [(*_TEACHERS.split("."), agent) for agent in models if models[agent] == model]
    switches = ("grpo.adv_estimator.name", f"{_OPD}.enabled", f"{_OPD}.default_teacher_alias")
    draft.derive((*section, "model_name"), draft.found(model) or model, *same, *switches)
    for name in ("normalize_rewards", "use_leave_one_out_baseline", "minus_baseline"):
        draft.needless("the teacher gives the advantages", f"grpo.{name}", f"grpo.adv_estimator.{name}")

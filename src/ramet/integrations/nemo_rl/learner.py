"""The model, the optimiser's schedule and LoRA, from whichever of NeMo RL's learners the recipe uses."""

import fnmatch
from typing import Any

from ramet.integrations.nemo_rl.draft import Draft, as_key
from ramet.integrations.nemo_rl.recipe import is_open
from ramet.integrations.nemo_rl.table import Kind

MEGATRON = "policy.megatron_cfg"

_LEARNERS = (MEGATRON, "policy.dtensor_v2_cfg", "policy.automodel_cfg", "policy.dtensor_cfg")
_SCHEDULE = "policy.scheduler"
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
_USUAL_LAYERS = [layer for layers in _MEGATRON_LAYERS.values() for layer in layers]


def in_use(draft: Draft) -> str:
    """The section of the recipe's learner."""
    return next((section for section in _LEARNERS if draft.get(f"{section}.enabled")), _LEARNERS[-1])


def translate(draft: Draft) -> None:
    learner = in_use(draft)
    draft.needless("another learner is in use", *(other for other in _LEARNERS if other != learner))
    _model(draft)
    _chat_template(draft)
    _lora(draft, f"{learner}.peft" if learner == MEGATRON else f"{learner}.lora_cfg")
    if learner == MEGATRON:
        draft.needless("Megatron has an optimiser of its own", "policy.optimizer", _SCHEDULE)
        _megatron_optimizer(draft)
        _megatron_schedule(draft)
        _experts(draft)
    elif draft.get(_SCHEDULE):
        _torch_schedule(draft)


def _model(draft: Draft) -> None:
    if draft.get("policy.tokenizer.name") == draft.get("policy.model_name"):
        draft.needless("it is the model's own", "policy.tokenizer.name")
    for key in ("policy.model_name", "policy.tokenizer.name"):
        name = draft.get(key)
        if draft.pending(key) and (draft.found(name) or str(name).startswith(".")):
            draft.derive(key, draft.path(name), key)
    if draft.get("policy.precision") == "float16":
        draft.lose("policy.precision", "a GPU computes in bfloat16 or float32")
    if draft.get("data.tokenizer_kwargs"):
        draft.needless("data.tokenizer_kwargs replaces it", "policy.tokenizer.chat_template_kwargs")


def _chat_template(draft: Draft) -> None:
    key = "policy.tokenizer.chat_template"
    template = draft.given.get(as_key(key), "default")
    if template is None:
        draft.derive("policy.tokenizer.use_chat_template", False, key)
        draft.differences.append("Without a chat template, blank lines stand between a prompt's messages.")
    elif str(template).lower() == "default":
        draft.needless("it is the model's own", key)
    elif str(template).endswith(".jinja"):
        draft.derive(key, draft.path(template), key)
    elif draft.template_file and isinstance(template, str) and not is_open(template):
        # NeMo RL's SFT adds this token outside the template.
        start = "{{ bos_token }}" if draft.get("data.add_bos") and "bos_token" not in template else ""
        draft.template = start + template.replace(r"\${", "${")
        draft.derive(key, draft.template_file, key)
    else:
        draft.lose(key, "save the template as a file, and give its path under this key; -o does that")


def _lora(draft: Draft, section: str) -> None:
    if not draft.get(f"{section}.enabled"):
        draft.switched_off(section)
        return
    draft.derive("policy.lora.dim", draft.get(f"{section}.dim", 8), f"{section}.dim", f"{section}.enabled")
    draft.derive("policy.lora.alpha", draft.get(f"{section}.alpha", 32), f"{section}.alpha")
    key, match_all = f"{section}.target_modules", f"{section}.match_all_linear"
    names = None if draft.get(match_all) else draft.get(key)
    if isinstance(names, list):
        patterns = [str(name).removeprefix("*.") for name in names]
        if any("." in pattern or ("*" in pattern and not _layers(pattern)) for pattern in patterns):
            draft.lose(key, "layers are chosen by the end of their name, in every block; check policy.lora")
        names = list(dict.fromkeys(layer for each in patterns for layer in _layers(each.rpartition(".")[2])))
    draft.derive("policy.lora.target_modules", names or None, key, match_all)


def _layers(pattern: str) -> list[str]:
    fused = [layer for name in fnmatch.filter(_MEGATRON_LAYERS, pattern) for layer in _MEGATRON_LAYERS[name]]
    matches = fnmatch.filter(_USUAL_LAYERS, pattern) + fused
    return matches if matches or "*" in pattern else [pattern]


def _megatron_optimizer(draft: Draft) -> None:
    first, second, clip = (f"{MEGATRON}.optimizer.{name}" for name in ("adam_beta1", "adam_beta2", "clip_grad"))
    draft.derive("policy.optimizer.betas", [draft.get(first, 0.9), draft.get(second, 0.999)], first, second)
    if draft.get(clip) is not None:
        draft.needless(f"Megatron reads {clip}", "policy.max_grad_norm")
        draft.derive("policy.max_grad_norm", draft.get(clip) or None, clip)
    start, end = (f"{MEGATRON}.scheduler.{name}_weight_decay" for name in ("start", "end"))
    own = f"{MEGATRON}.optimizer.weight_decay"
    # Megatron's scheduler overwrites the optimiser's weight decay at every step.
    decay = draft.get(end, draft.get(own, 0.01))
    draft.derive("policy.optimizer.weight_decay", decay, own, end)
    if draft.get(start) == decay:
        draft.derive("policy.optimizer.weight_decay", decay, start)
    if decay:
        draft.differences.append("Weight decay acts on every parameter, where Megatron spares biases and norms.")


def _megatron_schedule(draft: Draft) -> None:
    style, length = f"{MEGATRON}.scheduler.lr_decay_style", f"{MEGATRON}.scheduler.lr_decay_iters"
    floor = f"{MEGATRON}.optimizer.min_lr"
    name = draft.get(style, "constant")
    if name in ("linear", "cosine"):
        peak = draft.number(f"{MEGATRON}.optimizer.lr", 0)
        draft.derive(f"{_SCHEDULE}.name", name, style, length)
        draft.derive(f"{_SCHEDULE}.min_lr_ratio", _ratio(draft.number(floor, 0), peak), floor)
        _compare_length(draft, draft.get(length, draft.get(f"{MEGATRON}.train_iters")))
    else:
        kind = Kind.NEEDLESS if name == "constant" else Kind.LOST
        for key in (style, length, floor):
            draft.lose(key, "the learning rate stays constant after the warm-up", kind)
    if not draft.get(f"{MEGATRON}.scheduler.lr_warmup_iters"):
        draft.needless("there is no warm-up", f"{MEGATRON}.scheduler.lr_warmup_init")


def _experts(draft: Draft) -> None:
    """Every Megatron recipe has these keys, though most of their models are dense."""
    if draft.get(f"{MEGATRON}.expert_model_parallel_size", 1) == 1:
        keys = [key for key in draft.pending(MEGATRON) if "moe_" in str(key[-1])]
        draft.needless("it is for a mixture of experts, and the recipe has no expert parallelism", *keys)
        draft.differences.append("If the model is a mixture of experts, its router is trained, and not balanced.")


def _torch_schedule(draft: Draft) -> None:
    given = draft.get(_SCHEDULE)
    entries = given if isinstance(given, list) else [given]
    try:
        schedule, length = _as_schedule(entries, draft.get("policy.optimizer.kwargs.lr", 0))
    except (ValueError, TypeError, KeyError, AttributeError):
        draft.lose(_SCHEDULE, "the schedules are a linear warm-up, and then a constant, linear or cosine rate")
        return
    for name, value in schedule.items():
        draft.derive(f"{_SCHEDULE}.{name}", value, _SCHEDULE)
    if schedule.get("warmup_steps"):
        draft.differences.append("The warm-up rises from lr / warmup_steps, whatever start_factor was.")
    if schedule["name"] != "constant":
        _compare_length(draft, length)


def _as_schedule(entries: list[Any], peak: float) -> tuple[dict[str, Any], int]:
    """Our schedule's keys, and the step at which the recipe's ends. Raises for one that is not of our shape."""
    stages = [(each["name"].rpartition(".")[2], each.get("kwargs") or {}) for each in entries if "name" in each]
    milestones: list[int] = next((each["milestones"] for each in entries if "milestones" in each), [])
    warmup = decay_start = 0
    name, first = stages[0] if stages else ("", {})
    if name == "LinearLR" and first.get("start_factor", 1 / 3) <= first.get("end_factor", 1) == 1:
        stages = stages[1:]
        ramp = first.get("total_iters", 5)
        decay_start = milestones[0] if milestones else ramp
        warmup = 0 if first.get("start_factor") == 1 else min(ramp, decay_start)
    decay: dict[str, Any]
    match stages:
        case [] | [("ConstantLR", {"factor": 1})]:
            decay, length = {"name": "constant"}, 0
        case [("CosineAnnealingLR", {"T_max": length})]:
            decay = {"name": "cosine", "min_lr_ratio": _ratio(stages[0][1].get("eta_min", 0), peak)}
        case [("LinearLR", {"start_factor": 1, "end_factor": end, "total_iters": length})]:
            decay = {"name": "linear", "min_lr_ratio": end}
        case _:
            raise ValueError(stages)
    return {"warmup_steps": warmup, **decay}, decay_start + length


def _ratio(floor: float, peak: float) -> float:
    return float(f"{floor / peak:.6g}") if peak else 0.0


def _compare_length(draft: Draft, length: Any) -> None:
    if length is not None:
        draft.differences.append(
            f"The learning rate falls from the warm-up's end to the run's last step; NeMo RL's, to step {length}."
        )

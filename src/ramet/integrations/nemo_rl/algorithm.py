"""The keys of the estimator, the loss and the loop, and NeMo RL's defaults where ours differ."""

import re

from ramet.integrations.nemo_rl.draft import Draft

_STALENESS = "grpo.max_trajectory_age_steps"
_EFFORT = "env.nemo_gym.effort_levels"
_KL = "loss_fn.reference_policy_kl_penalty"
_TRUNCATION = "loss_fn.truncated_importance_sampling_"
_SAMPLER = "async_rl.sampler"


def translate(draft: Draft) -> None:
    _estimator(draft)
    _loss(draft)
    _staleness(draft)
    _batch(draft)
    _validation(draft)
    _shaping(draft)
    key = "checkpointing.checkpoint_dir"
    if draft.get(key) is not None:
        draft.derive("run_dir", draft.path(draft.get(key)), key)


def pin(draft: Draft) -> None:
    """Set NeMo RL's defaults. Those that turn out to have no effect are withdrawn later."""
    if draft.loop != "grpo":
        return
    draft.pin(_KL, 0.01, "NeMo RL's default")
    if draft.value("grpo.adv_estimator.use_leave_one_out_baseline", True) and not draft.has_teacher:
        draft.pin("grpo.adv_estimator.use_leave_one_out_std", True, "as in NeMo RL; false is more stable")
    if draft.value("shaping.reward_penalties.penalize_malformed_think_tag"):
        draft.pin("shaping.reward_penalties.model_opens_thinking", False, "as in NeMo RL")
    if draft.has("shaping.length_penalty"):
        draft.pin("shaping.length_penalty.default.length_type", "tokens", "NeMo RL's default")
    if draft.has("shaping.length_penalty.profile_band"):
        draft.pin("shaping.length_penalty.profile_band.enabled", False, "NeMo RL's default")
    if draft.get("async_rl"):
        draft.pin("rollout_failure.max_infra_attempts_per_prompt", 5, "NeMo RL's default")
        draft.pin("rollout_failure.backoff_base_s", 1.0, "NeMo RL's default")
        draft.pin("stall_watchdog.timeout_s", 600.0, "NeMo RL's default")


def _estimator(draft: Draft) -> None:
    for name in ("normalize_rewards", "use_leave_one_out_baseline"):
        if draft.get(f"grpo.adv_estimator.{name}") is not None:
            draft.needless("the estimator reads its namesake under grpo.adv_estimator", f"grpo.{name}")


def _loss(draft: Draft) -> None:
    if draft.get("loss_fn.use_kl_in_reward") and draft.get("grpo.adv_estimator.name", "grpo") in ("grpo", "gdpo"):
        reason = "with use_kl_in_reward and this estimator, NeMo RL has no KL term at all"
        draft.needless(reason, _KL, "loss_fn.use_kl_in_reward")
        draft.derive(_KL, 0.0)
    if draft.get(f"{_TRUNCATION}type") != "adaptive-ppo-clip":
        draft.switched_off(*(key for key in draft.pending("loss_fn") if "_adaptive_" in str(key[-1])))
    if not draft.get("loss_fn.use_importance_sampling_correction") or draft.get(f"{_TRUNCATION}ratio") is None:
        draft.needless("no weight is truncated", *(_TRUNCATION + name for name in ("type", "ratio", "ratio_min")))
    elif draft.get(f"{_TRUNCATION}type") is None:
        draft.needless("it is not set", f"{_TRUNCATION}type")
        draft.pin(f"{_TRUNCATION}type", "tis", "the recipe has a bound but no type, so it is taken as a clamp")


def _staleness(draft: Draft) -> None:
    if draft.get("grpo.async_grpo.enabled"):
        key = "grpo.async_grpo.max_trajectory_age_steps"
        draft.derive(_STALENESS, draft.get(key, 1), key, "grpo.async_grpo.enabled")
    elif draft.get("async_rl"):
        in_order = draft.get(f"{_SAMPLER}.name", "in_order") == "in_order"
        if not in_order:
            draft.lose(f"{_SAMPLER}.name", "a group is drawn for one step, and only a straggler goes to a later")
        key = f"{_SAMPLER}.max_{'lookahead' if in_order else 'staleness'}_versions"
        if draft.get(key) is None:
            key = "async_rl.max_weight_staleness_versions"
        draft.derive(_STALENESS, draft.get(key, 1), key, f"{_SAMPLER}.name")
        if not in_order:
            return
    elif draft.get("loss_fn.use_importance_sampling_correction") is False:
        draft.needless("that is the default in synchronous training", "loss_fn.use_importance_sampling_correction")
    draft.pin("grpo.straggler_factor", None, "as in NeMo RL, a step waits for its slowest group")


def _batch(draft: Draft) -> None:
    prompts = draft.get(f"{draft.loop}.num_prompts_per_step", 32)
    group_size = draft.get(f"{draft.loop}.num_generations_per_prompt", 16)
    are_known = isinstance(prompts, int) and isinstance(group_size, int)
    if are_known and draft.get("policy.train_global_batch_size") == prompts * group_size:
        draft.needless("one update for each step is the default", "policy.train_global_batch_size")


def _validation(draft: Draft) -> None:
    period = draft.get(f"{draft.loop}.val_period")
    if isinstance(period, int):
        draft.derive("grpo.val_period", max(period, 0), f"{draft.loop}.val_period")
    pass_at_k = f"pass@{draft.validation_repeats}"
    names = {"accuracy": "reward", "pass_k": pass_at_k, "avg_length": "gen_tokens_per_sample/mean"}
    names["val_loss"] = "sft_loss"
    unprefixed = {"val_reward": "val:accuracy", "val_loss": "val:val_loss"}
    for key in ("checkpointing.metric_name", "grpo.stop_at_validation_metric"):
        given = draft.get(key)
        if isinstance(given, str):
            split, colon, name = unprefixed.get(given, given).rpartition(":")
            name = re.sub(r"^([^/]+)/reward/(?=\w+$)", r"env/\1/total_reward/", name)
            draft.derive(key, split + colon + names.get(name, name), key)


def _shaping(draft: Draft) -> None:
    weight = draft.get(f"{_EFFORT}.low_weight", 0)
    if not draft.get(f"{_EFFORT}.low_string") or (isinstance(weight, int | float) and weight <= 0):
        draft.switched_off(_EFFORT)
    for fault in ("invalid_tool_call", "malformed_thinking"):
        switch, advantage = f"grpo.penalize_{fault}", f"grpo.{fault}_advantage"
        if draft.get(switch) is False:
            draft.switched_off(switch, advantage)
        elif draft.get(advantage) is not None:
            draft.derive(f"shaping.{fault}_advantage", draft.get(advantage), switch, advantage)

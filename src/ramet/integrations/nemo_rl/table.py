"""What has become of NeMo RL's keys. Both the converter and the errors of a config read it.

A rule holds for its key and for all beneath it that has no rule of its own. A key that means the same here needs none.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

_NOTHING: Sequence[Any] = (False, "", [], {})


class Kind(Enum):
    MOVED = auto()
    """The value goes to the target as it is. A target that ends in a dot is a section, where the key keeps its name."""
    DERIVED = auto()
    """The converter works the target out from it."""
    LOST = auto()
    """It has no counterpart, and that may change what is learned."""
    LACKING = auto()
    """It has no counterpart, and without it the recipe may not fit its GPUs."""
    MINOR = auto()
    """It has no counterpart, and bears only on speed, memory or logs."""
    NEEDLESS = auto()


@dataclass(frozen=True, slots=True)
class Rule:
    """At one of the `neutral` values a key asks for nothing, so nothing is lost with it.

    Nor is it while the key beside it that `switch` names is off.
    """

    kind: Kind
    target: str = ""
    reason: str = ""
    neutral: Sequence[Any] = _NOTHING
    switch: str = ""


_moved = partial(Rule, Kind.MOVED)
_derived = partial(Rule, Kind.DERIVED)
_needless = partial(Rule, Kind.NEEDLESS, "")


def _lost(reason: str, *neutral: Any, switch: str = "") -> Rule:
    return Rule(Kind.LOST, "", reason, neutral or _NOTHING, switch)


def _lacking(reason: str) -> Rule:
    return Rule(Kind.LACKING, "", reason, (1,))


def _minor(reason: str, *neutral: Any) -> Rule:
    return Rule(Kind.MINOR, "", reason, neutral or _NOTHING)


_DTENSOR = "policy.{dtensor_cfg,dtensor_v2_cfg,automodel_cfg}"
_MEGATRON = "policy.megatron_cfg"
_LORA = "policy.{dtensor_cfg.lora_cfg,dtensor_v2_cfg.lora_cfg,automodel_cfg.lora_cfg,megatron_cfg.peft}"
_VLLM = "policy.generation.vllm_cfg"
_SOURCE = "data{,.default,.train,.validation}"
_POLICY_ENTRY = "env.nemo_gym.policy_model.responses_api_models"
_FAILURE = "async_rl.rollout_failure"
_LEARNERS = "policy.{dtensor_cfg,dtensor_v2_cfg,automodel_cfg,megatron_cfg}"
_OPD = "on_policy_distillation"
_STALENESS = "grpo.max_trajectory_age_steps"
_GATEWAY = _needless("policy_model is Ramet's gateway")
_AS_FLAGS = _minor(f"give what is still needed as flags, in {_VLLM}.extra_cli_args", {})

_ALGORITHM = {
    "{grpo,distillation,sft}.seed": _moved("seed"),
    "grpo.masked_reward_policy": _lost("a rollout that overlong_filtering masks counts in the baseline", "include"),
    "grpo.{adv_estimator.proximal_teacher_alpha,dynamic_sampling_oversample_ratio}": _lost("it is always 1 here", 1),
    "loss_fn.{metrics_level,enable_torch_compile}": _minor("the loss is always computed in one way"),
    "grpo.{normalize_rewards,use_leave_one_out_baseline}": _moved("grpo.adv_estimator."),
    "grpo.num_val_generations_per_prompt": _moved("grpo.val_num_generations_per_prompt"),
    "grpo.val_start_at": _minor("validation follows grpo.val_period from the first step", -1, 0),
    "grpo.skip_reference_policy_logprobs_calculation": _needless("there is a reference model only with a KL penalty"),
    "grpo.calculate_advantages_on_gpu": _needless("advantages take no time worth moving"),
    "grpo.{reward_scaling,reward_shaping,length_penalty}": _moved("shaping."),
    "grpo.{invalid_tool_call_advantage,malformed_thinking_advantage}": _moved("shaping."),
    "grpo.penalize_invalid_tool_call": _derived("shaping.invalid_tool_call_advantage"),
    "grpo.penalize_malformed_thinking": _derived("shaping.malformed_thinking_advantage"),
    "grpo.length_bonus": _moved("shaping.length_penalty"),
    "grpo.{length_penalty,length_bonus}.verbose": _needless("each stage's change is saved with its rollout"),
    "reward_penalties": _moved("shaping."),
    "env.nemo_gym.{effort_levels,thinking_tags,invalid_tool_call_patterns}": _moved("shaping."),
}

_OBJECTIVES = {
    "{distillation,sft}.{max_num_steps,max_num_epochs,val_period,val_at_start,val_at_end}": _moved("grpo."),
    "distillation.{num_prompts_per_step,num_generations_per_prompt,max_rollout_turns}": _moved("grpo."),
    "distillation.{max_val_samples,val_batch_size}": _moved("grpo."),
    "sft.val_micro_batch_size": _needless("policy.micro_batch_tokens bounds the memory"),
    "data.{add_bos,add_eos,add_generation_prompt}": _needless("a reply is trained in the form that the sampler sees"),
    "loss_fn.zero_outside_topk": _needless("the tokens outside the teacher's top k always form one bucket"),
    "teacher": _needless("a teacher only scores the student's tokens"),
    "teacher.{hf_config_overrides,quant_cfg}": _lost("a teacher is loaded as its own files describe it"),
    _OPD + ".teacher_model_by_agent_name": _lost("an environment has one teacher, so these agents get the default one"),
    _OPD + ".{strict_agent_name_match,deduplicate_shared_teacher_checkpoints}": _needless("there is one teacher"),
    _OPD + ".non_colocated_teachers": _minor("the teacher is loaded beside the learner, unless it has a base_url"),
}

_LOOP = {
    "grpo.async_grpo{,.enabled,.max_trajectory_age_steps}": _derived(_STALENESS),
    "grpo.async_grpo.in_flight_weight_updates": _lost("new weights are always loaded while sampling goes on", True),
    "grpo.async_grpo.recompute_kv_cache_after_weight_updates": _lost(
        "a running call keeps its KV cache", switch="in_flight_weight_updates"
    ),
    "grpo.async_grpo.max_generation_failures": _needless("failures are retried by group, under rollout_failure"),
    "async_rl.sampler{,.name,.max_lookahead_versions,.max_staleness_versions}": _derived(_STALENESS),
    "async_rl.max_weight_staleness_versions": _derived(_STALENESS),
    "async_rl.{max_inflight_prompts,max_buffered_rollouts}": _needless(
        f"{_STALENESS} bounds the prompts that are open"
    ),
    _FAILURE + ".{max_infra_attempts_per_prompt,max_data_attempts_per_prompt}": _moved("rollout_failure."),
    _FAILURE + ".{backoff_base_s,max_backoff_s}": _moved("rollout_failure."),
    _FAILURE + ".nemo_gym.rollout_timeout_s": _derived("env.nemo_gym.group_timeout_s"),
    _FAILURE + ".nemo_gym.max_row_attempts": _minor("missing rollouts are run again within the group's attempts"),
    _FAILURE + ".{on_dropped_prompt,max_replacement_attempts}": _lost(
        "a prompt that fails makes its step smaller", "shrink", 1
    ),
    _FAILURE + ".{max_skipped_prompts,max_consecutive_dropped_prompts,min_step_batch_fraction}": Rule(
        Kind.LOST, reason="a run ends only once more than half of the last 50 prompts have failed", neutral=()
    ),
    "async_rl.stall_watchdog.stall_action": _moved("stall_watchdog."),
    "async_rl.stall_watchdog.stall_timeout_s": _moved("stall_watchdog.timeout_s"),
    "async_rl.stall_watchdog": _minor("stall_watchdog has only a deadline and an action"),
    "{data_plane,rollout_checkpointing}": _needless("rollouts stay in the run's process, and open prompts are resumed"),
    "checkpointing.checkpoint_dir": _derived("run_dir"),
    "checkpointing.{ft_save_period,ft_keep_latest_k}": _minor("the latest checkpoint is always kept; see save_period"),
    "checkpointing.{model_save_format,save_consolidated,is_async}": _needless("checkpoints are Hugging Face folders"),
    "checkpointing.{load_replay_buffer,save_data_plane}": _needless("a resumed run samples its open prompts again"),
    "{logger,cluster}": _minor("there is no such key here"),
    "logger.{log_dir,tensorboard}": _needless("logs go to run_dir"),
    "logger.{mlflow_enabled,mlflow,swanlab_enabled,swanlab}": _minor("there are only TensorBoard and W&B"),
    "logger.{monitor_gpus,gpu_monitoring}": _minor("of a GPU, only the peak of its memory is logged"),
    "logger.wandb": _minor("W&B takes only project, name and entity"),
    "{logger.num_val_samples_to_print,env.should_log_nemo_gym_responses}": _needless("run_dir keeps every rollout"),
}

_LEARNER = {
    "policy.optimizer.name": _lost("the optimiser is always AdamW, with float32 state", "torch.optim.AdamW"),
    "policy.optimizer.kwargs.{lr,betas,eps,weight_decay}": _moved("policy.optimizer."),
    "policy.optimizer.kwargs.{foreach,fused}": _needless("AdamW is always fused"),
    "policy.scheduler": _derived("policy.scheduler.warmup_steps"),
    _MEGATRON + ".optimizer.optimizer": _lost("the optimiser is always AdamW", "adam"),
    _MEGATRON + ".optimizer.{lr,weight_decay}": _moved("policy.optimizer."),
    _MEGATRON + ".optimizer.adam_eps": _moved("policy.optimizer.eps"),
    _MEGATRON + ".optimizer.{adam_beta1,adam_beta2}": _derived("policy.optimizer.betas"),
    _MEGATRON + ".optimizer.clip_grad": _derived("policy.max_grad_norm"),
    _MEGATRON + ".optimizer.min_lr": _derived("policy.scheduler.min_lr_ratio"),
    _MEGATRON + ".scheduler.lr_warmup_iters": _moved("policy.scheduler.warmup_steps"),
    _MEGATRON + ".scheduler.lr_warmup_init": _lost("the warm-up rises from lr / warmup_steps"),
    _MEGATRON + ".scheduler.{lr_decay_style,lr_decay_iters}": _derived("policy.scheduler.name"),
    _MEGATRON + ".scheduler.end_weight_decay": _derived("policy.optimizer.weight_decay"),
    _MEGATRON + ".scheduler.{start_weight_decay,weight_decay_incr_style}": _lost(
        "weight decay is constant", "constant"
    ),
    _MEGATRON + ".scheduler.override_opt_param_scheduler": _needless("the schedule is always the config's"),
    _MEGATRON + ".scheduler": _lost("policy.scheduler has only a warm-up in steps, and one kind of decay"),
    _MEGATRON + ".freeze_moe_router": _lost("in a mixture of experts, the router is trained too"),
    _MEGATRON + ".{moe_router_load_balancing_type,moe_router_bias_update_rate,moe_aux_loss_coeff}": _lost(
        "experts are not balanced", "none", 0
    ),
    _MEGATRON + ".fp8_cfg": _lost("the learner computes in bfloat16 or float32"),
    _MEGATRON + ".tensor_model_parallel_size": _derived("policy.dtensor_v2_cfg.tensor_parallel_size"),
    _MEGATRON + ".expert_model_parallel_size": _derived("policy.dtensor_v2_cfg.expert_parallel_size"),
    _DTENSOR + ".{tensor_parallel_size,expert_parallel_size,cpu_offload}": _derived("policy.dtensor_v2_cfg."),
    _LEARNERS + ".activation_checkpointing": _moved("policy."),
    _LEARNERS + ".context_parallel_size": _derived("policy.dtensor_v2_cfg."),
    _LEARNERS + ".{pipeline_parallel_size,pipeline_model_parallel_size}": _lacking(
        "there is no pipeline parallelism, so those GPUs join data_parallel_size. That spreads the weights as far, but "
        "every rank holds the activations of all layers; if they do not fit, raise "
        "policy.dtensor_v2_cfg.context_parallel_size"
    ),
    _LEARNERS + "{,.sequence_parallel,.custom_parallel_plan,.env_vars}": _minor(
        "it tunes NeMo RL's learner; ours has policy.dtensor_v2_cfg"
    ),
    _DTENSOR + "._v2": _needless("there is one sharded learner"),
    _MEGATRON + ".{mtp_num_layers,mtp_loss_scaling_factor}": _lost(
        "there is no multi-token prediction", switch="mtp_num_layers"
    ),
    _LORA + "{,.enabled,.dim,.alpha,.target_modules,.match_all_linear}": _derived("policy.lora"),
    _LORA + ".{dropout,exclude_modules}": _lost("policy.lora has no dropout, and names only the layers to adapt"),
    _LORA + ".{lora_A_init,lora_A_init_method,lora_B_init_method}": _lost("adapters start as PEFT's do", "zero"),
    _LORA + ".{dropout_position,use_triton,a2a_experimental,lora_dtype}": _needless("adapters are PEFT's"),
    "policy.{train_micro_batch_size,logprob_{batch,chunk}_size,dynamic_batching,sequence_packing}": _needless(
        "rollouts are packed into prefix trees, whose size is policy.micro_batch_tokens"
    ),
    "policy.{make_sequence_length_divisible_by,generation_batch_size}": _needless("batches need no fixed shape"),
    "policy.{offload_optimizer_for_logprob,offload_optimizer_for_refit,offload_policy_before_refit}": _minor(
        "the learner stays on its GPUs, unless policy.dtensor_v2_cfg.cpu_offload is set"
    ),
    "policy.{refit_buffer_size_gb,generation.{refit_cfg,refit_transport,lora_refit_mode}}": _needless(
        f"weights travel as {_VLLM}.weight_transfer says"
    ),
    "policy.{tokenizer.use_fastokens,generation.real_quant_export_cpu_offload}": _minor("there is no such key here"),
    "policy.hf_config_overrides": _lost("a model is built from its own config.json, so change a copy of that"),
    "policy.draft": _minor("there is no speculative decoding"),
    "cluster.{gpus_per_node,num_nodes}": _derived("policy.dtensor_v2_cfg.data_parallel_size"),
    "cluster.{master_port_range_low,master_port_range_high}": _needless("ranks take free ports"),
}

_SAMPLER = {
    "policy.generation.colocated.resources": _derived(f"{_VLLM}.replicas"),
    "policy.generation.val_top_k": _lost("validation samples with policy.generation.top_k"),
    "policy.generation.{port_range_low,port_range_high}": _needless("servers take free ports"),
    "policy.generation.{mcore_generation_config,sglang_cfg}": _needless("the engines are Ramet's own and vLLM"),
    "policy.generation.vllm_kwargs": _AS_FLAGS,
    _VLLM + ".max_model_len": _derived("policy.max_total_sequence_length"),
    _VLLM + ".enforce_eager": _derived(f"{_VLLM}.extra_cli_args"),
    _VLLM + ".env_vars": _moved(f"{_VLLM}.variables"),
    _VLLM + ".precision": _lost("vLLM computes in policy.precision", "bfloat16", "float32"),
    _VLLM + ".kv_cache_dtype": _lost(f"give --kv-cache-dtype in {_VLLM}.extra_cli_args", "auto"),
    _VLLM + ".{pipeline_parallel_size,expert_parallel_size}": _lacking(
        "a server has only tensor parallelism, so those GPUs go to replicas; if a replica cannot hold the model, raise "
        f"{_VLLM}.tensor_parallel_size"
    ),
    _VLLM + "{,.http_server_serving_chat_kwargs}.tool_parser": _lost(
        "tool calls are read only in the formats of Hermes, Llama 3 and Qwen3-Coder",
        *("hermes", "llama3_json", "qwen3_coder", "qwen3_xml"),
    ),
    _VLLM + ".http_server_serving_chat_kwargs.chat_template": _lost("save it as policy.tokenizer.chat_template's file"),
    _VLLM + ".http_server_serving_chat_kwargs.{,default_}chat_template_kwargs": _moved(
        "policy.tokenizer.chat_template_kwargs"
    ),
    _VLLM + ".{async_engine,expose_http_server,skip_tokenizer_init,http_server_serving_chat_kwargs}": _needless(
        "vLLM sees only token ids, and the gateway serves chats"
    ),
    _VLLM + ".{use_deep_gemm,num_first_layers_in_bf16,num_last_layers_in_bf16}": _needless("sampling is not in FP8"),
    _VLLM + ".{enable_vllm_metrics_logger,vllm_metrics_logger_interval}": _minor("vLLM's own metrics are not logged"),
    _VLLM: _AS_FLAGS,
}

_DATA = {
    "data.{train_jsonl_fpath,train_data_path,train_split,default}": _derived("data.train"),
    "data.{validation_jsonl_fpath,val_data_path,val_split}": _derived("data.validation"),
    _SOURCE + ".data_path": _derived("data.train.path"),
    _SOURCE + ".dataset_name": _derived("data.train.dataset"),
    _SOURCE + ".{split,subset}": _derived("data.train."),
    _SOURCE + ".{input_key,output_key,chat_key,system_key,tool_key}": _derived("data.train.columns"),
    _SOURCE + ".use_preserving_dataset": _needless("tools always keep their own keys"),
    _SOURCE + ".system_prompt_file": _derived("data.train.system_prompt"),
    _SOURCE + ".env_name": _derived("data.train.env"),
    _SOURCE + ".{prompt_file,split_validation_size}": _derived("data.train."),
    _SOURCE + ".processor": _lost(
        "rows need a prompt, messages or responses_create_params",
        *("math_hf_data_processor", "nemo_gym_data_processor", "sft_processor", "helpsteer3_data_processor"),
    ),
    _SOURCE + ".repeat": _lost("use a source's weight, or grpo.val_num_generations_per_prompt", 1),
    _SOURCE + ".seed": _needless("seed orders the rows"),
    "data.max_input_seq_length": _lost("only a prompt beyond policy.max_total_sequence_length is skipped"),
    "data.{use_multiple_dataloader,num_prompts_per_dataloader,custom_dataloader}": _lost("mix sources by their weight"),
    "data.tokenizer_kwargs": _moved("policy.tokenizer.chat_template_kwargs"),
    "data.backend": _lost("rows come from files and Hugging Face datasets", "hf"),
    "data.num_workers": _needless("rows are read once, at the start"),
}

_ENVIRONMENTS = {
    "env.should_use_nemo_gym": _needless("Gym is used if there is an env.nemo_gym"),
    "env.should_mask_flagged_samples": _lost("a rollout with mask_sample is never scored", True),
    "env.{use_genrm_compare,genrm_agent_names,genrm_compare_server_name}": _derived("judges"),
    "env.{math,math_default}.{num_workers,enabled}": _needless("`type: math` starts its own workers"),
    "env.{math,math_default}.{math_verify_impl,verifier_type}": _lost(
        "`type: math` grades with math-verify", "hf_math_verify", "math"
    ),
    "env.nemo_gym.is_trajectory_collection": _lost("`ramet eval` collects rollouts without training"),
    "env.nemo_gym.rollout_max_attempts_to_avoid_lp_nan": _needless("failures are retried under rollout_failure"),
    "env.nemo_gym.tokenizer_config": _needless("the tokenizer is policy.tokenizer"),
    "env.nemo_gym.num_gpu_nodes": _minor("Gym's engines get GPUs in shards, on env.nemo_gym.ray_gpu_nodes"),
    "env.nemo_gym.{skip_venv_if_present,uv_cache_dir,uv_pip_set_python,pip_install_verbose}": _needless(
        "venvs are cached by their requirements, or given as env.nemo_gym.venv"
    ),
    "env.nemo_gym.{default_host,use_absolute_ip,head_server}": _needless("Gym's servers stay on loopback"),
    "env.nemo_gym.{error_on_almost_servers,model_endpoint_readiness_timeout_seconds}": _minor(
        "Ramet checks and awaits Gym's entries in its own way"
    ),
    "env.nemo_gym.dry_run": _lost("`ramet check` tries a config without training"),
    "env.nemo_gym.{global_aiohttp_connector_limit,global_aiohttp_connector_limit_per_host}": _needless(
        "env.nemo_gym.max_concurrency limits the episodes"
    ),
    _POLICY_ENTRY + ".vllm_model.{,extra_body.}chat_template_kwargs": _moved("policy.tokenizer."),
    _POLICY_ENTRY + ".vllm_model.uses_reasoning_parser": _moved("policy.generation.parse_reasoning"),
    _POLICY_ENTRY + ".vllm_model.extra_body": _lost("sampling follows policy.generation alone"),
    _POLICY_ENTRY + ".vllm_model.{entrypoint,host,port,num_workers,return_token_id_information}": _GATEWAY,
    _POLICY_ENTRY + ".vllm_model.{base_url,api_key,model,num_groups_nemo_rl}": _GATEWAY,
    _POLICY_ENTRY: _lost("policy_model is Ramet's gateway, which has no such setting", {}),
}

_INNERMOST_CHOICE = re.compile(r"\{([^{}]*)\}")


def _expanded(pattern: str) -> Iterator[str]:
    """`a.{b,c}` stands for `a.b` and `a.c`."""
    found = _INNERMOST_CHOICE.search(pattern)
    if not found:
        yield pattern
        return
    for choice in found[1].split(","):
        yield from _expanded(pattern[: found.start()] + choice + pattern[found.end() :])


def _with_full_target(key: str, rule: Rule) -> Rule:
    target = rule.target + key.rpartition(".")[2] if rule.target.endswith(".") else rule.target
    if key.startswith("data.validation."):
        target = target.replace("data.train", "data.validation")
    return replace(rule, target=target)


RULES = {
    key: _with_full_target(key, rule)
    for part in (_ALGORITHM, _OBJECTIVES, _LOOP, _LEARNER, _SAMPLER, _DATA, _ENVIRONMENTS)
    for pattern, rule in part.items()
    for key in _expanded(pattern)
}


def rule_at(path: Sequence[object]) -> Rule | None:
    """The rule of exactly this key. A source in a list has the rules of a single one."""
    return RULES.get(".".join(str(part) for part in path if not isinstance(part, int)))

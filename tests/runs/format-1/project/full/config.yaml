format_version: 1
run_dir: /project/full
seed: 42
deterministic: null
max_saved_rollouts_gib: 20.0
policy:
  model_name: /project/base
  device: cpu
  precision: auto
  share_prefixes: true
  lora: null
  max_total_sequence_length: null
  batch_wait_s: 30.0
  tokenizer:
    name: null
    chat_template: null
    chat_template_kwargs: {}
    use_chat_template: null
  generation:
    backend: local
    vllm_cfg:
      urls: []
      venv: null
      package: vllm==0.35.0
      ray_serve: false
      replicas: 1
      tensor_parallel_size: 1
      gpu_memory_utilization: null
      weight_transfer: folder
      extra_cli_args: []
      variables: {}
      server_timeout: 600.0
    colocated:
      enabled: false
    device: null
    own_process: false
    base_url: null
    api_key: null
    max_connections: 256
    request_timeout_s: 600.0
    extra_body: {}
    max_new_tokens: 4
    temperature: 1.0
    top_p: 1.0
    top_k: null
    val_temperature: null
    val_top_p: null
    stop_strings: null
    stop_token_ids: null
    parse_reasoning: true
    max_batch_sequences: 256
    max_batch_tokens: 2048
    kv_cache_gib: null
  train_global_batch_size: null
  passes_per_batch: 1
  micro_batch_tokens: null
  logprob_chunk_size: 1024
  activation_checkpointing: false
  max_grad_norm: 1.0
  optimizer:
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.01
  scheduler:
    name: constant
    warmup_steps: 0
    min_lr_ratio: 0.0
  dtensor_v2_cfg:
    enabled: false
    data_parallel_size: 1
    tensor_parallel_size: 1
    expert_parallel_size: 1
    cpu_offload: false
    timeout_s: 1800.0
    max_restarts: 3
data:
  train:
  - path: /project/train.jsonl
    dataset: null
    gym: null
    vf: null
    subset: null
    split: null
    columns: {}
    prompt_file: null
    system_prompt: null
    env: null
    weight: null
    split_validation_size: 0.0
  validation:
    validation:
    - path: /project/held-out.jsonl
      dataset: null
      gym: null
      vf: null
      subset: null
      split: null
      columns: {}
      prompt_file: null
      system_prompt: null
      env: null
      weight: null
      split_validation_size: 0.0
  shuffle: true
env:
  nemo_gym: null
  vf: {}
  main:
    max_total_sequence_length: null
    max_rollout_turns: null
    chat_template_kwargs: {}
    use_chat_template: null
    parse_reasoning: null
    timeout_s: 600.0
    group_timeout_s: null
    max_concurrency: null
    reward: /project/rewards.py:noise
    group_reward: null
    type: null
    url: null
    api_key: null
    args: {}
    tools: []
    agent: null
    grader_timeout_s: null
    server: false
    requirements: null
    cohort_collection_timeout_s: 300.0
judges: {}
shaping:
  effort_levels: null
  reward_penalties:
    penalize_duplicated_reasoning: false
    penalize_empty_final_answer: false
    penalize_unwanted_tokens: false
    penalize_malformed_think_tag: false
    model_opens_thinking: true
    token_ids:
      unwanted: null
      think_open: null
      think_close: null
  length_penalty: null
  reward_scaling: null
  reward_shaping: null
  invalid_tool_call_advantage: null
  malformed_thinking_advantage: null
  invalid_tool_call_patterns:
  - <tool_call>
  - </tool_call>
  - <function_call>
  - </function_call>
  thinking_tags:
  - <think>
  - </think>
rollout_failure:
  max_infra_attempts_per_prompt: 4
  max_data_attempts_per_prompt: 2
  backoff_base_s: 0.01
  max_backoff_s: 30.0
stall_watchdog:
  timeout_s: 300.0
  stall_action: warn
grpo:
  advantage_clip_low: null
  advantage_clip_high: null
  adv_estimator:
    name: grpo
    normalize_rewards: true
    use_leave_one_out_baseline: true
    use_leave_one_out_std: false
    reward_weights: null
    minus_baseline: true
  num_prompts_per_step: 2
  num_generations_per_prompt: 3
  max_num_steps: 2
  max_num_epochs: 1
  max_rollout_turns: 32
  max_trajectory_age_steps: 0
  straggler_factor: 2.0
  overlong_filtering: false
  seq_logprob_error_threshold: null
  use_dynamic_sampling: false
  dynamic_sampling_max_gen_batches: 10
  batch_multiplier: 1.0
  val_period: 1
  val_at_start: false
  val_at_end: false
  max_val_samples: 256
  val_batch_size: 256
  val_num_generations_per_prompt: 1
  stop_at_validation_metric: null
  stop_at_validation_threshold: null
loss_fn:
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  ratio_clip_c: null
  token_level_loss: true
  sequence_level_importance_ratios: false
  use_cispo: false
  disable_ppo_ratio: false
  force_on_policy_ratio: false
  reference_policy_kl_penalty: 0.0
  reference_policy_kl_type: k3
  kl_input_clamp_value: 20.0
  kl_output_clamp_value: 10.0
  use_on_policy_kl_approximation: false
  use_kl_in_reward: false
  use_importance_sampling_correction: null
  truncated_importance_sampling_type: null
  truncated_importance_sampling_ratio: null
  truncated_importance_sampling_ratio_min: null
  positive_example_nll_weight: 0.0
checkpointing:
  enabled: true
  save_period: 1
  keep_top_k: 3
  metric_name: val:reward
  higher_is_better: true
  save_optimizer: true
  checkpoint_must_save_by: null
logger:
  tensorboard_enabled: false
  wandb_enabled: false
  wandb:
    project: ramet
    name: null
    entity: null
eval:
  num_repeats: null
  limit: null
  concurrency: 256
  baseline: null
  gym_output: null
gateway:
  host: 127.0.0.1
  port: null
cluster:
  ray_address: null
  placement_timeout_s: 600.0

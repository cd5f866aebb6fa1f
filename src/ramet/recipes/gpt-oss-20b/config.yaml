# An adapter on four GPUs of 80 GB in one machine, where ranks and vLLM servers take turns.
# vLLM keeps the published experts in MXFP4 and the learner unpacks them, so both compute with the same values.
defaults: ../quickstart/config.yaml
policy:
  model_name: openai/gpt-oss-20b
  precision: bfloat16
  max_total_sequence_length: 8192
  lora: {dim: 32, target_modules: [q_proj, k_proj, v_proj, o_proj]}
  optimizer: {lr: 3.0e-5}
  tokenizer: {chat_template_kwargs: {reasoning_effort: low}}
  # Uneven routing gives some ranks more than the plan's share of activations.
  micro_batch_tokens: 8192
  activation_checkpointing: true
  dtensor_v2_cfg: {enabled: true, data_parallel_size: 4, expert_parallel_size: 4}
  generation:
    max_new_tokens: 1024
    backend: vllm_http
    colocated: {enabled: true}
    vllm_cfg: {replicas: 4}
loss_fn: {use_importance_sampling_correction: true}
grpo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 16
  max_num_epochs: null
checkpointing: {save_period: 10}

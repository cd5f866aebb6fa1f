checkpointing:
  save_period: 1
data:
  train: train.jsonl
  validation: held-out.jsonl
env:
  main:
    reward: rewards.py:noise
grpo:
  max_num_steps: 2
  num_generations_per_prompt: 3
  num_prompts_per_step: 2
  val_period: 1
policy:
  device: cpu
  generation:
    max_new_tokens: 4
  model_name: /project/base
  optimizer:
    lr: 0.001
rollout_failure:
  backoff_base_s: 0.01
run_dir: run

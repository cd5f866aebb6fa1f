# Teaches a small model to answer with one word, in a few minutes on two CPU cores.
seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 1.0e-5}
  generation: {max_new_tokens: 8, val_temperature: 0.0}
data:
  train: train.jsonl
  validation: validation.jsonl
env:
  extract: {reward: "rewards.py:exact_word"}
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 32  # At first, success is rare on half of the prompts.
  max_num_steps: 30
  val_at_start: true
  val_at_end: true
  val_period: 0
checkpointing: {save_period: 30}

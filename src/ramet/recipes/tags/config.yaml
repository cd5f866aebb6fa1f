# The quickstart's questions, with answers in a form that the starting model never uses. So begin with SFT:
#   ramet train tags-sft run_dir=runs/sft
#   ramet train tags policy.model_name=runs/sft/checkpoints/step_6/model
seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 1.0e-5}
  generation: {max_new_tokens: 12, val_temperature: 0.0}
data:
  train: ../quickstart/train.jsonl
  validation: ../quickstart/validation.jsonl
env:
  extract: {reward: "rewards.py:tagged_city"}
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 30
  val_at_start: true
  val_at_end: true
  val_period: 0
checkpointing: {save_period: 30}

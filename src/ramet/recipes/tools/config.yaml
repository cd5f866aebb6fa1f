# Teaches a small model to look an answer up with a tool. The validation rows ask about other people.
seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 1.0e-5}
  generation: {max_new_tokens: 40, val_temperature: 0.0}
data:
  train: train.jsonl
  validation: validation.jsonl
env:
  reception: {type: "reception.py:Reception", max_rollout_turns: 3}
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 20
  val_at_start: true
  val_at_end: true
  val_period: 0
checkpointing: {save_period: 20}

seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 1.0e-5}
  generation: {max_new_tokens: 28}
data:
  train: train.jsonl
  validation: validation.jsonl    # asks about other shelves
env:
  stockroom: {type: "stockroom.py:Stockroom", max_rollout_turns: 2}
grpo:
  num_prompts_per_step: 2
  num_generations_per_prompt: 8    # a rollout is compared with the others of its prompt
  max_num_steps: 12
  val_at_start: true
  val_at_end: true
  val_period: 0

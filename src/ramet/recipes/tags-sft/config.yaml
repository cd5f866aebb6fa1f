# The warm start for the recipe `tags`. It shows the form of an answer, on questions that have only one city to name.
seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 5.0e-5}
data:
  train: {path: demonstrations.jsonl, split_validation_size: 8}
env:
  demonstrations: {type: sft}
grpo:
  num_prompts_per_step: 4
  max_num_steps: 10
  val_at_start: true

# The warm start for the recipe `tags`. Two dozen examples show the form of an answer.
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
  max_num_steps: 6
  val_at_start: true

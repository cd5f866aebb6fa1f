# The warm start for the recipe `reverse`. Eight examples show the form of an answer.
seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 3.0e-5}
data:
  train: {generator: "../reverse/task.py:demonstrations"}
env:
  demonstrations: {type: sft}
grpo:
  num_prompts_per_step: 4

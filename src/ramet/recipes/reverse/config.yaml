# A task of reasoning-gym, with that package's problems and scorer. It needs the extra `graders`, and a warm start:
#   ramet train reverse-sft run_dir=runs/sft
#   ramet train reverse policy.model_name=runs/sft/checkpoints/step_2/model
seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 1.0e-5}
  generation: {max_new_tokens: 8, val_temperature: 0.0}
data:
  train: {generator: "task.py:training"}
  validation: {generator: "task.py:validation"}
env:
  reverse: {reward: "task.py:score"}
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 30
  val_at_start: true
  val_at_end: true
  val_period: 0
checkpointing: {save_period: 30}

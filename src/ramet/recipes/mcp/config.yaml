# The questions of the recipe `tools`, with the directory behind an MCP server. It needs Ramet's `mcp` extra.
seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 2.0e-5}
  generation: {max_new_tokens: 32, val_temperature: 0.0}
data:
  train: ../tools/train.jsonl
  validation: ../tools/validation.jsonl
env:
  front_desk:
    type: front_desk.py:FrontDesk
    max_rollout_turns: 2
    mcp_servers:
      directory: {command: python, args: [directory.py], shared: true}  # No call changes anything.
grpo:
  num_prompts_per_step: 3
  num_generations_per_prompt: 8
  max_num_steps: 12
  max_val_samples: 24
  val_at_start: true
  val_at_end: true
  val_period: 0
checkpointing: {save_period: 12}

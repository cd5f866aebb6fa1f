# A small model judges a smaller one by a principle. The reward function only measures what the policy learns.
seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 1.0e-5}
  generation: {max_new_tokens: 5}
data:
  train: train.jsonl
  validation: validation.jsonl
env:
  review: {reward: "measures.py:leaning"}
judges:
  tone:
    type: pairwise
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    verdict: probabilities
    default_principle: The better answer is more positive.
    alone: true
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 20
  val_at_start: true
  val_period: 10
checkpointing: {save_period: 20}

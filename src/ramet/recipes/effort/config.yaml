# Teaches a small model to be brief where a prompt has the marker, and only there.
seed: 0
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer: {lr: 1.0e-5}
  generation: {max_new_tokens: 24}
data:
  train: train.jsonl
  validation: {marked: marked.jsonl, unmarked: unmarked.jsonl}
env:
  travel: {reward: "rewards.py:names_the_city"}
shaping:
  effort_levels: {low_string: "{effort: low}", low_weight: 1.0, low_ub: 24}
# Nothing rewards a long answer, so only this term keeps brevity from spreading to the unmarked prompts. Advantages that
# are normalised would drown it.
loss_fn: {reference_policy_kl_penalty: 0.1}
grpo:
  adv_estimator: {normalize_rewards: false}
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 40
  val_at_start: true
  val_period: 10
  val_num_generations_per_prompt: 2
checkpointing: {save_period: 40}

# Needs the frameworks beside Ramet. Keep the environments and the sources of those that you use.
# This model only shows that all runs on a laptop. To earn any reward, name one that can call tools.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 4096
  tokenizer: {tools_as_text: true}
  generation: {max_new_tokens: 48}
data:
  train:
    - {path: train.jsonl, env: openai_agents}
    - {path: train.jsonl, env: langgraph}
    - {path: train.jsonl, env: pydantic_ai}
    - {path: train.jsonl, env: smolagents}
    - {path: train.jsonl, env: anthropic}
env:
  openai_agents: {agent: "with_openai_agents.py:play", reward: "stockroom.py:correct"}
  langgraph: {agent: "with_langgraph.py:play", reward: "stockroom.py:correct"}
  pydantic_ai: {agent: "with_pydantic_ai.py:play", reward: "stockroom.py:correct"}
  smolagents: {agent: "with_smolagents.py:play", reward: "stockroom.py:correct"}
  anthropic: {agent: "with_anthropic.py:play", reward: "stockroom.py:correct"}
grpo: {num_prompts_per_step: 5, num_generations_per_prompt: 4, max_rollout_turns: 4, max_num_steps: 3}

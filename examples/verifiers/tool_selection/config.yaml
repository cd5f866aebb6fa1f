defaults: ../base.yaml
env:
  vf:
    environment_name: tool_selection
    packages: [./]
policy:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
  generation: {max_new_tokens: 96}

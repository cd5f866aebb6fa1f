defaults: ../base.yaml
env:
  vf:
    environment_name: maths_tools
    packages: [./]
policy:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct
  generation: {max_new_tokens: 96}

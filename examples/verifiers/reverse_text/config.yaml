defaults: ../base.yaml
env:
  vf:
    environment_name: reverse_text
    packages: [./]
policy:
  generation: {max_new_tokens: 16}

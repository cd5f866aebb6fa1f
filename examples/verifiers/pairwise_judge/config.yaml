defaults: ../base.yaml
env:
  vf:
    environment_name: pairwise_judge
    packages: [./]
    environment_config: {base_url: "http://127.0.0.1:8000/v1", model: judge}    # any OpenAI-style server
grpo: {val_at_start: false, val_at_end: false}

defaults: ../base.yaml
env:
  vf:
    environment_name: policy_judge
    packages: [./, ../pairwise_judge]
grpo: {val_at_start: false, val_at_end: false}

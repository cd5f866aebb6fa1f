defaults: ../base.yaml
env:
  vf:
    environment_name: mixed_group
    packages: [./, ../reverse_text, ../alphabet_sort, ../tool_selection]
data:
  train:
    - {vf: mixed_group/reverse, weight: 2}
    - {vf: mixed_group/sort, weight: 1}
    - {vf: mixed_group/tools, weight: 1}
  validation: {vf: mixed_group}

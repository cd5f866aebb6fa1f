defaults: ../base.yaml
env:
  vf:
    environment_name: alphabet_sort
    packages: [./]

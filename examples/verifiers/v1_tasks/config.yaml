defaults: ../base.yaml
env:
  vf:
    spelling: {environment_name: v1_spelling, packages: [./], max_eval_rows: 4}
    guessing: {environment_name: v1_guessing, packages: [./], max_train_rows: 64, max_eval_rows: 8}
    warehouse: {environment_name: v1_warehouse, packages: [./], max_eval_rows: 4}
    contest: {environment_name: v1_contest, packages: [./], rollouts_per_episode: 4}
grpo: {max_num_epochs: null}

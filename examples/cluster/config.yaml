# The quickstart, graded by three replicas on three nodes.
# On one machine, add env.nemo_gym.placement_strategy=LOCAL.
defaults: ../../src/ramet/recipes/quickstart/config.yaml
env:
  nemo_gym:
    ray_head_node_address: ${oc.env:RAY_ADDRESS,null}
    shards:
      - {name: graders, environments: [extract], replicas: 3, actor_cpus: 1}

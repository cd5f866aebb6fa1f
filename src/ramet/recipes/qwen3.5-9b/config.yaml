# Gated DeltaNet and attention on eight GPUs of 80 GB in one machine, where ranks and vLLM servers take turns.
defaults: ../qwen3-4b/config.yaml
policy:
  model_name: Qwen/Qwen3.5-9B
  dtensor_v2_cfg: {data_parallel_size: 8}
  generation:
    vllm_cfg: {replicas: 8}

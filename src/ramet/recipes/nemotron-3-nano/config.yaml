# Mamba2, attention and experts on three Ray nodes with eight GPUs of 80 GB each, laid out as for qwen3-30b-a3b.
defaults: ../qwen3-30b-a3b/config.yaml
policy:
  model_name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  generation:
    vllm_cfg: {replicas: 4, tensor_parallel_size: 2}    # It has two key-value heads.

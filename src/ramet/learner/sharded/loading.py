"""Loads a rank's shard of a model. The module is built on the meta device, so no rank ever holds all of it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.errors import ConfigError
from ramet.learner.sharded.mesh import KEY, Mesh, replace_tensor, shard_module
from ramet.learner.sharded.shards import own_part, region_of
from ramet.model import layout, lora, mxfp4
from ramet.model.context import ContextParallelNetwork
from ramet.model.loading import add_adapter, fetch_weights, load_skeleton, precision_of, set_up_replay
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.model.settings import ModelSettings
from ramet.model.stored import Stored


def load_shard(
    settings: ModelSettings, name: str, mesh: Mesh, *, trainable: bool, merged: Path | None = None
) -> Policy:
    """The sharded form of `load_policy`. The policy's `masters` are this rank's shards.

    `merged` has the whole weights of the configured model, if that is an adapter.
    """
    dtype = getattr(torch, precision_of(settings, mesh.device))
    base = settings.model_name if settings.lora else name
    if merged and base == settings.model_name:
        base = str(merged)
    module = load_skeleton(base)
    quantization = mxfp4.quantization_of(module.config)
    if quantization:
        raise ConfigError(f"{KEY}: cannot shard {base}, which is in {quantization}. Start from its bfloat16 checkpoint")
    reader = layout.CheckpointReader(module, mxfp4.Unpacked(Stored(fetch_weights(base), "model")), base)
    adapter, given = _with_adapter(module, settings, name) if settings.lora else (None, {})
    if not trainable:
        module.requires_grad_(False)
    for weight in module.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.to(dtype)

    shard_module(module, mesh, dtype)
    buffers = dict(module.named_buffers(remove_duplicate=False))
    module.to_empty(device="cpu" if mesh.settings.cpu_offload else mesh.device)
    for key, buffer in buffers.items():
        replace_tensor(module, key, buffer.to(mesh.device))
    for key, tensor in module.state_dict().items():
        part = own_part(tensor)
        if part.numel():
            region = region_of(tensor)
            part.copy_(given[key][region] if key in given else reader.read(lora.name_in_base(key), region))

    network = _network(module, settings, mesh)
    module.reshard()
    if trainable:
        set_up_replay(network, settings)
        module.reshard()
    policy = Policy(network, None, trainable=trainable, adapter=adapter, kernels=mesh.settings.keeps_layers_whole)
    module.reshard()
    return policy


def _network(module: Any, settings: ModelSettings, mesh: Mesh) -> Network:
    if mesh.settings.context_parallel_size == 1:
        return Network(module, share=settings.share_prefixes, device=mesh.device)
    network = ContextParallelNetwork(module, mesh.context_group, mesh.device)
    if not network.runs_trees:
        raise ConfigError(
            f"{KEY}.context_parallel_size: ranks split a prefix tree, and {settings.model_name} cannot run on one"
        )
    return network


def _with_adapter(module: Any, settings: ModelSettings, name: str) -> tuple[Any, dict[str, Tensor]]:
    """The adapter and its weights. The module is left on the meta device."""
    # An adapter is made where its layer is. The layers' memory is never touched, and so costs nothing.
    _move(module, "cpu")
    adapter = add_adapter(module, settings, name)
    weights = {key: each.detach() for key, each in module.named_parameters() if each.requires_grad}
    _move(module, "meta")
    if not any(weight.requires_grad for weight in module.get_decoder().parameters()):
        module.enable_input_require_grads()  # FSDP2 reduces no gradient unless one reaches a layer.
    return adapter, weights


def _move(module: Any, device: str) -> None:
    """Give the weights new memory, and leave the buffers and the ties as they are."""
    moved: dict[Tensor, Tensor] = {}
    for name, weight in list(module.named_parameters(remove_duplicate=False)):
        if weight not in moved:
            moved[weight] = torch.nn.Parameter(torch.empty(weight.shape, device=device), weight.requires_grad)
        replace_tensor(module, name, moved[weight])

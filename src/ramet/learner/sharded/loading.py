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
    adapter, given = None, {}
    if settings.lora:
        # An adapter is made where its layer is. The layers' memory is never touched, and so costs nothing.
        _move(module, "cpu")
        adapter = add_adapter(module, settings, name)
        given = {name: each.detach() for name, each in module.named_parameters() if each.requires_grad}
        _move(module, "meta")
    if not trainable:
        for weight in module.requires_grad_(False).parameters():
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

    if mesh.settings.context_parallel_size > 1:
        network: Network = ContextParallelNetwork(module, mesh.context_group, mesh.device)
        if not network.runs_trees:
            raise ConfigError(
                f"{KEY}.context_parallel_size: ranks split a prefix tree, and {settings.model_name} cannot run on one"
            )
    else:
        network = Network(module, share=settings.share_prefixes, device=mesh.device)
    module.reshard()
    if trainable:
        set_up_replay(network, settings)
        module.reshard()
    stored = torch.float32 if trainable else dtype
    policy = Policy(network, stored, trainable=trainable, adapter=adapter, kernels=mesh.settings.keeps_layers_whole)
    module.reshard()
    return policy


def _move(module: Any, device: str) -> None:
    """Give the weights new memory, and leave the buffers and the ties as they are."""
    moved: dict[Tensor, Tensor] = {}
    for name, weight in list(module.named_parameters(remove_duplicate=False)):
        if weight not in moved:
            moved[weight] = torch.nn.Parameter(torch.empty(weight.shape, device=device), weight.requires_grad)
        replace_tensor(module, name, moved[weight])

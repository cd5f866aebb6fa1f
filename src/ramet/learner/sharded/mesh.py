"""How the ranks are arranged, and how a stock model is spread over them.

Trees see the ranks as [data, context, tensor], and only differ along the first axis. Dense weights see them as
[data and context, tensor], and experts as [copies, experts]. FSDP2 shards along the first axis of these two, and the
model's own plans along the second.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import ConfigError
from ramet.learner.settings import ShardingSettings
from ramet.learner.sharded import adapters

KEY = "policy.dtensor_v2_cfg"

_PLANS_SINCE = "5.27"


@dataclass(frozen=True, slots=True)
class Mesh:
    settings: ShardingSettings
    device: torch.device
    trees: DeviceMesh
    dense: DeviceMesh
    experts: DeviceMesh

    @property
    def data_rank(self) -> int:
        return self.trees.get_local_rank("dp")

    @property
    def context_group(self) -> dist.ProcessGroup:
        """The ranks that split this rank's trees."""
        return self.trees.get_group("cp")


def make_mesh(settings: ShardingSettings, device: torch.device) -> Mesh:
    """Every rank must call this. The axes have the names that `transformers` looks for."""
    tensor, experts = settings.tensor_parallel_size, settings.expert_parallel_size

    def with_axes(**sizes: int) -> DeviceMesh:
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():  # They do not inherit it.
            group.set_timeout(timedelta(seconds=settings.timeout_s))
        return mesh

    trees = with_axes(dp=settings.data_parallel_size, cp=settings.context_parallel_size, tp=tensor)
    dense = with_axes(pp=1, fsdp=settings.fsdp_size, tp=tensor)
    if experts == 1:
        return Mesh(settings, device, trees, dense, dense)
    return Mesh(settings, device, trees, dense, with_axes(efsdp=dist.get_world_size() // experts, ep=experts))


def check_fit(module: Any, settings: ShardingSettings) -> None:
    """Refuse a mesh that the model cannot be spread over."""
    config = module.config.get_text_config()
    kind = type(module).__name__
    experts = [each.num_experts for each in _experts_of(module)]
    heads = {name: getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads")}
    axes = {
        "tensor_parallel_size": (config.base_model_tp_plan, heads),
        "expert_parallel_size": (experts, {"number of experts": min(experts, default=None)}),
    }
    problems = []
    styles = (config.base_model_tp_plan or {}).values()
    if settings.tensor_parallel_size > 1 and any(style.startswith("packed_") for style in styles):
        # A rank reads one slice of each weight, and would get the wrong values.
        problems.append(f"{KEY}.tensor_parallel_size: must be 1, as the plan of {kind} interleaves the ranks' weights")
    for key, (plan, counts) in axes.items():
        size = getattr(settings, key)
        if size == 1:
            continue
        if Version(transformers.__version__) < Version(_PLANS_SINCE):
            problems.append(f"{KEY}.{key}: needs transformers {_PLANS_SINCE} or later")
        elif not plan:
            problems.append(f"{KEY}.{key}: is {size}, but {kind} has no plan for that kind of parallelism")
        else:
            problems += [
                f"{KEY}.{key}: is {size}, which does not divide the model's {name} ({count})"
                for name, count in counts.items()
                if count and count % size
            ]
    if problems:
        raise ConfigError(*problems)


def shard_module(module: Any, mesh: Mesh, dtype: torch.dtype) -> None:
    """Turn the weights of a module on the meta device into shards. It then computes in `dtype`."""
    settings = mesh.settings
    if settings.tensor_parallel_size > 1 or settings.expert_parallel_size > 1:
        _apply_plans(module, mesh)
    offload = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if settings.cpu_offload else OffloadPolicy()
    options: dict[str, Any] = {"mp_policy": MixedPrecisionPolicy(dtype, torch.float32), "offload_policy": offload}
    # Also on one data rank: FSDP2 keeps the float32 weights, and gives each pass fresh gradients. The plans' hooks add
    # a norm's gradient up across ranks after every pass, and would count an accumulated one again each time.
    if settings.expert_parallel_size > 1:
        with adapters.taken_off(module):
            layers_of_experts = _experts_of(module)
        for experts in layers_of_experts:
            fully_shard(experts, mesh=mesh.experts["efsdp"], reshard_after_forward=True, **options)
    for layer in [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]:
        fully_shard(layer, mesh=mesh.dense["fsdp"], reshard_after_forward=True, **options)
    # The output head stays whole after the forward pass, as ranks call it on their own, each as often as it needs to.
    fully_shard(module, mesh=mesh.dense["fsdp"], reshard_after_forward=False, **options)
    for part in module.modules():
        if isinstance(part, FSDPModule):
            # The loss is normalised over the whole update already, so the ranks' gradients add.
            part.set_gradient_divide_factor(1.0)
            part.set_force_sum_reduction_for_comms(True)


def _apply_plans(module: Any, mesh: Mesh) -> None:
    from transformers.distributed.configuration_utils import DistributedConfig
    from transformers.distributed.utils import TransformersDeviceMesh

    class PlansOnly(DistributedConfig):
        """Leaves FSDP2 to us. The model's own plan for it would tie each call of the head to the other ranks."""

        dp_size = 1

    settings = mesh.settings
    plans = PlansOnly(
        tp_size=settings.tensor_parallel_size,
        fsdp_size=settings.fsdp_size,
        ep_size=settings.expert_parallel_size,
        ep_implementation="all_to_all",
    )
    ties = module.all_tied_weights_keys
    with adapters.taken_off(module):
        for name in ties:  # A plan needs a weight of its own under each name.
            replace_tensor(module, name, torch.nn.Parameter(module.get_parameter(name).data))
        styles, _, _ = module._resolve_parallel_plans(plans)
        module.maybe_distribute_model(module, plans, TransformersDeviceMesh(mesh.dense, mesh.experts))
        del module.config.distributed_config
        for name, source in ties.items():
            replace_tensor(module, name, module.get_parameter(source))
    adapters.follow_plans(module, styles, mesh.dense["tp"])


def replace_tensor(module: Any, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)


def _experts_of(module: Any) -> list[Any]:
    """The modules that hold a layer's experts, if the model has a plan for sending tokens to them."""
    plan = getattr(module.config.get_text_config(), "base_model_ep_plan", None) or {}
    endings = tuple(name.rpartition("*")[2] for name, style in plan.items() if style == "ep_dispatch_experts")
    return [each for name, each in module.named_modules() if name.endswith(endings)]

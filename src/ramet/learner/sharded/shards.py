"""Between shards and whole tensors. Files hold whole ones, so any number of ranks can read them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ramet.model.stored import write_index

Named: TypeAlias = Iterable[tuple[str, Tensor]]

_FILE_BYTES = 4 << 30


def region_of(tensor: Tensor) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(None) for _ in tensor.shape)
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def own_part(tensor: Tensor) -> Tensor:
    """It shares the tensor's memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def like(weight: Tensor, part: Tensor) -> Tensor:
    """The tensor that is sharded as `weight` is, and of which this rank has `part`."""
    assert isinstance(weight, DTensor)
    # Not `from_local`, which would move an offloaded part to the GPU.
    return DTensor(part, weight._spec, requires_grad=False)


def copies_of(weight: Tensor) -> int:
    """How many ranks hold the same shard as this one."""
    assert isinstance(weight, DTensor)
    axes = zip(weight.device_mesh.shape, weight.placements, strict=True)
    return dist.get_world_size() // math.prod(size for size, placement in axes if not placement.is_replicate())


def gathered(tensors: Named, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time. Every rank must take them all."""
    for name, tensor in tensors:
        whole = tensor.detach()
        if isinstance(whole, DTensor):
            whole = whole.to(whole.device_mesh.device_type, dtype).full_tensor()  # type: ignore[attr-defined]
        yield name, whole


def write(
    tensors: Mapping[str, Tensor],
    folder: Path,
    stem: str,
    dtype: torch.dtype | None = None,
    convert: Callable[[Named], Named] = lambda tensors: tensors,
) -> None:
    """Every rank must call this. Each keeps one file's tensors in turn, then all write at once, so none holds all.

    If a rank cannot write, all raise its error.
    """
    ranks, rank = dist.get_world_size(), dist.get_rank()
    groups = _groups(tensors)
    files: dict[str, str] = {}
    total_bytes = 0
    for first in range(0, len(groups), ranks):
        own: dict[str, Tensor] = {}
        for number, names in enumerate(groups[first : first + ranks], first):
            for name, whole in convert(gathered(((name, tensors[name]) for name in names), dtype)):
                files[name] = f"{stem}-{number + 1:05d}-of-{len(groups):05d}.safetensors"
                total_bytes += whole.nbytes
                if number % ranks == rank:
                    own[name] = whole.to("cpu", copy=True).contiguous()
        together(_write_file, own, folder, files)
    together(write_index if rank == 0 else None, folder, stem, files, total_bytes)


def together(function: Callable[..., object] | None, *arguments: object) -> None:
    """Return in every rank once each has called its function, or raise in all what one of those has raised."""
    errors: list[Exception | None] = [None] * dist.get_world_size()
    try:
        if function is not None:
            function(*arguments)
    except Exception as error:
        errors[dist.get_rank()] = OSError(str(error))
    dist.all_gather_object(errors, errors[dist.get_rank()])
    if any(errors):
        raise next(filter(None, errors))


def _write_file(tensors: dict[str, Tensor], folder: Path, files: Mapping[str, str]) -> None:
    if tensors:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / files[next(iter(tensors))], {"format": "pt"})


def _groups(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The tensors of each file: about as many files as ranks, or more if those would be too large."""
    sizes = {name: tensor.numel() * tensor.element_size() for name, tensor in tensors.items()}
    limit = min(_FILE_BYTES, sum(sizes.values()) / dist.get_world_size())
    groups: list[list[str]] = []
    filled = math.inf
    for name, size in sizes.items():
        if filled >= limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    return groups

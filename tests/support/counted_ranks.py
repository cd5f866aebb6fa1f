"""One rank of a sharded learner at its real size, on the meta device. Its collectives move nothing."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_init, _fsdp_param_group, _fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from ramet.learner.sharded import loading
from ramet.learner.sharded.mesh import make_mesh
from support.counted_gpu import counted_gpu

META = torch.device("meta")


@contextmanager
def counted_rank(monkeypatch, settings):
    """Gives the counts and the mesh. In the block `load_shard` needs a config, and no weights."""
    monkeypatch.setattr(torch, "meta", torch.cpu, raising=False)  # Where FSDP2 looks for its streams.
    monkeypatch.setattr(_fully_shard, "_get_device_from_mesh", lambda _: META)
    monkeypatch.setattr(_fsdp_param_group.FSDPParamGroup, "_validate_no_meta_params", lambda _: None)
    monkeypatch.setattr(dist.ProcessGroup, "set_timeout", lambda *_: None)
    monkeypatch.setattr(_fsdp_init, "_move_states_to_device", lambda *_: None)
    monkeypatch.setattr(loading, "Stored", lambda *_: {})
    monkeypatch.setattr(loading.layout, "CheckpointReader", _NoWeights)
    monkeypatch.setattr(torch, "autocast", lambda **_: nullcontext())  # peft turns it off, which fails on this device.
    resize = torch.UntypedStorage.resize_

    def counted_resize(storage, size):
        """It is how FSDP2 frees a layer's whole weights."""
        resize(storage, size)
        counts.resized(storage)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=settings.world_size)
    try:
        mesh = replace(make_mesh(settings, torch.device("cpu")), device=META)
        with counted_gpu(monkeypatch) as counts:
            monkeypatch.setattr(torch.UntypedStorage, "resize_", counted_resize)
            yield counts, mesh
    finally:
        dist.destroy_process_group()


class _NoWeights:
    def __init__(self, *_):
        pass

    def read(self, name, region):
        return torch.empty((), device=META)

"""The most bytes that new tensors hold at once. Unlike a process's size, that is the same in every run."""

import weakref

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = self._now = 0
        self._seen = weakref.WeakSet()
        self._sizes = {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self._seen.update(_storages((arguments, *(keywords or {}).values())))
        result = function(*arguments, **keywords or {})
        for storage in _storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self.resized(storage)
                weakref.finalize(storage, self._freed, id(storage))
        return result

    def resized(self, storage):
        """A storage changes its size without an operator, so this must be told of it."""
        self._add(storage.nbytes() - self._sizes.get(id(storage), 0))
        self._sizes[id(storage)] = storage.nbytes()

    def restart(self):
        """Forget the peak so far. Returns what is held now."""
        self.bytes = self._now
        return self._now

    def _freed(self, key):
        self._add(-self._sizes.pop(key))

    def _add(self, size):
        self._now += size
        self.bytes = max(self.bytes, self._now)


class Saved:
    """Counts the bytes that the thread of a policy saves for backward passes, apart from weights."""

    def __init__(self, policy):
        self.bytes = 0
        self._seen = weakref.WeakSet()
        policy.compute_now(saved_tensors_hooks(self._count, lambda tensor: tensor).__enter__)

    def _count(self, tensor):
        storage = tensor.untyped_storage()
        if not isinstance(tensor._base, Parameter) and not isinstance(tensor, Parameter) and storage not in self._seen:
            self._seen.add(storage)
            self.bytes += storage.nbytes()
        return tensor


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def _storages(value):
    return [each.untyped_storage() for each in tensors_in(value) if not each.is_mkldnn]

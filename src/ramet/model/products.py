"""Float32 matrix products on a CPU, each by the library that is faster at it.

The choice follows the processor and never a timing, since it changes the rounding.
"""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()


def _outruns_mkl() -> bool:
    """MKL uses AVX-512 only on Intel's processors."""
    with suppress(OSError):
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text(encoding="ascii", errors="replace")
        return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


_PREFERS_ONEDNN = HAS_ONEDNN and _outruns_mkl()


def packed(weight: Tensor) -> Tensor:
    """A copy in oneDNN's own layout. With a few dozen rows, `linear` is then a third faster or more."""
    result: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
    return result


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:  # [..., in], [out, in] -> [..., out]
    if weight.is_mkldnn or (_PREFERS_ONEDNN and rows.numel()):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return result.detach()  # It is a view, which autograd would not let a model change in place.
    result = torch.nn.functional.linear(rows, weight)
    return result if bias is None else result.add_(bias)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, in place."""
    if total is not None and not _PREFERS_ONEDNN:
        return total.addmm_(left, right)
    product = linear(left, right.T)
    return product if total is None else total.add_(product)

"""Reads and writes rows of a pool of recurrent states, which is reached through its address as the KV cache is."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def read(rows: Tensor, address: Tensor, places: Tensor) -> Tensor:
    """Fill the contiguous `rows` from their places. A negative place is padding, and reads as zeros."""
    _launch(rows, address, places, writes=False)
    return rows


def write(rows: Tensor, address: Tensor, places: Tensor) -> None:
    _launch(rows.contiguous(), address, places, writes=True)


def _launch(rows: Tensor, address: Tensor, places: Tensor, *, writes: bool) -> None:
    size = rows[0].numel()
    _copy_states[(len(rows), triton.cdiv(size, _BLOCK))](rows, address, places, size, _BLOCK, writes)


@triton.jit
def _copy_states(
    rows: tl.tensor,
    address: tl.tensor,
    places: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    place = tl.load(places + row)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pool = tl.multiple_of(tl.load(address).to(tl.pointer_type(rows.dtype.element_ty)), 16)
    in_rows, in_pool = rows + row * SIZE + columns, pool + place * SIZE + columns
    inside = (columns < SIZE) & (place >= 0)
    if WRITES:
        tl.store(in_pool, tl.load(in_rows, inside), inside)
    else:
        tl.store(in_rows, tl.load(in_pool, inside, other=0), columns < SIZE)

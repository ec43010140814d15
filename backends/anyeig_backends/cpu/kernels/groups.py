"""Move a group of matrices, one for each lane, between arrays and scratch memory."""

from typing import Any

import numpy as np

from anyeig_backends.cpu.kernels.compiler import step
from anyeig_backends.cpu.kernels.simd import (
    VECTOR_BYTES,
    Grid,
    Lanes,
    Line,
    gather,
    lane_count,
    scatter,
    set_lane,
    where,
)

_SPILL = 8  # vectors that `gather` may touch past the end of a row


def lanes_for(dtype: np.dtype[Any]) -> int:
    """Return how many matrices make a group."""
    return VECTOR_BYTES * 8 // np.finfo(dtype).bits


@step
def row_length(n: int) -> int:
    """Return the stride of scratch rows: odd, so that a column spreads over the whole cache."""
    return (n + 1) | 1


def scratch(dtype: np.dtype[Any], n: int, rows: int) -> Any:
    """Allocate aligned memory for `as_grid`."""
    size = (rows * row_length.py_func(n) + _SPILL) * lanes_for(dtype) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype)


@step
def locate(starts: Any, members: Any, array: Any, like: Grid) -> None:
    """Find each member in a stack. A stack of one is shared by all."""
    stride = array.size // len(array) if len(array) > 1 else 0
    for lane in range(lane_count(like)):
        starts[lane] = members[lane] * stride


@step
def load(x: Grid, array: Any, members: Any, starts: Any, rows: int, n: int) -> None:
    """Read the top left corner of each member of a three-dimensional stack."""
    locate(starts, members, array, x)
    for i in range(rows):
        gather(x[i], array, starts, i * array.shape[2], n)


@step
def load_diagonal(line: Line, array: Any, members: Any, n: int) -> None:
    """Read the real part of each member's diagonal."""
    for lane in range(lane_count(line)):
        member = members[lane] if len(array) > 1 else 0
        for i in range(n):
            set_lane(line, i, lane, array[member, i, i].real)


@step
def store(x: Grid, array: Any, members: Any, starts: Any, rows: int, n: int) -> None:
    """Undo `load`."""
    locate(starts, members, array, x)
    for i in range(rows):
        scatter(x[i], array, starts, i * array.shape[2], n)


@step
def clear_padding(x: Grid, n: int, smallest: int, sizes: Lanes, diagonal: float) -> None:
    """Decouple the rows past each lane's own size."""
    for i in range(smallest, n):
        is_real = sizes > i
        for j in range(i):
            x[i, j], x[j, i] = where(is_real, x[i, j], 0.0), where(is_real, x[j, i], 0.0)
        x[i, i] = where(is_real, x[i, i], diagonal)

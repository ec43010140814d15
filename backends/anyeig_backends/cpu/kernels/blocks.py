"""Products of a real matrix with a block of columns, a cache line of the block at a time.

A panel is as many columns of a block as fill one line (for a dense matrix, half of one), stored by
themselves. Each kernel does the share `start` to `stop` of its job, and no result depends on which
thread does which.
"""

from typing import Any

from numba import uintp

from anyeig_backends.cpu.host import NDArray
from anyeig_backends.cpu.kernels.cache_line import (
    LINE_BYTES,
    half_zeros,
    load,
    load_half,
    multiply_add,
    prefetch,
    store,
    zeros,
)
from anyeig_backends.cpu.kernels.compiler import kernel, step

Csr = tuple[NDArray, NDArray, NDArray]

# Columns summed at a time. Short sums round less.
_DENSE_CHUNK = 256


@step
def _add_row_product(csr: Csr, row: int, x: NDArray, column: int, total: Any) -> Any:
    starts, columns, values = csr
    for entry in range(starts[row], starts[row + 1]):
        total = multiply_add(values[entry], load(x, columns[entry], column), total)
    return total


@kernel
def sparse_multiply(csr: Csr, x: NDArray, out: NDArray, start: int, stop: int) -> None:
    """Set out = A x, for a block at least one line wide."""
    width, m = LINE_BYTES // x.itemsize, x.shape[1]
    for row in range(start, stop):
        for column in range(0, m, width):
            column = min(column, m - width)  # the last line may overlap the one before
            store(out, row, column, _add_row_product(csr, row, x, column, zeros(x)))


@kernel
def sparse_recur(
    csr: Csr,
    z: NDArray,
    previous: NDArray,
    source: NDArray,
    centre: float,
    gains: NDArray,
    dampings: NDArray,
    start: int,
    stop: int,
) -> None:
    """Run a `Recurrence` on panels, each step over the iterate before last.

    More than one step needs all the rows. `dampings` are negated.
    """
    for index in range(gains.shape[0]):
        gain, damping = load(gains, index, 0), load(dampings, index, 0)
        for row in range(start, stop):
            total = multiply_add(-centre, load(z, row, 0), load(source, row, 0))
            total = _add_row_product(csr, row, z, 0, total)
            damped = multiply_add(damping, load(previous, row, 0), zeros(z))
            store(previous, row, 0, multiply_add(gain, total, damped))
        z, previous = previous, z


@step
def _add_tile(
    a: NDArray, x: NDArray, out: NDArray, i: int, start: int, stop: int, mirror: bool, ahead: int
) -> None:
    """Add the product with eight rows from i, over these columns; with `mirror`, its transpose too.

    The rows from `ahead` are fetched meanwhile.
    """
    last = a.shape[0] - 1
    a0, a1, a2, a3 = a[i], a[min(i + 1, last)], a[min(i + 2, last)], a[min(i + 3, last)]
    a4, a5 = a[min(i + 4, last)], a[min(i + 5, last)]
    a6, a7 = a[min(i + 6, last)], a[min(i + 7, last)]
    x0, x1, x2, x3 = (
        load_half(x, i, 0),
        load_half(x, i + 1, 0),
        load_half(x, i + 2, 0),
        load_half(x, i + 3, 0),
    )
    x4, x5, x6, x7 = (
        load_half(x, i + 4, 0),
        load_half(x, i + 5, 0),
        load_half(x, i + 6, 0),
        load_half(x, i + 7, 0),
    )
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = half_zeros(x)
    for j in range(uintp(start), uintp(stop)):
        prefetch(a, uintp(ahead) + (j & uintp(7)), j)
        line = load_half(x, j, 0)
        s0, s1 = multiply_add(a0[j], line, s0), multiply_add(a1[j], line, s1)
        s2, s3 = multiply_add(a2[j], line, s2), multiply_add(a3[j], line, s3)
        s4, s5 = multiply_add(a4[j], line, s4), multiply_add(a5[j], line, s5)
        s6, s7 = multiply_add(a6[j], line, s6), multiply_add(a7[j], line, s7)
        if mirror:
            line = multiply_add(a1[j], x1, multiply_add(a0[j], x0, half_zeros(x)))
            line = multiply_add(a3[j], x3, multiply_add(a2[j], x2, line))
            line = multiply_add(a5[j], x5, multiply_add(a4[j], x4, line))
            _accumulate(out, j, multiply_add(a7[j], x7, multiply_add(a6[j], x6, line)))
    for offset, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
        _accumulate(out, i + offset, total)


@step
def _accumulate(out: NDArray, row: int, line: Any) -> None:
    store(out, row, 0, multiply_add(1.0, line, load_half(out, row, 0)))


@kernel
def dense_multiply(
    a: NDArray, x: NDArray, parts: NDArray, is_symmetric: bool, start: int, stop: int
) -> None:
    """Add to some `parts`, whose sum is A x. Of a symmetric A only the lower triangle is read.

    x and each part are stacks of panels, with seven more rows of zeros. The parts take strips of
    eight rows in turn. BLAS would copy A first, which for a narrow block takes most of its time.
    """
    n, stride = a.shape[0], 8 * parts.shape[0]
    for part in range(start, stop):
        for i in range(8 * part, n, stride):
            end = i if is_symmetric else n
            for panel in range(x.shape[0]):
                columns, out = x[panel], parts[part, panel]
                for first in range(0, end, _DENSE_CHUNK):
                    last = min(first + _DENSE_CHUNK, end)
                    _add_tile(a, columns, out, i, first, last, is_symmetric, i + stride)
                _add_tile(a, columns, out, i, end, min(end + 8, n), False, i + stride)

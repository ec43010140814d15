"""Matrix products and the inverse Cholesky factor, on lanes."""

from typing import Any

from anyeig_backends.cpu.kernels.compiler import step
from anyeig_backends.cpu.kernels.groups import fetch_ahead
from anyeig_backends.cpu.kernels.simd import (
    Grid,
    abs_squared,
    conj,
    real,
    sqrt,
    strip,
    strip_depth,
    transpose,
)

FULL, UPPER, LOWER = 0, 1, 2


@step
def multiply(
    out: Grid, x: Grid, y: Grid, n: int, y_shape: int, out_shape: int, integers: Any
) -> None:
    """Set out = x y, reading only the `y_shape` of y. A LOWER `out_shape` skips the rest of out."""
    for top in range(0, n, strip_depth(x)):
        for _ in range(strip_depth(x)):
            fetch_ahead(integers, x)
        left, result = strip(x, top, n), strip(out, top, n)
        for j in range(min(top + strip_depth(x), n) if out_shape == LOWER else n):
            column = transpose(y)[j]
            start = j if y_shape == LOWER else 0
            total = left[start] * column[start]
            for k in range(start + 1, j + 1 if y_shape == UPPER else n):
                total += left[k] * column[k]
            result[j] = total


@step
def mirror(x: Grid, n: int) -> None:
    """Complete a Hermitian matrix from its lower triangle."""
    for i in range(n):
        x[i, i] = real(x[i, i])
        for j in range(i):
            x[j, i] = conj(x[i, j])


@step
def invert_cholesky(b: Grid, n: int) -> None:
    """Overwrite the lower triangle of b = L Lᴴ by L⁻¹. If there is none, its end is not finite."""
    for i in range(n):
        row = b[i]
        pivot = real(row[i])
        for j in range(i):
            total, above = row[j], b[j]
            for k in range(j):
                total -= row[k] * conj(above[k])
            row[j] = total * real(above[j])
            pivot -= abs_squared(row[j])
        row[i] = 1.0 / sqrt(pivot)
    for i in range(n - 1, 0, -1):
        row = b[i]
        for j in range(i - 1, -1, -1):
            column = transpose(b)[j]
            total = row[i] * column[i]
            for k in range(j + 1, i):
                total += row[k] * column[k]
            row[j] = -total * real(column[j])

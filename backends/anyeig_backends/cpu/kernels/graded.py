"""Graded matrices on lanes: the test of `anyeig._grading`, and Jacobi's method.

Jacobi's rotations keep each eigenvalue of a definite matrix to its own scale, in any order of the
rows (Demmel and Veselić, 1992). In an indefinite one they can mix a large row into a small one, so
each row's scale is carried along. No lane's arithmetic depends on its neighbours.
"""

from anyeig_backends.cpu.kernels.compiler import step
from anyeig_backends.cpu.kernels.simd import (
    Grid,
    Lanes,
    Line,
    Mask,
    abs_squared,
    bits_of,
    conj,
    epsilon,
    full_like,
    maximum,
    minimum,
    real,
    sign,
    smallest_normal,
    sqrt,
    transpose,
    where,
)

# Tiny random matrices are graded by chance, too often to leave them all to `anyeig._refine`.
LARGEST_BY_JACOBI = 16
_SWEEPS = 30  # LAPACK's limit


@step
def largest_in_row(a: Grid, n: int, i: int) -> Lanes:
    """Read only the lower triangle."""
    largest = abs(a[i, i])
    for j in range(n):
        largest = maximum(abs(a[max(i, j), min(i, j)]), largest)
    return largest


@step
def has_small_row(a: Grid, n: int, size: Lanes, limit: float) -> Mask:
    """Mark the lanes with a row whose scale is below size/limit."""
    found, least = size < 0.0, size * (1 / limit)
    for i in range(n):
        small = abs(a[i, i]) < least
        if bits_of(small):
            row = largest_in_row(a, n, i)
            found |= small & (row > 0.0) & (row < size * limit**-0.5)
    return found


@step
def is_wide(d: Line, n: int, sizes: Lanes, limit: float) -> Mask:
    """Mark the lanes whose real eigenvalues span a ratio above the limit."""
    smallest = largest = abs(d[0])
    for i in range(1, n):
        largest = maximum(abs(d[i]), largest)
        smallest = where(sizes > i, minimum(abs(d[i]), smallest), smallest)
    return smallest < largest * (1 / limit)


@step
def turn(x: Line, y: Line, n: int, turns: Mask, c: Lanes, s: Lanes) -> None:
    for k in range(n):
        x_k, y_k = x[k], y[k]
        x[k] = where(turns, c * x_k - conj(s) * y_k, x_k)
        y[k] = where(turns, c * y_k + s * x_k, y_k)


@step
def jacobi_sweep(a: Grid, n: int, chosen: Mask, z: Grid, vectors: bool, scales: Line) -> Mask:
    """Zero each entry that is large beside its two diagonal ones. Return the lanes that had any."""
    moved = chosen & ~chosen
    for p in range(n):
        for q in range(p + 1, n):
            first, second, square = real(a[p, p]), real(a[q, q]), abs_squared(a[p, q])
            noise = abs(first * second) * abs_squared(epsilon(a)) + smallest_normal(a)
            turns = chosen & (square > noise)
            if not bits_of(turns):
                continue
            moved |= turns
            half_gap = (second - first) * 0.5
            inverse = 1.0 / (half_gap + sign(half_gap) * sqrt(half_gap * half_gap + square))
            tangent, shift = a[p, q] * inverse, where(turns, square * inverse, 0.0)
            c = 1.0 / sqrt(abs_squared(tangent) + 1.0)
            turn(transpose(a)[p], transpose(a)[q], n, turns, c, c * tangent)
            if vectors:
                turn(z[p], z[q], n, turns, c, c * tangent)
            a[p, p], a[q, q] = first - shift, second + shift
            mixed = where(turns, abs_squared(c * tangent), 0.0)
            scale_p, scale_q = scales[p], scales[q]
            scales[p] = maximum(scale_p + mixed * (scale_q - scale_p), abs(shift))
            scales[q] = maximum(scale_q + mixed * (scale_p - scale_q), abs(shift))
            a[p, q] = where(turns, 0.0, a[p, q])
            for k in range(n):
                a[q, k] = conj(a[k, q])
            for k in range(n):
                a[p, k] = conj(a[k, p])
    return moved


@step
def solve_by_jacobi(
    a: Grid, n: int, chosen: Mask, limit: float, d: Line, z: Grid, vectors: bool, scales: Line
) -> Mask:
    """Replace d and the rows of z in the chosen lanes. Return those that remain doubtful, because
    a value is `limit` times smaller than the rows that were mixed into it."""
    size = full_like(d[0], 0.0)
    for i in range(n):
        scales[i] = largest_in_row(a, n, i)
        size = maximum(scales[i], size)
    for i in range(n):
        scales[i] = maximum(abs(a[i, i]), scales[i] * (scales[i] / size))
        for j in range(n if vectors else 0):
            z[i, j] = where(chosen, full_like(size, i == j), z[i, j])
    doubtful = chosen
    for _ in range(_SWEEPS):
        if bits_of(doubtful):
            doubtful = jacobi_sweep(a, n, doubtful, z, vectors, scales)
    for i in range(n):
        d[i] = where(chosen, real(a[i, i]), d[i])
        doubtful |= chosen & (scales[i] > abs(d[i]) * limit)
    return doubtful

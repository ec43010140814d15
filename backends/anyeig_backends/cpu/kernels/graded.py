"""Graded matrices on lanes: the test of `anyeig._dense.grading`, and Jacobi's method.

Jacobi's rotations keep each eigenvalue of a definite matrix to its own scale, in any order of the
rows (Demmel and Veselić, 1992). In an indefinite one they can mix a large row into a small one, so
each row's scale is carried along. No lane's arithmetic depends on its neighbours.
"""

from anyeig_backends.cpu.kernels.compiler import inline, step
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

# Small random matrices are graded by chance, too often to leave them all to `anyeig._dense.refine`.
LARGEST_BY_JACOBI = 16
_LARGEST_BY_CHANCE = 4  # up to this order, a random X Xᵀ is too often near singular as well
_SWEEPS = 30  # LAPACK's limit


@step
def measure_rows(a: Grid, n: int, scales: Line) -> Lanes:
    """Find the row scales, which are 0 for a row of zeros. Return the largest entry."""
    size = full_like(scales[0], 0.0)
    for i in range(n):
        row = abs(a[i, i])
        for j in range(n):
            row = maximum(abs(a[i, j]), row)
        scales[i], size = row, maximum(row, size)
    for i in range(n):
        scale = maximum(scales[i] * (scales[i] / size), abs(a[i, i]))
        scales[i] = where(scales[i] > 0.0, maximum(scale, smallest_normal(a)), 0.0)
    return size


@inline
def least_on_diagonal(a: Grid, n: int, sizes: Lanes) -> Lanes:
    """Return a lower bound of the row scales."""
    least = abs(a[0, 0])
    for i in range(1, n):
        least = where(sizes > i, minimum(abs(a[i, i]), least), least)
    return least


@step
def has_small_row(a: Grid, n: int, limit: float, scales: Line) -> Mask:
    least = measure_rows(a, n, scales) * (1 / limit)
    found = least < 0.0
    for i in range(n):
        found |= (scales[i] > 0.0) & (scales[i] < least)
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
    a: Grid, n: int, limit: float, d: Line, z: Grid, vectors: bool, scales: Line
) -> Mask:
    """Find the values d and the vectors z. Return the lanes that remain doubtful.

    A value is swamped if it is `limit` times below its row's scale. In a semidefinite matrix that
    is the doing of H, and more precision helps only a value that stands clear of rounding.
    """
    moving = measure_rows(a, n, scales) > 0.0
    positive = negative = swamped = clear = moving & ~moving
    for i in range(n if vectors else 0):
        for j in range(n):
            z[i, j] = 1.0 if i == j else 0.0
    for _ in range(_SWEEPS):
        if bits_of(moving):
            moving = jacobi_sweep(a, n, moving, z, vectors, scales)
    for i in range(n):
        d[i], least = real(a[i, i]), scales[i] * (1 / limit)
        positive, negative = positive | (d[i] > least), negative | (d[i] < -least)
        swamped |= abs(d[i]) < least
        if n > _LARGEST_BY_CHANCE:
            clear |= (abs(d[i]) < least) & (abs(d[i]) > scales[i] * epsilon(a) * 16.0)
    return moving | clear | (swamped & positive & negative)

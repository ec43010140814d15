"""Cuppen's divide and conquer for one large tridiagonal matrix, whose entries are at most 1.

LAPACK's xSTEDC spends most of its time on secular equations, one root at a time.
"""

import math
from typing import Any

import numpy as np

from anyeig_backends.cpu.kernels.compiler import kernel, step
from anyeig_backends.cpu.kernels.secular import exact_z, find_roots, write_vectors
from anyeig_backends.cpu.kernels.simd import as_grid, call_fortran, lane_count

Z, POLES, WEIGHTS, ABOVE, KEPT_Z, ORIGINS, OFFSETS, SETTLED, FACTORS = range(9)  # `reals`
ORDER, KINDS, KEPT, PLACES, SIZES = range(5)  # `integers`
REAL_ROWS, INTEGER_ROWS = FACTORS + 1, SIZES + 1
FIRST, BOTH, SECOND, DEFLATED = range(4)  # the halves in which a vector is not zero


@step
def sort_indices(d: Any, order: Any) -> None:
    for i in range(len(d)):
        j = i
        while j > 0 and d[order[j - 1]] > d[i]:
            order[j] = order[j - 1]
            j -= 1
        order[j] = i


@step
def deflate(d: Any, z: Any, rows: Any, lo: int, rho: float, integers: Any) -> int:
    """Mark the pairs that rho·z zᵀ cannot move. List the others, and count them.

    Each is judged on its own scale, so that a large value elsewhere costs a small one no digits.
    """
    order, kinds, kept, k = integers[ORDER], integers[KINDS], integers[KEPT], 0
    eps = np.finfo(d.dtype).eps
    sort_indices(d, order)
    for j in order[: len(d)]:
        limit = 2 * eps * max(abs(d[j]), rho, eps**3)
        if rho * abs(z[j]) <= limit:
            kinds[j] = DEFLATED
            continue
        i = kept[max(k - 1, 0)]
        if k and abs((d[j] - d[i]) * z[i] * z[j]) <= limit * (z[i] ** 2 + z[j] ** 2):
            # Turn two vectors of nearly one eigenvalue, so that one of them has no part in z.
            length = np.sqrt(z[i] ** 2 + z[j] ** 2)
            c, s, x, y = z[j] / length, z[i] / length, rows[lo + i][lo:], rows[lo + j][lo:]
            for column in range(len(d)):
                x[column], y[column] = c * x[column] - s * y[column], s * x[column] + c * y[column]
            shift = s * s * (d[j] - d[i])
            d[i], d[j], z[j] = d[i] + shift, d[j] - shift, length
            kinds[i], kinds[j] = DEFLATED, kinds[j] if kinds[i] == kinds[j] else BOTH
            k -= 1
        kept[k] = j
        k += 1
    return k


@step
def solve_update(d: Any, rho: float, k: int, reals: Any, integers: Any, u: Any) -> tuple[int, bool]:
    """Write the k roots to `d`, and their vectors to the columns of u. Return its stride."""
    kept, places, poles = integers[KEPT], integers[PLACES], reals[POLES]
    lines = as_grid(reals[0], reals.shape[1] // lane_count(as_grid(u, 0)))
    width, total, solved = lane_count(lines), 0.0, True
    groups = (k + width - 1) // width
    unit = math.ldexp(1.0, math.frexp(rho)[1])  # in these units no square leaves float32's range
    for i in range(groups * width):  # spare lanes repeat the last root
        j = kept[min(i, k - 1)]
        poles[i], reals[KEPT_Z, i] = d[j] / unit, reals[Z, j]
        reals[WEIGHTS, i] = rho / unit * reals[Z, j] ** 2
        total += reals[WEIGHTS, i] if i < k else 0.0
    # The last root is at most `total` above its pole, and so nearer to it than to this bound.
    top = poles[k - 1] + 4.0 * max(total, abs(poles[k - 1]) * 16.0 * np.finfo(d.dtype).eps)
    for i in range(groups * width):
        reals[ABOVE, i] = poles[i + 1] if i < k - 1 else top
    for g in range(groups):
        roots = find_roots(poles, reals[WEIGHTS], k, lines[POLES, g], lines[ABOVE, g])
        lines[ORIGINS, g], lines[OFFSETS, g] = roots[0], roots[1]
        solved &= roots[2]
    origins, offsets, vectors = reals[ORIGINS], reals[OFFSETS], as_grid(u, groups | 1)
    for g in range(groups):
        lines[KEPT_Z, g] = exact_z(poles, origins, offsets, k, lines[POLES, g], lines[KEPT_Z, g])
    for i in range(k):
        kept[i], d[i] = places[kept[i]], (origins[i] + offsets[i]) * unit
    for g in range(groups):
        origin, t = lines[ORIGINS, g], lines[OFFSETS, g]
        write_vectors(poles, reals[KEPT_Z], kept, k, origin, t, vectors, g)
    return (groups | 1) * width, solved


@step
def copy(target: Any, source: Any, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@step
def merge(lo: int, mid: int, hi: int, coupling: float, d: Any, rows: Any, work: Any) -> bool:
    """Join the solved blocks lo:mid and mid:hi. Their pairs are in no order, before and after."""
    reals, integers, u, saved, gemm = work
    n, half, z, kinds, places = hi - lo, mid - lo, reals[Z], integers[KINDS], integers[PLACES]
    d, rho = d[lo:hi], abs(coupling)
    for i in range(n):
        kinds[i] = FIRST if i < half else SECOND
        z[i] = rows[lo + i, mid - 1] if i < half else rows[lo + i, mid] * np.sign(coupling)
    k = deflate(d, z, rows, lo, rho, integers)
    if k == 0:
        return True

    # With the vectors sorted by kind, each half of the product skips the zeros.
    place = both = second = 0
    for kind in range(DEFLATED + 1):
        both, second = place if kind == BOTH else both, place if kind == SECOND else second
        for i in range(n):
            if kinds[i] == kind:
                copy(saved[place * n :], rows[lo + i][lo:], n)
                places[i], reals[SETTLED, place] = place, d[i]
                place += 1
    stride, solved = solve_update(d, rho, k, reals, integers, u)
    for i in range(k, n):
        copy(rows[lo + i][lo:], saved[i * n :], n)
        d[i] = reals[SETTLED, i]

    s, factors = integers[SIZES], reals[FACTORS]
    factors[0], factors[1] = 1, 0
    for left, right, first, last in (0, half, 0, second), (half, n, both, k):
        s[0], s[1], s[2], s[3] = ord("N"), ord("T"), right - left, k
        s[4], s[5], s[6], s[7] = last - first, n, stride, rows.shape[1]
        x, y, out = saved[first * n + left :], u[first * stride :], rows[lo][lo + left :]
        inputs = s, s[1:], s[2:], s[3:], s[4:], factors, x, s[5:], y, s[6:]
        call_fortran(as_grid(u, 0), gemm, (*inputs, factors[1:], out, s[7:]))
    return solved


@kernel
def divide_and_conquer(
    lo: int,
    hi: int,
    d: Any,
    e: Any,
    rows: Any,
    reals: Any,
    integers: Any,
    u: Any,
    saved: Any,
    gemm: int,
) -> bool:
    """Turn d into the eigenvalues, in no order, and the zeros of `rows` into their vectors.

    `reals` and `u` are aligned. `gemm` is the address of the BLAS routine. Tell if it converged.
    """
    n, solved = hi - lo, True
    work = reals, integers, u, saved, gemm
    for i in range(lo, hi):
        rows[i, i] = 1
        d[i] -= (abs(e[i - 1]) if i > lo else 0) + (abs(e[i]) if i < hi - 1 else 0)
    blocks = 1
    while blocks < n:
        blocks *= 2
    while blocks > 1:
        for i in range(0, blocks, 2):
            start, mid = lo + n * i // blocks, lo + n * (i + 1) // blocks
            stop = lo + n * (i + 2) // blocks
            if start < mid < stop:
                solved &= merge(start, mid, stop, e[mid - 1], d, rows, work)
        blocks //= 2
    return solved

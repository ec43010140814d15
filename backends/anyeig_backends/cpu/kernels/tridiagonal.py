"""The standard eigenproblem on lanes: Householder reduction, then the implicit QL iteration.

Both start from the last row, where the Cholesky reduction of an ill-conditioned problem puts its
large entries. No lane's arithmetic depends on its neighbours. Vectors are held as rows.
"""

from typing import Any

from anyeig_backends.cpu.kernels.compiler import inline, step
from anyeig_backends.cpu.kernels.groups import SPANS, fetch_ahead
from anyeig_backends.cpu.kernels.simd import (
    Grid,
    Lanes,
    Line,
    abs_squared,
    as_real,
    bits_of,
    conj,
    epsilon,
    full_like,
    imag,
    inverse_sqrt,
    minimum,
    part_count,
    power_of_two,
    real,
    rows_from,
    sign,
    smallest_normal,
    sqrt,
    strip,
    strip_depth,
    transpose,
    where,
)

# Rotations wait in a log for this many sweeps, and then pass over each strip of the vectors
# while it is in the first-level cache.
LOGGED_SWEEPS = 8
SWEEPS_PER_VALUE = 30  # LAPACK's limit


@inline
def householder(alpha: Lanes, rest: Lanes, negligible: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return (s, τ, β) for a vector x that ends in α, and whose other squares sum to `rest`.

    With u = (s·x₀, s·x₁, …, 1), (I − τ u uᴴ)ᴴ maps x to the real β times its last unit vector.
    """
    rest += abs_squared(imag(alpha))
    needed = rest > negligible * negligible
    beta = -sign(real(alpha)) * sqrt(rest + abs_squared(real(alpha)))
    shifted = alpha - beta
    factor = where(needed, conj(shifted) / abs_squared(shifted), 0.0)
    return factor, where(needed, -shifted / beta, 0.0), where(needed, beta, real(alpha))


@step
def make_reflector(row: Line, k: int, negligible: Lanes) -> tuple[Lanes, Lanes]:
    """Overwrite row[:k] by the u of its conjugate, and return (τ, β)."""
    rest = full_like(negligible, 0.0)
    for j in range(k - 1):
        rest += abs_squared(row[j])
    factor, tau, beta = householder(conj(row[k - 1]), rest, negligible)
    for j in range(k - 1):
        row[j] = conj(row[j]) * factor
    row[k - 1] = 1.0
    return tau, beta


@step
def tridiagonalize(
    a: Grid, n: int, negligible: Lanes, d: Line, e: Line, tau: Line, p: Line, q: Line
) -> None:
    """Reduce the lower triangle to real (d, e). Row k keeps reflector k, and `tau` its factor.

    Each update A − u qᴴ − q uᴴ waits for the next step, and shares its pass over the matrix.
    """
    for j in range(n):
        q[j] = 0.0
    u = q
    for k in range(n - 1, -1, -1):
        row, u_k, q_k = a[k], u[k], q[k]
        for j in range(k + 1):
            row[j] = row[j] - u_k * conj(q[j]) - q_k * conj(u[j])
        d[k] = real(row[k])
        if k == 0:
            break
        factor, e[k - 1] = make_reflector(row, k, negligible)
        tau[k] = factor
        for i in range(k):
            above, u_i, q_i, new_i = a[i], u[i], q[i], row[i]
            corner = real(above[i] - u_i * conj(q_i) * 2.0)
            above[i] = corner
            product = corner * new_i
            for j in range(i):
                x = above[j] - u_i * conj(q[j]) - q_i * conj(u[j])
                above[j] = x
                product += x * row[j]
                p[j] += conj(x) * new_i
            p[i] = product
        overlap = full_like(d[k], 0.0)
        for i in range(k):
            overlap += real(conj(row[i]) * p[i])
        overlap *= abs_squared(factor) * 0.5
        for i in range(k):
            q[i] = factor * p[i] - overlap * row[i]
        u = row


@step
def accumulate_reflectors(a: Grid, tau: Line, n: int, z: Grid) -> None:
    """Set row j of z to column j of the product of the reflectors."""
    for top in range(0, n, strip_depth(z)):
        for i in range(top, min(top + strip_depth(z), n)):
            for j in range(n):
                z[i, j] = 0.0
            z[i, i] = 1.0
        rows = strip(z, top, n)
        overlap = rows[top]
        for k in range(top + 1, n):
            u, following = a[k], a[min(k + 1, n - 1)]
            weight = overlap * tau[k]
            overlap = rows[k]
            for j in range(k):
                x = rows[j] - weight * u[j]
                rows[j] = x
                overlap += x * conj(following[j])


@step
def deflate(d: Line, e: Line, lo: int, hi: int, negligible: Lanes) -> tuple[int, int, Lanes]:
    """Zero the negligible couplings in rows lo to hi. Return the rows that some lane still
    needs, and Wilkinson's shift for the first coupled pair of each lane."""
    first, second, coupling = d[hi], d[hi], full_like(d[hi], 1.0)
    roundoff = epsilon(d) * 0.5
    new_lo, new_hi = hi, lo
    for k in range(hi - 1, lo - 1, -1):
        coupled = abs(e[k]) > roundoff * (abs(d[k]) + abs(d[k + 1])) + negligible
        e[k] = where(coupled, e[k], 0.0)
        first, second = where(coupled, d[k], first), where(coupled, d[k + 1], second)
        coupling = where(coupled, e[k], coupling)
        if bits_of(coupled):
            new_lo, new_hi = k, max(new_hi, k + 1)
    half_gap, square = (second - first) * 0.5, coupling * coupling
    root = half_gap + sign(half_gap) * sqrt(half_gap * half_gap + square)
    return new_lo, new_hi, first - square / root


@inline
def chase(d: Line, e: Line, k: int, shift: Lanes, state: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
    """Turn rows k and k + 1 by (c, s), which moves the bulge up. Above a zero it starts afresh."""
    x, c, s, below, original = state
    fresh, original = original == 0.0, e[k]
    x, bulge = where(fresh, below - shift, x), where(fresh, original, s * original)
    coupling = c * original
    square = x * x + bulge * bulge
    turns = (abs(bulge) > 0.0) & (square > smallest_normal(d))
    inverse = inverse_sqrt(square)
    c, s = where(turns, x * inverse, 1.0), where(turns, bulge * inverse, 0.0)
    e[k + 1] = where(fresh, 0.0, where(turns, square * inverse, x))
    mixed = (d[k] - below) * s + c * (coupling + coupling)
    d[k + 1] = below + s * mixed
    return c * mixed - coupling, c, s, d[k] - s * mixed, original


@step
def ql_sweep(
    d: Line, e: Line, lo: int, hi: int, shift: Lanes, vectors: bool, scales: Line, log: Grid
) -> Lanes:
    """Chase a bulge from row hi up to row lo.

    Vector k is scales[k] times row k of z, so that a rotation of the rows needs no cosine, and
    half the arithmetic (fast Givens). Log its two factors, and return the smallest scale.
    """
    zero = full_like(shift, 0.0)
    x, c, s, below = zero, zero + 1.0, zero, d[hi]
    original, scale_below, smallest = zero, scales[hi], c
    for k in range(hi - 1, lo - 1, -1):
        x, c, s, below, original = chase(d, e, k, shift, (x, c, s, below, original))
        if vectors:
            # A small cosine costs range and no accuracy. One below rounding is raised to that.
            cosine = where(abs(c) > epsilon(d) * 0.25, c, epsilon(d) * 0.25)
            scale, finished = scales[k], cosine * scale_below
            ratio = s / (finished * scale)
            log[0, k], log[1, k] = ratio * scale * scale, ratio * scale_below * scale_below
            scales[k + 1], scale_below = finished, cosine * scale
            smallest = minimum(abs(finished), smallest)
    d[lo], e[lo], scales[lo] = below, x, scale_below
    return minimum(abs(scale_below), smallest)


@step
def rotate_vectors(z: Grid, columns: int, log: Grid, spans: Any, sweeps: int) -> None:
    """Apply the logged rotations to the rows of a real z, two sweeps in each pass."""
    for sweep in range(1, sweeps + 1, 2):  # pad each second sweep to the span of the first
        lo, hi = spans[2 * sweep - 2], spans[2 * sweep - 1]
        own_lo, own_hi = (spans[2 * sweep], spans[2 * sweep + 1]) if sweep < sweeps else (hi, hi)
        for k in range(lo, own_lo):
            log[2 * sweep, k], log[2 * sweep + 1, k] = 0.0, 0.0
        for k in range(own_hi, hi):
            log[2 * sweep, k], log[2 * sweep + 1, k] = 0.0, 0.0
    for left in range(0, columns, strip_depth(z)):
        rows = strip(transpose(z), left, columns)
        for sweep in range(0, sweeps, 2):
            lo, hi, factors = spans[2 * sweep], spans[2 * sweep + 1], rows_from(log, 2 * sweep)
            second, first = rotate(rows[hi], rows[hi - 1], factors[0, hi - 1], factors[1, hi - 1])
            for k in range(hi - 2, lo - 1, -1):
                between, first = rotate(first, rows[k], factors[0, k], factors[1, k])
                rows[k + 2], second = rotate(second, between, factors[2, k + 1], factors[3, k + 1])
            rows[lo + 1], rows[lo] = rotate(second, first, factors[2, lo], factors[3, lo])


@inline
def rotate(below: Lanes, above: Lanes, downward: Lanes, upward: Lanes) -> tuple[Lanes, Lanes]:
    return below + downward * above, above - upward * below


@step
def restore_range(z: Grid, n: int, scales: Line) -> None:
    """Move powers of two from the scales to the rows. That is exact, so no lane can tell when."""
    for i in range(n):
        if bits_of(abs(scales[i]) < smallest_scale(z) * 1024.0):
            unit, row = power_of_two(abs(scales[i])), z[i]
            scales[i] = scales[i] / unit
            for j in range(n):
                row[j] = row[j] * unit


@step
def smallest_scale(like: Grid) -> Lanes:
    """Return the least scale from which one more sweep cannot underflow."""
    return sqrt(smallest_normal(like)) * 64.0 / epsilon(like)


@step
def normalize_row(row: Line, n: int) -> None:
    """Measure the length, since the row's scale has gathered the rounding of every cosine."""
    square = abs_squared(row[0])
    for j in range(1, n):
        square += abs_squared(row[j])
    scale = inverse_sqrt(square)
    for j in range(n):
        row[j] = row[j] * scale


@step
def diagonalize(
    d: Line, e: Line, n: int, negligible: Lanes, z: Grid, vectors: bool, log: Grid, integers: Any
) -> Any:
    """Turn d into the eigenvalues, and z with it. Return the lanes that did not converge."""
    lo, hi, logged, spans = 0, n - 1, 0, integers[SPANS]
    scales, is_small = log[2 * LOGGED_SWEEPS], False
    for i in range(n):
        scales[i] = 1.0
    for _ in range(SWEEPS_PER_VALUE * n):
        fetch_ahead(integers, d)
        lo, hi, shift = deflate(d, e, lo, hi, negligible)
        if vectors and (lo >= hi or logged == LOGGED_SWEEPS or is_small):
            rotate_vectors(as_real(z), n * part_count(z), log, spans, logged)
            logged = 0
            if is_small:
                restore_range(z, n, scales)
        if lo >= hi:
            for i in range(n if vectors else 0):
                normalize_row(z[i], n)
            return negligible < 0.0
        smallest = ql_sweep(d, e, lo, hi, shift, vectors, scales, rows_from(log, 2 * logged))
        is_small = bits_of(smallest < smallest_scale(z)) != 0
        spans[2 * logged], spans[2 * logged + 1] = lo, hi
        logged += vectors
    return negligible >= 0.0

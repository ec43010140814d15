"""The standard eigenproblem on lanes: Householder reduction, then the implicit QL iteration.

Both start from the last row, where the Cholesky reduction of an ill-conditioned problem puts its
large entries. No lane's arithmetic depends on its neighbours. Vectors are held as rows.
"""

from typing import Any

from anyeig_backends.cpu.kernels.compiler import step
from anyeig_backends.cpu.kernels.simd import (
    STRIP,
    Grid,
    Lanes,
    Line,
    abs_squared,
    bits_of,
    conj,
    epsilon,
    full_like,
    imag,
    inverse_sqrt,
    real,
    sign,
    smallest_normal,
    sqrt,
    strip,
    transpose,
    where,
)

# Rotations wait in a log for this many sweeps, and then pass over each strip of the vectors
# while it is in the first-level cache.
LOGGED_SWEEPS = 8
_SWEEPS_PER_VALUE = 30  # LAPACK's limit


@step
def make_reflector(row: Line, k: int, negligible: Lanes) -> tuple[Lanes, Lanes]:
    """Overwrite row[:k] by u, and return (τ, β): (I − τ u uᴴ)ᴴ maps its conjugate to β e_{k−1}."""
    alpha = conj(row[k - 1])
    rest = abs_squared(imag(alpha))
    for j in range(k - 1):
        rest += abs_squared(row[j])
    needed = rest > negligible * negligible
    beta = -sign(real(alpha)) * sqrt(rest + abs_squared(real(alpha)))
    shifted = alpha - beta
    factor = where(needed, conj(shifted) / abs_squared(shifted), 0.0)
    for j in range(k - 1):
        row[j] = conj(row[j]) * factor
    row[k - 1] = 1.0
    return where(needed, -shifted / beta, 0.0), where(needed, beta, real(alpha))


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
    for top in range(0, n, STRIP):
        for i in range(top, min(top + STRIP, n)):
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


@step
def ql_sweep(d: Line, e: Line, lo: int, hi: int, shift: Lanes, cosines: Line, sines: Line) -> None:
    """Chase a bulge from row hi up to row lo. It starts afresh above each zero coupling."""
    zero = full_like(shift, 0.0)
    x, c, s, below = zero, zero + 1.0, zero, d[hi]
    fresh = zero == zero
    for k in range(hi - 1, lo - 1, -1):
        original = e[k]
        x, bulge = where(fresh, below - shift, x), where(fresh, original, s * original)
        coupling = c * original
        square = x * x + bulge * bulge
        turns = (abs(bulge) > 0.0) & (square > smallest_normal(d))
        inverse = inverse_sqrt(square)
        c, s = where(turns, x * inverse, 1.0), where(turns, bulge * inverse, 0.0)
        e[k + 1] = where(fresh, 0.0, where(turns, square * inverse, x))
        cosines[k], sines[k] = c, s
        mixed = (d[k] - below) * s + c * (coupling + coupling)
        d[k + 1] = below + s * mixed
        below = d[k] - s * mixed
        x = c * mixed - coupling
        fresh = original == 0.0
    d[lo], e[lo] = below, x


@step
def rotate_vectors(z: Grid, n: int, log: Grid, spans: Any, sweeps: int) -> None:
    """Apply the logged rotations to the rows of z."""
    for left in range(0, n, STRIP):
        rows = strip(transpose(z), left, n)
        for sweep in range(sweeps):
            lo, hi = spans[2 * sweep], spans[2 * sweep + 1]
            cosines, sines = log[2 * sweep], log[2 * sweep + 1]
            below = rows[hi]
            for k in range(hi - 1, lo - 1, -1):
                c, s, above = cosines[k], sines[k], rows[k]
                rows[k + 1] = c * below + s * above
                below = c * above - s * below
            rows[lo] = below


@step
def diagonalize(
    d: Line, e: Line, n: int, negligible: Lanes, z: Grid, vectors: bool, log: Grid, spans: Any
) -> Any:
    """Turn d into the eigenvalues, and z with it. Return the lanes that did not converge."""
    lo, hi, logged = 0, n - 1, 0
    for _ in range(_SWEEPS_PER_VALUE * n):
        lo, hi, shift = deflate(d, e, lo, hi, negligible)
        if vectors and (lo >= hi or logged == LOGGED_SWEEPS):
            rotate_vectors(z, n, log, spans, logged)
        if lo >= hi:
            return negligible < 0.0
        logged %= LOGGED_SWEEPS
        ql_sweep(d, e, lo, hi, shift, log[2 * logged], log[2 * logged + 1])
        spans[2 * logged], spans[2 * logged + 1] = lo, hi
        logged += 1
    return negligible >= 0.0

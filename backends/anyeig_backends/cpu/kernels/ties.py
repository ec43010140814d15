"""The steps of the core's `ties`, a matrix a lane. Entry i of a line of gaps lies below value i."""

from typing import Any

import numpy as np

from anyeig.extend import ties
from anyeig_backends.cpu.kernels import simd
from anyeig_backends.cpu.kernels.compiler import inline, step
from anyeig_backends.cpu.kernels.phase import fix_phase
from anyeig_backends.cpu.kernels.products import FULL, multiply
from anyeig_backends.cpu.kernels.simd import (
    Grid,
    Lanes,
    Line,
    abs_squared,
    adjoint,
    bits_of,
    conj,
    full_like,
    maximum,
    minimum,
    real,
    sqrt,
    transpose,
    where,
)

# The lines of reals, going forward and backward.
VALUES, NOISE, STEPS, GAPS, SUMS, LINKS, DIRECTION = range(7)
WEIGHTS, GROUP, SLOPES, PULL = range(1, 5)

INHERENT_MARGIN, SOLVER_MARGIN = ties.INHERENT_MARGIN, ties.SOLVER_MARGIN
step_of, widest_group = inline(ties.step_of), inline(ties.widest_group)
ties_at, size_of_zero = inline(ties.ties_at), inline(ties.size_of_zero)
twist_rounding, least_square = inline(ties.twist_rounding), inline(ties.least_square)
are_close, is_unclear = inline(ties.are_close), inline(ties.is_unclear)
twist_noise, negligible = inline(ties.twist_noise), inline(ties.negligible)
drift_of, own_slope = inline(ties.drift_of), inline(ties.own_slope)


@step
def largest_modulus(x: Line, n: int) -> Lanes:
    largest = abs(x[0])
    for i in range(1, n):
        largest = maximum(abs(x[i]), largest)
    return largest


# The forward pass


@step
def forms(out: Line, x: Grid, u: Grid, spare: Grid, integers: Any, n: int) -> None:
    """Find vᴴ X v for each row v of `u`."""
    multiply(spare, transpose(adjoint(u)), x, n, FULL, FULL, integers)
    for i in range(n):
        total = real(spare[i, 0] * u[i, 0])
        for k in range(1, n):
            total += real(spare[i, k] * u[i, k])
        out[i] = total


@step
def take_moduli(out: Grid, x: Grid, n: int) -> None:
    for i in range(n):
        for j in range(n):
            out[i, j] = abs(x[i, j])


@step
def find_steps(reals: Grid, own: Lanes, n: int, eps: float) -> Any:
    """Fill in the gaps, their steps and their links. Return where the matrix is zero."""
    w, noise, steps, gaps = reals[VALUES], reals[NOISE], reals[STEPS], reals[GAPS]
    nearest, is_zero = full_like(own, np.inf), largest_modulus(w, n) <= 0.0
    below = above = own < 0.0
    for i in range(n):
        is_level = (abs(w[i]) > noise[i]) & (own > i)
        nearest = where(is_level, minimum(abs(w[i]), nearest), nearest)
        below, above = below | (is_level & (w[i] < 0.0)), above | (is_level & (w[i] > 0.0))
    last = own
    for i in range(n):
        size = where(below & above & (abs(w[i]) <= noise[i]), nearest, abs(w[i]))
        size = where(is_zero, size_of_zero(eps), size)
        noise[i] = where(is_zero, size, noise[i])
        if i:
            steps[i] = minimum(size, last) * step_of(eps)
            gaps[i] = where(own > i, w[i] - w[i - 1], np.inf)
            tied, blurred = ties_at(gaps[i], noise[i] + noise[i - 1], steps[i])
            reals[LINKS, i - 1] = where(tied, where(blurred, ties.BLURRED, ties.PARTED), ties.APART)
        last = size
    return is_zero


@step
def sum_groups(x: Line, reals: Grid, n: int) -> None:
    """Give each entry the sum over its chain of gaps within `CHAIN_STEPS`."""
    steps, gaps = reals[STEPS], reals[GAPS]
    for i in range(1, n):
        x[i] = where(gaps[i] <= steps[i] * ties.CHAIN_STEPS, x[i - 1] + x[i], x[i])
    for i in range(n - 1, 0, -1):
        x[i - 1] = where(gaps[i] <= steps[i] * ties.CHAIN_STEPS, x[i], x[i - 1])


@step
def move_values(reals: Grid, is_zero: Any, own: Lanes, n: int, eps: float) -> None:
    """Shorten the steps of wide groups, and widen each gap to its step."""
    w, steps, gaps, sums = reals[VALUES], reals[STEPS], reals[GAPS], reals[SUMS]
    for i in range(n):
        sums[i] = 1.0
    sum_groups(sums, reals, n)
    zero = sums[0] = full_like(own, 0.0)
    for i in range(1, n):
        steps[i] *= minimum(widest_group(eps) / sums[i], zero + 1.0)
        sums[i] = maximum(sums[i - 1] + (steps[i] - gaps[i]), zero)
    down = zero
    for i in range(n - 1, -1, -1):
        w[i] += (sums[i] - down) * 0.5
        if i:
            down = maximum(down + (steps[i] - gaps[i]), zero)
    for i in range(n - 1, -1, -1):
        w[i] = where(is_zero & (own > i), w[i] - w[0], w[i])


@step
def mix_vectors(reals: Grid, direction: Line, u: Grid, spare: Grid, n: int) -> None:
    """Reflect the rows of each group."""
    lengths = reals[SUMS]
    for i in range(n):
        lengths[i] = abs_squared(direction[i])
        for k in range(n):
            spare[k, i] = u[i, k] * direction[i]
    sum_groups(lengths, reals, n)
    for k in range(n):
        sum_groups(spare[k], reals, n)
    for i in range(n):
        is_member = lengths[i] > abs_squared(direction[i])
        if bits_of(is_member):
            weight = conj(direction[i]) * where(is_member, 2.0 / lengths[i], 0.0)
            for k in range(n):
                u[i, k] -= spare[k, i] * weight
            fix_phase(u[i], n)


# The backward pass


@step
def has_close_pair(values: Line, radius: Lanes, own: Lanes, n: int, eps: float) -> bool:
    close = own < 0.0
    for i in range(1, n):
        close |= are_close(values[i] - values[i - 1], radius, eps) & (own > i)
    return bits_of(close) != 0


@inline
def rounding_of(reals: Grid, g: Grid, i: int, j: int, eps: float) -> Lanes:
    """The line PULL holds the square roots."""
    return twist_rounding(reals[PULL, i] * reals[PULL, j], abs(g[i, j]), abs(g[j, i]), eps)


@step
def gradient_size(reals: Grid, g: Grid, own: Lanes, n: int, eps: float) -> tuple[Lanes, Lanes]:
    """Return the largest entry and the norm of the gradient, without its close pairs."""
    w, weights, group = reals[VALUES], reals[WEIGHTS], reals[GROUP]
    radius, whole = largest_modulus(w, n), largest_modulus(weights, n)
    squares = full_like(own, 0.0)
    for is_summing in (False, True):
        unit = 1.0 / where(whole > 0.0, whole, 1.0)
        for i in range(n):
            for j in range(i):
                gap = w[j] - w[i]
                term = abs(g[i, j] - conj(g[j, i])) * 0.5 / abs(gap)
                is_close = are_close(gap, radius, eps) | (group[i] <= group[j])
                term = where(is_close | (own <= i), 0.0, term)
                if is_summing:
                    squares += abs_squared(term * unit) * 2.0
                else:
                    whole = maximum(term, whole)
            if is_summing:
                squares += abs_squared(weights[i] * unit)
    return whole, whole * sqrt(squares)


@step
def fit_slopes(reals: Grid, g: Grid, near: Grid, whole: Lanes, n: int, eps: float) -> None:
    """Fit w̄ = ρ·Gᵢᵢ/2 around each value, as `_one_function` does. ρ is NaN where it does not."""
    w, weights, zero = reals[VALUES], reals[WEIGHTS], full_like(whole, 0.0)
    for i in range(n):
        unit = count = top = span = products = squares = miss = zero
        for j in range(n):
            member = real(near[i, j])
            unit, count = maximum(abs_squared(reals[PULL, j]) * member, unit), count + member
            top = maximum(abs(weights[j]) * member, top)
            span = maximum(abs(w[j] - w[i]) * member, span)
        unit = 1.0 / where(unit > 0.0, unit, 1.0)
        for j in range(n):
            x = real(g[j, j]) * real(near[i, j]) * (unit * 0.5)
            products, squares = products + x * weights[j], squares + x * x
        slope = products / maximum(squares, count * least_square(eps))
        for j in range(n):
            error = weights[j] - slope * real(g[j, j]) * (unit * 0.5)
            miss = maximum(abs(error) * real(near[i, j]), miss)
        drift = drift_of(simd, span / where(abs(w[i]) > 0.0, abs(w[i]), 1.0), zero, eps)
        slope = own_slope(slope, real(g[i, i]) * (unit * 0.5), weights[i], eps) * unit
        reals[SLOPES, i] = where(miss <= drift * top + negligible(whole, eps), slope, np.nan)


@step
def serve_ties(
    reals: Grid, g: Grid, served: Grid, turn: Grid, own: Lanes, n: int, eps: float
) -> Any:
    """Mark with 1 the pairs that need a stand-in for twist/gap, and write it below the diagonal.

    That covers the first two rows of `settle`'s table. Return the matrices that need more.
    """
    w, weights, group = reals[VALUES], reals[WEIGHTS], reals[GROUP]
    radius, one = largest_modulus(w, n), full_like(own, 1.0)
    whole, norm = gradient_size(reals, g, own, n, eps)
    has_any = doubtful = own < 0.0
    for i in range(n):
        served[i, i] = one
        for j in range(i):
            gap, twist = w[j] - w[i], abs(g[i, j] - conj(g[j, i])) * 0.5
            size = maximum(twist / abs(gap), norm)
            is_served = is_unclear(rounding_of(reals, g, i, j, eps), gap, size, n, eps)
            is_served = (is_served & are_close(gap, radius, eps)) | (group[i] <= group[j])
            served[i, j] = served[j, i] = where(is_served & (own > i), one, 0.0)
            has_any |= is_served & (own > i)
    if not bits_of(has_any):
        return doubtful
    fit_slopes(reals, g, served, whole, n, eps)
    for i in range(n):
        for j in range(i):
            gap, twist = w[j] - w[i], (g[i, j] - conj(g[j, i])) * 0.5
            noise = twist_noise(rounding_of(reals, g, i, j, eps), eps)
            model = (conj(g[j, i]) * reals[SLOPES, i] + g[i, j] * reals[SLOPES, j]) * 0.25
            is_modelled = abs(twist - model * gap) <= noise
            is_level = abs(weights[i] - weights[j]) <= negligible(whole, eps)
            is_whole = is_level & (group[i] <= group[j]) & (abs(twist) <= noise)
            turn[i, j] = where(is_modelled, model, 0.0)
            doubtful |= (real(served[i, j]) > 0.0) & ~(is_modelled | is_whole)
    return doubtful

"""The eigenpairs of diag(poles) + z zᵀ, with one root of the secular equation in each lane.

The poles ascend strictly, and no weight z² is negligible. Each root is held as its distance from
the nearer pole, so that its distance from every pole is known to full relative accuracy.
"""

from typing import Any

from anyeig_backends.cpu.kernels.compiler import inline
from anyeig_backends.cpu.kernels.simd import (
    Lanes,
    bits_of,
    epsilon,
    full_like,
    lane_count,
    reciprocal,
    sign,
    sqrt,
    where,
)

_MAX_STEPS = 100  # four are usual; next to a pole of tiny weight, a step may only halve the error


@inline
def secular_sums(poles: Any, weights: Any, k: int, first: int, origin: Lanes, t: Lanes) -> Any:
    """Return Σ weight/(pole − origin − t) over the poles to the left and right, and the slopes.

    The lanes hold the roots from `first` on, so only the poles among those are on both sides.
    """
    left = right = left_slope = right_slope = full_like(t, 0.0)
    last = min(first + lane_count(t), k)
    for i in range(first + 1):
        inverse = reciprocal((poles[i] - origin) - t)
        left, left_slope = left + inverse * weights[i], left_slope + inverse * weights[i] * inverse
    for i in range(k - 1, last - 1, -1):
        inverse = reciprocal((poles[i] - origin) - t)
        right, right_slope = (
            right + inverse * weights[i],
            right_slope + inverse * weights[i] * inverse,
        )
    for i in range(first + 1, last):
        inverse = reciprocal((poles[i] - origin) - t)
        on_left = where(inverse < 0.0, inverse * weights[i], 0.0)
        on_right = where(inverse < 0.0, 0.0, inverse * weights[i])
        left, left_slope = left + on_left, left_slope + on_left * inverse
        right, right_slope = right + on_right, right_slope + on_right * inverse
    return left, right, left_slope, right_slope


@inline
def find_roots(poles: Any, weights: Any, k: int, first: int, below: Lanes, above: Lanes) -> Any:
    """Solve 1 + Σ weight/(pole − λ) = 0 between two poles. Return λ as origin and t, and success.

    Each step solves a model with those two poles that matches each side's value and slope.
    """
    gap, eps = above - below, epsilon(below)
    origin, t, done = below, gap * 0.5, gap < 0.0
    p = q = lo = hi = t
    for count in range(_MAX_STEPS):
        left, right, left_slope, right_slope = secular_sums(poles, weights, k, first, origin, t)
        f = 1.0 + left + right
        if count == 0:  # the sign in the middle shows the nearer pole
            origin, t = where(f < 0.0, above, below), where(f < 0.0, -t, t)
            lo, hi = p, q = below - origin, above - origin
        lo, hi = where(f < 0.0, t, lo), where(f < 0.0, hi, t)
        left_part, right_part = (p - t) * left_slope, (q - t) * right_slope
        constant = f - left_part - right_part
        left_weight, right_weight = (p - t) * left_part, (q - t) * right_part
        linear = constant * (p + q) + left_weight + right_weight
        skew = constant * gap - left_weight + right_weight
        root = sqrt(skew * skew + left_weight * right_weight * 4.0)
        is_positive = linear > 0.0
        guess = where(is_positive, (left_weight * q + right_weight * p) * 2.0, linear - root)
        guess = guess / where(is_positive, linear + root, constant * 2.0)
        done |= (abs(f) <= eps * 2.0 * (1.0 + right - left)) | (hi - lo <= eps * 2.0 * abs(t))
        # No pole is nearer than |t|, so the error after a step is about step²/|t|.
        is_last = abs(guess - t) <= sqrt(eps) * 0.25 * abs(t)
        t = where(done, t, where(is_last | ((guess > lo) & (guess < hi)), guess, (lo + hi) * 0.5))
        done |= is_last
        if not bits_of(~done):
            return origin, t, True
    return origin, t, False


@inline
def exact_z(poles: Any, origins: Any, offsets: Any, k: int, pole: Lanes, z: Lanes) -> Lanes:
    """Return the z for which the computed roots are exact, so that the vectors are orthogonal
    (Löwner's formula, as Gu and Eisenstat use it)."""
    product = full_like(z, 1.0)
    for j in range(k):
        gap = poles[j] - pole
        product *= ((origins[j] - pole) + offsets[j]) * reciprocal(where(gap == 0.0, 1.0, gap))
    return sign(z) * sqrt(abs(product))

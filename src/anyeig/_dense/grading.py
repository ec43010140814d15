"""Graded matrices: D H D, whose rows differ widely in scale, as in a covariance of mixed units.

Their entries fix each eigenvalue to many digits of its own, but a plain solve moves them all by
eps·‖A‖. Ordering the rows by size is no cure: unless H is dense and D smooth, Householder's
reflections still mix large rows into small ones. So a solve only finds the matrices at risk.
"""

from typing import Any

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import diagonal, epsilon, may_hold, select
from anyeig._dense.padding import real_pairs, zero_padding

ZERO = 8  # in eps·‖A‖: what a plain solve leaves of a zero
FLOOR_MARGIN = 4  # in eps·‖A‖: a value so far below a floor is sure to be raised
WIDEST_INVERTED = 2.0**13  # the ratio of values at which single precision keeps three digits


def spread_limit(eps: float, working_eps: float) -> float:
    """Return the widest ratio of eigenvalues at which a plain solve keeps the smallest.

    That is to 2e-4 in a result of single precision, and to 1e-10 in one of double.
    """
    return (2.0**-12 if eps > 1e-10 else 2.0**-33) / working_eps


def grading_limit(eps: float) -> float:
    """Return the ratio of `row_scales` at which a matrix is graded. H may add a factor of 16."""
    return spread_limit(eps, eps) / 16


def row_scales(xp: Any, a: Array, b: Array | None, mask: Array | None) -> tuple[Array, Array]:
    """Return the largest dᵢ² and each one, with `a` in units that give `b` a unit diagonal.

    Where the diagonal is small by chance, a row's largest entry, dᵢ·max d, shows its scale.
    A row of zeros counts as large.
    """
    moduli = xp.abs(zero_padding(xp, a, mask))
    if b is not None:
        weights = diagonal(xp, b)
        units = 1 / xp.sqrt(select(xp, weights > 0, weights, 1.0))
        moduli = moduli * units[..., None] * units[..., None, :]
    rows = xp.max(moduli, axis=-1)
    size = xp.max(rows, axis=-1, keepdims=True)
    scales = xp.maximum(diagonal(xp, moduli), rows * (rows / size))
    return size, xp.where(rows > 0, scales, size)


def is_wide(xp: Any, w: Array, mask: Array | None) -> Array:
    """Tell which spectra exceed the `spread_limit` of their own precision."""
    moduli, eps = xp.abs(w), epsilon(xp, w)
    small = moduli < xp.max(moduli, axis=-1, keepdims=True) / spread_limit(eps, eps)
    return xp.any(small if mask is None else small & real_pairs(xp, mask), axis=-1)


def is_lost(xp: Any, w: Array, mask: Array | None, floor: Array | None) -> Array:
    """Tell which spectra of single precision have a value too small to invert, and that may lie
    above the floor."""
    radius = xp.max(xp.abs(w), axis=-1, keepdims=True)
    small = xp.abs(w) < radius / WIDEST_INVERTED
    if floor is not None:
        small = small & (w > floor - FLOOR_MARGIN * epsilon(xp, w) * radius)
    return xp.any(small if mask is None else small & real_pairs(xp, mask), axis=-1)


def is_graded(backend: Backend, a: Array, b: Array | None, mask: Array | None, w: Array) -> Array:
    """Tell which matrices are graded, and have values `w` too small for a plain solve to keep."""
    xp = backend.xp
    wide = is_wide(xp, w, mask)
    if not may_hold(backend, wide):
        return wide
    eps, moduli, real = epsilon(xp, w), xp.abs(w), real_pairs(xp, mask)
    largest, scales = row_scales(xp, a, b, mask)
    small_rows = xp.count_nonzero(scales < largest / grading_limit(eps), axis=-1)
    # More zeros than small rows come from a singular H, and no solve can improve them.
    is_zero = moduli < ZERO * eps * xp.max(moduli, axis=-1, keepdims=True)
    zeros = xp.count_nonzero(is_zero if real is None else is_zero & real, axis=-1)
    others = xp.where(is_zero, xp.max(moduli, axis=-1, keepdims=True), moduli)
    is_low_rank = (zeros > 2 * small_rows) & ~is_wide(xp, others, mask)
    return wide & (small_rows > 0) & ~is_low_rank

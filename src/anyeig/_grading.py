"""Graded matrices: D H D, whose rows differ widely in scale, as in a covariance of mixed units.

Their entries fix each eigenvalue to many digits of its own, but a plain solve moves them all by
eps·‖A‖. Ordering the rows by size is no cure: unless H is dense and D smooth, Householder's
reflections still mix large rows into small ones. So a solve only finds the matrices at risk.
"""

from typing import Any

from anyeig._backend import Array, Backend
from anyeig._matrix import diagonal, epsilon, may_hold, select
from anyeig._padding import real_pairs, zero_padding


def spread_limit(eps: float, working_eps: float) -> float:
    """Return the widest ratio of eigenvalues at which a plain solve keeps the smallest.

    That is to 2e-4 in a result of single precision, and to 1e-10 in one of double.
    """
    return (2.0**-12 if eps > 1e-10 else 2.0**-33) / working_eps


def grading_limit(eps: float) -> float:
    """Return the ratio of `row_scales` at which a matrix is graded. H may add a factor of 16."""
    return spread_limit(eps, eps) / 16


def row_scales(xp: Any, a: Array, b: Array | None, mask: Array | None) -> tuple[Array, Array]:
    """Return the largest and the smallest dᵢ², with `a` in units that give `b` a unit diagonal.

    Where the diagonal is small by chance, a row's largest entry, dᵢ·max d, shows its scale.
    A row of zeros has none.
    """
    moduli = xp.abs(zero_padding(xp, a, mask))
    if b is not None:
        weights = diagonal(xp, b)
        units = 1 / xp.sqrt(select(xp, weights > 0, weights, 1.0))
        moduli = moduli * units[..., None] * units[..., None, :]
    rows = xp.max(moduli, axis=-1)
    size = xp.max(rows, axis=-1, keepdims=True)
    scales = xp.maximum(diagonal(xp, moduli), rows * (rows / size))
    return size[..., 0], xp.min(xp.where(rows > 0, scales, size), axis=-1)


def is_wide(xp: Any, w: Array, mask: Array | None, slack: float = 1.0) -> Array:
    """Tell which spectra exceed `slack` times the `spread_limit` of their own precision."""
    moduli, eps = xp.abs(w), epsilon(xp, w)
    small = moduli < xp.max(moduli, axis=-1, keepdims=True) / (slack * spread_limit(eps, eps))
    return xp.any(small if mask is None else small & real_pairs(xp, mask), axis=-1)


def is_graded(backend: Backend, a: Array, b: Array | None, mask: Array | None, w: Array) -> Array:
    """Tell which matrices are graded, and have values `w` too small for a plain solve to keep."""
    xp = backend.xp
    wide = is_wide(xp, w, mask)
    if not may_hold(backend, wide):
        return wide
    largest, smallest = row_scales(xp, a, b, mask)
    return wide & (smallest < largest / grading_limit(epsilon(xp, w)))

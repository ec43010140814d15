"""The stable solve for an ill-conditioned b.

The plain reduction moves every eigenvalue by eps·‖A‖·‖B⁻¹‖. Two things remove that error:

1. The problem is written in the eigenbasis of b, where rounding reaches a pair only as far as
   its vector reaches into the near-null space.
2. A solve settles only the eigenvalues near its spectral radius. The smaller ones are decoupled
   from those to first order, and solved again in their own subspace, level by level.
"""

import itertools
from typing import Any

from anyeig import _errors as errors
from anyeig._backend import Array, Backend
from anyeig._matrix import (
    adjoint,
    diagonal,
    epsilon,
    hermitian_part,
    largest_entry,
    pairs,
    select,
    to_basis,
)
from anyeig._padding import place_ghosts, real_pairs, zero_ghosts, zero_padding
from anyeig._phase import fix_phase
from anyeig._solve import solve

# The last level holds the eigenvalues up to this multiple of ‖A‖/‖B‖.
_LAST_LEVEL = 64
# Under a trace the levels cannot be counted. These span a spectrum of 1/eps.
_TRACED_LEVELS = 4


def refine(
    backend: Backend, a: Array, b: Array, mask: Array | None, w: Array, v: Array, status: Array
) -> tuple[Array, Array | None, Array]:
    """Replace the results of `solve` whose status is ILL_CONDITIONED."""
    xp = backend.xp
    chosen = status == errors.ILL_CONDITIONED
    new_w, new_v, new_status = _solve_by_levels(backend, a, b, mask, chosen)
    return (
        xp.where(chosen[..., None], new_w, w),
        None if v is None else xp.where(chosen[..., None, None], new_v, v),
        xp.where(chosen, new_status, status),
    )


def _solve_by_levels(
    backend: Backend, a: Array, b: Array, mask: Array | None, chosen: Array
) -> tuple[Array, Array, Array]:
    xp = backend.xp
    a, b = (hermitian_part(xp, zero_padding(xp, x, mask)) for x in (a, b))
    real = real_pairs(xp, mask)
    weights = diagonal(xp, b)
    units = 1 / xp.sqrt(select(xp, weights > 0, weights, 1.0))[..., None]
    _, u, _ = _solve(backend, -(b * units) * xp.matrix_transpose(units), None, mask)
    w, y, status = _solve(backend, to_basis(xp, units * u, a), to_basis(xp, units * u, b), real)
    v = (units * u) @ y

    floor = _LAST_LEVEL * (largest_entry(xp, a) / largest_entry(xp, b))[..., None]
    active = xp.ones_like(w, dtype=xp.bool) if real is None else real
    for level in itertools.count():
        radius = xp.max(select(xp, active, xp.abs(w)), axis=-1, keepdims=True)
        unsettled = (radius > 4 * floor) & chosen[..., None]
        if backend.is_readable(w) and not xp.any(unsettled):
            break
        if not backend.is_readable(w) and level == _TRACED_LEVELS:
            status = xp.maximum(status, errors.flag(xp, unsettled[..., 0], errors.ILL_CONDITIONED))
            break
        active = active & unsettled & (xp.abs(w) <= floor + epsilon(xp, w) ** 0.25 * radius)
        v = _decouple(xp, a, b, w, v, active)
        values, y, inner = _solve(backend, to_basis(xp, v, a), to_basis(xp, v, b), active)
        # The settled pairs were its padding: y moves them, unchanged, behind the new ones.
        active, status = real_pairs(xp, active), xp.maximum(status, inner)
        w, v = xp.where(active, values, (w[..., None, :] @ xp.abs(y))[..., 0, :]), v @ y

    order = xp.argsort(w if real is None else select(xp, real, w, xp.inf), axis=-1, stable=True)
    w = zero_ghosts(xp, xp.take_along_axis(w, order, axis=-1), real)
    v = xp.take_along_axis(v, xp.broadcast_to(order[..., None, :], v.shape), axis=-1)
    v = fix_phase(xp, v if mask is None else place_ghosts(xp, v, mask))
    failed = status != errors.OK
    return errors.blank(xp, failed, w), errors.blank(xp, failed, v), status


def _solve(backend: Backend, a: Array, b: Array | None, mask: Array | None) -> Any:
    """Solve an inner problem. Its a is finite unless something has overflowed."""
    xp = backend.xp
    if mask is not None:
        a, _ = xp.broadcast_arrays(a, mask[..., None])
    if b is not None:
        a, b = xp.broadcast_arrays(a, b)
    w, v, status = backend.accelerate(solve, a, b, None, mask, vectors=True, tolerance=None)
    status = select(xp, status != errors.ILL_CONDITIONED, status, errors.OK)
    return w, v, select(xp, status <= errors.B_NOT_DEFINITE, status, errors.OVERFLOW)


def _decouple(xp: Any, a: Array, b: Array, w: Array, v: Array, active: Array) -> Array:
    """Remove from each active vector, to first order, the settled ones that are far above it."""
    (w_i, w_j), (active_i, active_j) = pairs(w), pairs(active)
    far = ~active_i & active_j & (xp.abs(w_i) > 2 * xp.abs(w_j))
    overlap = select(xp, far, to_basis(xp, v, b))
    mixing = (select(xp, far, to_basis(xp, v, a)) - overlap * w_j) / select(xp, far, w_j - w_i, 1.0)
    return v + v @ (mixing - adjoint(xp, mixing + overlap))

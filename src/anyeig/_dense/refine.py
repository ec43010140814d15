"""The stable solve, for a graded matrix or an ill-conditioned b.

A plain solve moves every eigenvalue by eps·‖A‖·‖B⁻¹‖. Three things remove that error:

1. Single precision is solved again in double, where the device has it.
2. The problem is written in the eigenbasis of b, where rounding reaches a pair only as far as
   its vector reaches into the near-null space.
3. A solve settles only the eigenvalues near its spectral radius. The smaller ones are decoupled
   from those to first order, and solved again in their own subspace, level by level. Rounding
   moves vᴴA v by eps·|v|ᵀ|A||v|, which in a graded matrix is of the size of the value itself.
"""

from typing import Any

from anyeig._base import errors
from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.errors import Status
from anyeig._base.matrix import (
    adjoint,
    diagonal,
    epsilon,
    hermitian_part,
    largest_entry,
    may_hold,
    pairs,
    select,
    to_basis,
    widest_dtype,
)
from anyeig._dense.grading import grading_limit, row_scales, spread_limit
from anyeig._dense.padding import place_ghosts, real_pairs, zero_ghosts, zero_padding
from anyeig._dense.phase import fix_phase
from anyeig._dense.solve import solve

# With b, the last level holds the eigenvalues up to this multiple of ‖A‖/‖B‖.
_LAST_LEVEL = 64


def refine(
    backend: Backend,
    a: Array,
    b: Array | None,
    mask: Array | None,
    w: Array,
    v: Array | None,
    status: Array,
) -> tuple[Array, Array | None, Array]:
    """Replace the results of `solve` whose status is ILL_CONDITIONED."""
    xp, eps = backend.xp, epsilon(backend.xp, a)
    wide = widest_dtype(xp, a) if eps > 1e-10 else a.dtype
    chosen, is_widened = status == Status.ILL_CONDITIONED, a.dtype != wide
    a, b = (
        None if x is None else hermitian_part(xp, zero_padding(xp, xp.astype(x, wide), mask))
        for x in (a, b)
    )
    new_w, new_v, new_status = w, v, status
    if is_widened or (v is None and b is None):
        new_w, new_v, new_status = backend.accelerate(
            solve, a, b, None, mask, vectors=True, tolerance=None
        )
    if may_hold(backend, new_status == Status.ILL_CONDITIONED):
        start = (
            (new_w, new_v, _inner_status(xp, new_status))
            if b is None
            else _solve_in_eigenbasis(backend, a, b, mask)
        )
        new_w, new_v, new_status = _settle(backend, a, b, mask, chosen, eps, *start)
        if v is not None:
            new_v = fix_phase(xp, new_v if mask is None else place_ghosts(xp, new_v, mask))
    new_w = xp.where(chosen[..., None], xp.astype(new_w, w.dtype), w)
    if v is not None:
        v = xp.where(chosen[..., None, None], xp.astype(new_v, v.dtype), v)
    new_status = xp.maximum(
        new_status, errors.flag(xp, xp.any(xp.isinf(new_w), axis=-1), Status.OVERFLOW)
    )
    failed = chosen & (new_status != Status.OK)
    if may_hold(backend, failed):
        new_w, v = (None if x is None else errors.blank(xp, failed, x) for x in (new_w, v))
    return new_w, v, xp.where(chosen, new_status, status)


def _solve_in_eigenbasis(backend: Backend, a: Array, b: Array, mask: Array | None) -> Arrays:
    xp = backend.xp
    weights = diagonal(xp, b)
    units = 1 / xp.sqrt(select(xp, weights > 0, weights, 1.0))[..., None]
    u = units * _solve(backend, -(b * units) * xp.matrix_transpose(units), None, mask)[1]
    w, y, status = _solve(backend, to_basis(xp, u, a), to_basis(xp, u, b), real_pairs(xp, mask))
    return w, u @ y, status


def _settle(
    backend: Backend,
    a: Array,
    b: Array | None,
    mask: Array | None,
    chosen: Array,
    eps: float,
    w: Array,
    v: Array,
    status: Array,
) -> Arrays:
    """Solve level by level, until the chosen matrices' pairs suit a result of precision `eps`."""
    xp, real = backend.xp, real_pairs(backend.xp, mask)
    spread, depth = spread_limit(eps, epsilon(xp, w)), epsilon(xp, w) ** 0.25
    largest, scales = row_scales(xp, a, b, mask)
    smallest = xp.min(scales, axis=-1, keepdims=True)
    # Below this, the values of a graded matrix are rounding noise. Other matrices keep none.
    noise = select(xp, smallest < largest / grading_limit(eps), eps * smallest, xp.inf)
    if b is not None:
        b_floor = _LAST_LEVEL * (largest_entry(xp, a) / largest_entry(xp, b))[..., None]

    def unsettled(w: Array, active: Array) -> Array:
        """Mark those of the pairs just solved that need another level."""
        moduli = xp.abs(w)
        radius = xp.max(select(xp, active, moduli), axis=-1, keepdims=True)
        least = xp.min(xp.where(active, moduli, radius), axis=-1, keepdims=True)
        floor = spread / 4 * xp.maximum(least, noise)
        floor = floor if b is None else xp.minimum(floor, b_floor)
        return active & (radius > 4 * floor) & (moduli <= floor + depth * radius)

    def descend(active: Array, w: Array, v: Array, status: Array) -> Arrays:
        v = _decouple(xp, a, b, w, v, active)
        metric = None if b is None else to_basis(xp, v, b)
        values, y, inner = _solve(backend, to_basis(xp, v, a), metric, active)
        # The settled pairs were its padding: y moves them, unchanged, behind the new ones.
        active = real_pairs(xp, active)
        w = xp.where(active, values, (w[..., None, :] @ xp.abs(y))[..., 0, :])
        return unsettled(w, active), w, v @ y, xp.maximum(status, inner)

    active = unsettled(w, xp.ones_like(w, dtype=xp.bool) if real is None else real)
    active = active & chosen[..., None]
    if not may_hold(backend, active):
        return w, v, status
    active, w, v, status = backend.repeat(descend, active, w, v, status)
    status = xp.maximum(status, errors.flag(xp, xp.any(active, axis=-1), Status.ILL_CONDITIONED))
    order = xp.argsort(w if real is None else select(xp, real, w, xp.inf), axis=-1, stable=True)
    w = zero_ghosts(xp, xp.take_along_axis(w, order, axis=-1), real)
    v = xp.take_along_axis(v, xp.broadcast_to(order[..., None, :], v.shape), axis=-1)
    return w, v, status


def _solve(backend: Backend, a: Array, b: Array | None, mask: Array | None) -> Any:
    """Solve an inner problem. Its a is finite unless something has overflowed."""
    xp = backend.xp
    if mask is not None:
        a, _ = xp.broadcast_arrays(a, mask[..., None])
    if b is not None:
        a, b = xp.broadcast_arrays(a, b)
    w, v, status = backend.accelerate(solve, a, b, None, mask, vectors=True, tolerance=None)
    return w, v, _inner_status(xp, status)


def _inner_status(xp: Any, status: Array) -> Array:
    status = select(xp, status != Status.ILL_CONDITIONED, status, Status.OK)
    return select(xp, status <= Status.B_NOT_DEFINITE, status, Status.OVERFLOW)


def _decouple(xp: Any, a: Array, b: Array | None, w: Array, v: Array, active: Array) -> Array:
    """Remove from each active vector, to first order, the settled ones that are far above it."""
    (w_i, w_j), (active_i, active_j) = pairs(w), pairs(active)
    far = ~active_i & active_j & (xp.abs(w_i) > 2 * xp.abs(w_j))
    overlap = select(xp, far, adjoint(xp, v) @ v if b is None else to_basis(xp, v, b))
    mixing = (select(xp, far, to_basis(xp, v, a)) - overlap * w_j) / select(xp, far, w_j - w_i, 1.0)
    # Between values that are both rounding noise the quotient is no small angle, and means nothing.
    mixing = select(xp, xp.abs(mixing) < epsilon(xp, w) ** 0.5, mixing)
    return v + v @ (mixing - adjoint(xp, mixing + overlap))

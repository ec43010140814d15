"""The portable dense solve. Kernels replace `solve` as a whole, and are held equal to it.

A generalised problem is reduced by an inverse factor of b: any W with Wᴴ B W = I turns
A z = λ B z into (Wᴴ A W) y = λ y, with z = W y.
"""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

from anyeig._base import errors
from anyeig._base.backend import Array, Backend
from anyeig._base.errors import Status
from anyeig._base.matrix import (
    adjoint,
    assemble,
    diagonal,
    epsilon,
    hermitian_part,
    identity,
    largest_entry,
    may_hold,
    select,
    to_basis,
)
from anyeig._dense.grading import grading_limit, is_graded, spread_limit
from anyeig._dense.padding import fill_padding, place_ghosts, real_pairs, zero_ghosts, zero_padding
from anyeig._dense.phase import fix_phase
from anyeig._dense.symmetry import GRADCHECK_STEP, ROW_TOLERANCE, clean, rounding_noise

# Matrices whose largest entry is within this factor of 1 need no scaling, even in float32.
SAFE_SCALE = 2.0**30

After: TypeAlias = Literal["refine", "look", "nothing"]


def solve(
    backend: Backend,
    a: Array,
    b: Array | None,
    basis: Array | None,
    mask: Array | None,
    *,
    vectors: bool,
    tolerance: float | None,
    triangular: bool = False,
    after: After = "refine",
) -> tuple[Array, Array | None, Array]:
    """Return the values, the vectors and the status of each matrix, with NaN where that fails.

    `basis`, if given, is an inverse factor of `b`, which is then not checked again; `triangular`
    says that it is Cholesky's. `tolerance` is that of `clean`. A problem is ILL_CONDITIONED if
    `b` is, or if it is graded. It keeps its inaccurate results, for the caller to `refine`.

    `after` is given for arrays on another device. If "nothing" follows, such a problem gets NaN.
    If the caller will "look", a kernel that has seen that all is well may return None for a status.
    """
    xp = backend.xp
    a, status = clean(backend, a, mask, tolerance)
    if b is not None and basis is None:
        basis, b_status = cholesky_basis(backend, b, mask, tolerance)
        status, triangular = xp.maximum(status, b_status), True
    if basis is None:
        w, v, solve_status = _solve_standard(backend, a, mask, vectors)
    else:
        basis = zero_padding(xp, basis, mask)
        reduced = hermitian_part(xp, to_basis(xp, basis, a))
        w, v, solve_status = _solve_standard(backend, reduced, mask, vectors)
        inexact = _is_ill_conditioned(xp, a, b, basis, mask, w, triangular)
        status = xp.maximum(status, errors.flag(xp, inexact, Status.ILL_CONDITIONED))
    graded = errors.flag(xp, is_graded(backend, a, b, mask, w), Status.ILL_CONDITIONED)
    status = xp.maximum(status, xp.maximum(solve_status, graded))
    if v is not None:
        v = v if basis is None else basis @ v
        v = fix_phase(xp, v if mask is None else place_ghosts(xp, v, mask))
    failed = status > (Status.OK if after == "nothing" else Status.ILL_CONDITIONED)
    if may_hold(backend, failed):
        w = errors.blank(xp, failed, w)
        v = None if v is None else errors.blank(xp, failed, v)
    return w, v, status


def _solve_standard(
    backend: Backend, a: Array, mask: Array | None, vectors: bool
) -> tuple[Array, Array | None, Array]:
    xp = backend.xp
    size = largest_entry(xp, a)
    unit = None
    if may_hold(backend, ~((size < SAFE_SCALE) & (size > 1 / SAFE_SCALE))):
        unit = _power_of_two(xp, size)[..., None]
        a = select(xp, xp.isfinite(size)[..., None, None], a) / unit[..., None]
    if mask is not None:
        # Ghosts are lifted clear of Gershgorin's bound, so that they come last and never mix.
        bound = xp.max(xp.sum(xp.abs(a), axis=-1), axis=-1)[..., None, None]
        a = fill_padding(xp, a, mask, select(xp, bound > 0, 2 * bound, 1.0))
    w, v = backend.eigh(a, vectors=vectors)
    status = errors.flag(xp, xp.any(xp.isnan(w), axis=-1), Status.NO_CONVERGENCE)
    w = zero_ghosts(xp, w, real_pairs(xp, mask))
    if unit is not None:
        w = w * unit
        overflow = ~xp.isfinite(size) | xp.any(xp.isinf(w), axis=-1)
        status = xp.maximum(status, errors.flag(xp, overflow, Status.OVERFLOW))
    return w, v, status


def _power_of_two(xp: Any, size: Array) -> Array:
    """Return a power of two near `size` that is a normal number, as is its reciprocal."""
    limit = -math.log2(xp.finfo(size.dtype).smallest_normal)
    exponent = xp.floor(xp.log2(select(xp, xp.isfinite(size) & (size > 0), size, 1.0)))
    return 2.0 ** xp.clip(exponent, -limit, limit)


def growth_limit(eps: float) -> float:
    """Return the factor by which the reduction may magnify rounding errors."""
    return min(1e6, eps**-0.5)


def _is_ill_conditioned(
    xp: Any, a: Array, b: Array, basis: Array, mask: Array | None, w: Array, triangular: bool
) -> Array:
    """Tell where the reduction, or a spectrum far wider than ‖A‖/‖B‖, swamps the low pairs."""
    weights = diagonal(xp, b) if mask is None else select(xp, mask, diagonal(xp, b))
    norm = xp.max(weights, axis=-1, keepdims=True)
    # Cholesky's factor does not mind the scale of each row; Löwdin's does.
    condition = _condition(xp, weights if triangular else norm, basis)
    limit = growth_limit(epsilon(xp, w))
    radius = xp.max(xp.abs(w), axis=-1)
    return (condition > limit) | (radius / limit * norm[..., 0] > largest_entry(xp, a))


def _condition(xp: Any, weights: Array, basis: Array) -> Array:
    """Return the largest weightᵢ·(b⁻¹)ᵢᵢ."""
    scaled = xp.abs(basis) * xp.sqrt(xp.abs(weights))[..., None]
    return xp.max(xp.sum(scaled * scaled, axis=-1), axis=-1)


def singular_limit(eps: float, n: int) -> float:
    """Return the bᵢᵢ·(b⁻¹)ᵢᵢ above which b is singular to working precision.

    That product is the reciprocal of row i's pivot, were it the last, in b scaled to a unit
    diagonal. In exactly singular Gram matrices rounding left that pivot at up to 8·sqrt(n)·eps,
    among 230,000 of orders 2 to 200.
    """
    return 1 / (12 * math.sqrt(n) * eps)


class Limits(NamedTuple):
    """Every threshold of `solve`, for a kernel that stands in for it."""

    noise: float  # `rounding_noise`
    singular: float  # `singular_limit`
    growth: float  # `growth_limit`
    grading: float  # `grading_limit`
    spread: float  # `spread_limit`
    safe_scale: float = SAFE_SCALE
    row_tolerance: float = ROW_TOLERANCE
    gradcheck_step: float = GRADCHECK_STEP

    @classmethod
    def of(cls, eps: float, n: int, working_eps: float | None = None) -> "Limits":
        """Return the limits at order n, for results of precision `eps`."""
        own = singular_limit(eps, n), growth_limit(eps), grading_limit(eps)
        return cls(rounding_noise(eps), *own, spread_limit(eps, working_eps or eps))


def cholesky_basis(
    backend: Backend, b: Array, mask: Array | None, tolerance: float | None
) -> tuple[Array, Array]:
    """Return W = L⁻ᴴ, where B = L Lᴴ, and a status."""
    xp = backend.xp
    b, status = clean(backend, b, mask, tolerance, "b")
    b = fill_padding(xp, b, mask, 1.0)
    lower = backend.cholesky(b)
    factored = xp.all(diagonal(xp, lower) > 0, axis=-1)
    if may_hold(backend, ~factored):
        lower = xp.where(factored[..., None, None], lower, identity(xp, lower))
    basis = backend.invert_upper(adjoint(xp, lower))
    condition = _condition(xp, diagonal(xp, b), basis)
    definite = factored & (condition < singular_limit(epsilon(xp, b), b.shape[-1]))
    status = xp.maximum(status, errors.flag(xp, ~definite, Status.B_NOT_DEFINITE))
    failed = status != Status.OK
    return errors.blank(xp, failed, basis) if may_hold(backend, failed) else basis, status


def lowdin_basis(
    backend: Backend, b: Array, mask: Array | None, tolerance: float | None
) -> tuple[Array, Array]:
    """Return W = B^(-1/2), and a status."""
    xp = backend.xp
    b, status = clean(backend, b, mask, tolerance, "b")
    s, u, _ = backend.accelerate(solve, b, None, None, mask, vectors=True, tolerance=None)
    largest = xp.max(s, axis=-1, keepdims=True)
    if mask is not None:
        s = xp.where(real_pairs(xp, mask), s, select(xp, largest > 0, largest, 1.0))
    basis = backend.accelerate(assemble, u, 1 / xp.sqrt(s))
    is_clear = xp.all(s > 16 * b.shape[-1] * epsilon(xp, b) * largest, axis=-1)
    if not may_hold(backend, ~is_clear):
        return basis, status
    # An eigenvalue at rounding level has no sign. Cholesky's pivots can tell, and any basis serves.
    fallback, verdict = cholesky_basis(backend, b, mask, None)
    basis = xp.where(is_clear[..., None, None], basis, fallback)
    return basis, xp.maximum(status, select(xp, ~is_clear, verdict, Status.OK))


SCHEMES = {"chol": cholesky_basis, "lowd": lowdin_basis, "stable": cholesky_basis}

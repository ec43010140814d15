"""Maximise a concave quadratic over positive semidefinite matrices."""

from typing import Any

from anyeig._base.backend import Array
from anyeig._base.matrix import diagonal, hermitian_part, identity, select
from anyeig.kalman._blocks import apply, inner, outer, solve
from anyeig.kalman._parameters import Parameters

# The duality gap, in units of log-likelihood, is brought to this share of the gain, or to GAP.
RELATIVE_GAP = 1e-3
GAP = 1e-9
MAX_ITERATIONS = 60
MAX_GUESSES = 4
TO_BOUNDARY = 0.99  # of the way, as is usual for interior-point methods


def gain(xp: Any, score: Array, curvature: Array, step: Array) -> Array:
    """Return the value of the quadratic model at `step`."""
    return xp.sum(step * (score - apply(curvature, step) / 2), axis=-1)


def constrained_step(space: Parameters, point: Array, score: Array, curvature: Array) -> Array:
    """Return the step of most `gain` that keeps the matrix of `point + step` semidefinite.

    That matrix must be diagonal at `point`.
    """
    backend, xp = space.backend, space.xp
    step = solve(xp, curvature, score)
    if space.count == space.order:
        step, found = _active_set(xp, point, score, curvature, step)
    else:
        found = xp.all(xp.isfinite(backend.cholesky(space.matrix(point + step))), axis=(-2, -1))
    if xp.all(found):
        return step
    return xp.where(found[..., None], step, _interior_point(space, point, score, curvature))


def _active_set(
    xp: Any, point: Array, score: Array, curvature: Array, step: Array
) -> tuple[Array, Array]:
    """Guess which entries of a diagonal matrix end at zero, and tell where the guess was right.

    That takes far fewer array calls than the interior-point method, but it may cycle.
    """
    held = point + step < 0
    found = ~xp.any(held, axis=-1)
    for _ in range(MAX_GUESSES):
        if xp.all(found):
            break
        free, drop = xp.astype(~held, step.dtype), select(xp, held, -point)
        reduced = curvature * outer(free) + identity(xp, step) * (1 - free)[..., None]
        step = drop + free * solve(xp, reduced, free * (score - apply(curvature, drop)))
        before, held = held, xp.where(held, score < apply(curvature, step), point + step < 0)
        found = xp.all(held == before, axis=-1)
    return step, found


def _interior_point(space: Parameters, point: Array, score: Array, curvature: Array) -> Array:
    """Follow the central path X Z = μ I with primal-dual Newton steps."""
    backend, xp, order = space.backend, space.xp, space.order
    # Begin a standard error inside the cone, with multipliers as large as the score.
    on_diagonal = space.identity
    step = on_diagonal * diagonal(xp, curvature) ** -0.5
    variances = xp.abs(point) + step
    mu = 1 + xp.max(on_diagonal * variances * xp.abs(score), axis=-1, keepdims=True)
    dual = space.matrix(mu * on_diagonal / select(xp, variances > 0, variances, 1.0))
    length = xp.full_like(mu, 0.7)
    left = xp.ones_like(mu)  # the share of the first dual residual that remains
    for _ in range(MAX_ITERATIONS):
        primal = space.matrix(point + step)
        gap = inner(xp, primal, dual)[..., None]
        enough = GAP + RELATIVE_GAP * gain(xp, score, curvature, step)[..., None]
        factors = backend.cholesky(xp.stack([primal, dual]))
        sound = xp.all(xp.isfinite(factors), axis=(0, -2, -1))[..., None]
        active = sound & ((gap > enough) | (left > RELATIVE_GAP))
        if not xp.any(active):
            break
        whiten = xp.linalg.inv(xp.where(active[..., None], factors, identity(xp, primal)))
        inverse = whiten[0, ...].mT @ whiten[0, ...]
        mu = gap / order * (0.01 + (1 - length) ** 2) / 1.01
        barrier = hermitian_part(xp, space.congruence(inverse, dual))
        pull = mu * space.vector(inverse)
        change = solve(xp, curvature + barrier, score - apply(curvature, step) + pull)
        dual_change = space.matrix(pull - apply(barrier, change)) - dual
        changes = whiten @ xp.stack([space.matrix(change), dual_change]) @ whiten.mT
        lowest = xp.min(backend.eigh(changes, vectors=False)[0], axis=(0, -1))[..., None]
        length = select(xp, active, 1 / xp.maximum(-lowest / TO_BOUNDARY, xp.ones_like(lowest)))
        step = step + length * change
        dual = dual + length[..., None] * dual_change
        left = left * (1 - length)
    return step

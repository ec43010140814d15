"""One Newton step on the information, within the semidefinite matrices."""

from anyeig._base.backend import Array
from anyeig._base.matrix import diagonal, epsilon, hermitian_part, identity, select
from anyeig.kalman._blocks import apply, outer
from anyeig.kalman._cone import constrained_step, gain
from anyeig.kalman._objective import Objective, Point
from anyeig.kalman._parameters import Parameters

# Far from the optimum, a step leaves at least this share of each variance: the quadratic model
# knows nothing of how the likelihood plunges where too much noise is taken away.
LEAST_SHARE = 0.01


def newton_step(objective: Objective, point: Point, far: Array) -> tuple[Array, Array]:
    """Return the change of parameters, and the rise of the log-likelihood that it promises."""
    space, xp = objective.space, objective.space.xp
    local = apply(point.axes, point.parameters)
    curvature = objective.curvature(point)
    if xp.any(far):
        damping = _damping(space, local, point.score)
        curvature = curvature + select(xp, far[..., None, None], damping)
        local = xp.where(far[..., None], (1 - LEAST_SHARE) * local, local)
    step = constrained_step(space, local, point.score, curvature)
    return apply(point.axes.mT, step), gain(xp, point.score, curvature, step)


def settle(space: Parameters, point: Point, tol: float) -> Point:
    """Make exactly zero the eigenvalues that the iteration has been pushing towards zero."""
    xp = space.xp
    local = apply(point.axes, point.parameters)
    pushed = local * diagonal(xp, point.information) < -point.score
    vanishing = (local < 0) | (pushed & (local * point.score > -2 * tol))
    kept = select(xp, ~vanishing, local) * space.identity
    value = point.value + xp.sum((kept - local) * point.score, axis=-1)
    return point._replace(parameters=apply(point.axes.mT, kept), value=value)


def _damping(space: Parameters, local: Array, score: Array) -> Array:
    """Return the curvature that the average information lacks where a variance is too large.

    For a single variance x with score g < 0, the expected information is larger by |g| / x, and
    a step on it lands on the optimum where the plain step would overshoot zero.
    """
    xp = space.xp
    scale = outer(xp.sqrt(xp.abs(local[..., : space.order]) + epsilon(xp, local) ** 2))
    relative = space.vector(space.matrix(score) * scale)
    excess = space.matrix(space.function(relative, lambda x: select(xp, x < 0, -x)))
    return hermitian_part(xp, space.congruence(identity(xp, scale) / scale, excess / scale))

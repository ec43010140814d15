"""Climb the likelihood of every series in a batch, in lock step."""

from typing import Any, NamedTuple

from anyeig._backend import Array
from anyeig._matrix import identity, select
from anyeig.kalman._newton import newton_step
from anyeig.kalman._objective import Objective, Point
from anyeig.kalman._secant import Secants

# Within this rise of the log-likelihood, the quadratic model is trusted. On 43 systems the
# number of evaluations changed by under 5% between 0.5 and 30.
NEAR = 3.0
BACKTRACK = 0.3
SHORTEST = 1e-9
# Rounding error of the log-likelihood, per observed value.
ROUNDING = 1e-13
# A thorough search takes up to this many more steps, to get this far below the tolerance.
POLISH_STEPS, POLISH_FACTOR = 3, 1e-4
# In its further starts, one variance is this much larger than the others.
DOMINANCE = 1e4


class Climb(NamedTuple):
    point: Point
    remaining: Array  # the rise still expected
    evaluations: int


def maximize(
    objective: Objective, point: Point, tol: float, max_iterations: int, polish: int = 0
) -> Climb:
    """Climb from `point` to a local maximum, with `polish` more steps once it is within `tol`."""
    space, xp = objective.space, objective.space.xp
    length = xp.ones_like(point.value)
    spare = polish * length
    far = active = length > 0
    trusted = ~far
    secants = Secants(space)
    for iteration in range(max_iterations + 1):
        step, remaining = newton_step(space, point, far)
        target = point.parameters + length[..., None] * step
        near = remaining < NEAR
        leaps = xp.zeros_like(far)
        if leap := secants.leap(point, step, trusted & near):
            leaps = leap.promise > 0
            target = xp.where(leaps[..., None], leap.target, target)
            remaining = xp.where(leaps, xp.maximum(remaining, leap.promise), remaining)
        # A damped step can promise little and still be far from the top.
        unfinished = far | (remaining > tol)
        spare = spare - xp.astype(~unfinished, spare.dtype)
        polishing = (spare >= 0) & (remaining > POLISH_FACTOR * tol)
        active = active & (unfinished | polishing) & (length > SHORTEST)
        if iteration == max_iterations or not xp.any(active):
            break

        trial = objective.at(xp.where(active[..., None], target, point.parameters))
        rise = trial.value - point.value
        accepted = active & (rise > -ROUNDING * objective.series.n_observed)
        # A leap that fails is followed by the plain step, at full length.
        length = xp.where(active & ~leaps, BACKTRACK * length, length)
        length = select(xp, ~accepted, length, 1.0)
        trusted = accepted & near & ~far
        far = xp.where(accepted, ~near & (rise > NEAR), far & (remaining > tol))
        point = _choose(xp, accepted, trial, point)
    return Climb(point, remaining, iteration + 1)


def maximize_thoroughly(
    objective: Objective, point: Point, tol: float, max_iterations: int
) -> Climb:
    """Climb from `point` and from each corner where one noise dominates, and keep the best."""
    space, xp = objective.space, objective.space.xp
    corners = 1 + (DOMINANCE - 1) * identity(xp, point.parameters)[: space.order, :]
    corners = xp.reshape(corners, (space.order, *[1] * point.value.ndim, space.count))
    starts = xp.concat([point.parameters[None, ...], corners * point.parameters])
    climb = maximize(objective, objective.at(starts), tol, max_iterations, POLISH_STEPS)
    points = [Point(*fields) for fields in zip(*map(xp.unstack, climb.point), strict=True)]
    best, remaining = points[0], climb.remaining[0, ...]
    for other, other_remaining in zip(points, xp.unstack(climb.remaining), strict=True):
        better = other.value > best.value + 10 * tol
        rescues = ~(remaining <= tol) & (other_remaining <= tol) & (other.value > best.value - tol)
        best = _choose(xp, better | rescues, other, best)
        remaining = xp.where(better | rescues, other_remaining, remaining)
    return Climb(best, remaining, climb.evaluations)


def _choose(xp: Any, condition: Array, first: Point, second: Point) -> Point:
    """Return `first` for the series where the condition holds, and `second` for the others."""
    if xp.all(condition):
        return first
    shapes = [(*condition.shape, *[1] * (x.ndim - condition.ndim)) for x in first]
    return Point(*map(xp.where, [xp.reshape(condition, shape) for shape in shapes], first, second))

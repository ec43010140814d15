"""Climb the likelihood of every series in a batch, in lock step."""

from typing import Any, NamedTuple

from anyeig._backend import Array
from anyeig._matrix import identity, select
from anyeig.kalman._newton import newton_step, scoring_step
from anyeig.kalman._objective import Objective, Point
from anyeig.kalman._secant import Secants
from anyeig.kalman._whittle import Spectrum

# Within this rise of the log-likelihood, the quadratic model is trusted. On 20 systems of 1200
# steps, the number of evaluations was the same at 0.5, 3 and 30.
NEAR = 3.0
BACKTRACK = 0.3
SHORTEST = 1e-9
UNRESOLVED = 1e-4
# Scoring ends with a step that promises less than this, or after this many. On 150 systems of
# 10⁴ steps, the mean number of evaluations changed by under 5% between 0.03 and 3.
CLOSE, SCORING_STEPS = 0.3, 5
# Rounding error of the log-likelihood, per observed value.
ROUNDING = 1e-13
# A thorough search takes up to this many more steps, to get this far below the tolerance.
POLISH_STEPS, POLISH_FACTOR = 3, 1e-4
# In its further starts, one variance is this much larger than the others.
DOMINANCE = 1e4


class Climb(NamedTuple):
    point: Point
    remaining: Array  # the rise still expected


def approach(objective: Objective, point: Point, spectrum: Spectrum) -> tuple[Point, Array]:
    """Bring a long series near its maximum by Fisher scoring, and tell where that failed.

    P is linear in the parameters, so a step on the expected information gives a consistent
    estimate from any start (Rao's MINQUE). It also needs no further pass over the data.
    """
    xp = objective.space.xp
    for steps_left in reversed(range(SCORING_STEPS)):
        step, promise = scoring_step(objective, point)
        is_last = not steps_left or bool(xp.all(promise < CLOSE))
        trial = objective.at(point.parameters + step, None if is_last else spectrum)
        accepted = _is_no_lower(objective, trial, point)
        point = _choose(xp, accepted, trial, point)
        if not xp.all(accepted):
            return objective.at(point.parameters), ~(promise < NEAR)
        if is_last:
            break
    return point, ~(promise < NEAR)


def maximize(
    objective: Objective, point: Point, far: Array, tol: float, max_iterations: int, polish: int = 0
) -> Climb:
    """Climb from `point` to a local maximum, with `polish` more steps once it is within `tol`.

    Steps are cautious for the series that may still be `far` from it.
    """
    space, xp = objective.space, objective.space.xp
    length = xp.ones_like(point.value)
    spare = polish * length
    active = length > 0
    trusted = ~active
    secants = Secants(space)
    for iteration in range(max_iterations + 1):
        step, remaining = newton_step(objective, point, far)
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
        accepted = active & _is_no_lower(objective, trial, point)
        # A leap that fails is followed by the plain step, at full length.
        length = xp.where(active & ~leaps, BACKTRACK * length, length)
        length = select(xp, ~accepted, length, 1.0)
        trusted = accepted & near & ~far
        far = xp.where(accepted, ~near & (rise > NEAR), far & (remaining > tol))
        point = _choose(xp, accepted, trial, point)
    # If no step however short gains anything, rounding hides what little remains.
    return Climb(point, select(xp, (length > SHORTEST) | ~(remaining < UNRESOLVED), remaining))


def maximize_thoroughly(
    objective: Objective, point: Point, tol: float, max_iterations: int
) -> Climb:
    """Climb from `point` and from each corner where one noise dominates, and keep the best."""
    space, xp = objective.space, objective.space.xp
    corners = 1 + (DOMINANCE - 1) * identity(xp, point.parameters)[: space.order, :]
    corners = xp.reshape(corners, (space.order, *[1] * point.value.ndim, space.count))
    starts = xp.concat([point.parameters[None, ...], corners * point.parameters])
    first = objective.at(starts)
    far = xp.ones_like(first.value, dtype=xp.bool)
    climb = maximize(objective, first, far, tol, max_iterations, POLISH_STEPS)
    points = [Point(*fields) for fields in zip(*map(xp.unstack, climb.point), strict=True)]
    best, remaining = points[0], climb.remaining[0, ...]
    for other, other_remaining in zip(points, xp.unstack(climb.remaining), strict=True):
        better = other.value > best.value + 10 * tol
        rescues = ~(remaining <= tol) & (other_remaining <= tol) & (other.value > best.value - tol)
        best = _choose(xp, better | rescues, other, best)
        remaining = xp.where(better | rescues, other_remaining, remaining)
    return Climb(best, remaining)


def _is_no_lower(objective: Objective, trial: Point, point: Point) -> Array:
    return trial.value - point.value > -ROUNDING * objective.series.n_observed


def _choose(xp: Any, condition: Array, first: Point, second: Point) -> Point:
    """Return `first` for the series where the condition holds, and `second` for the others."""
    if xp.all(condition):
        return first
    shapes = [(*condition.shape, *[1] * (x.ndim - condition.ndim)) for x in first]
    return Point(*map(xp.where, [xp.reshape(condition, shape) for shape in shapes], first, second))

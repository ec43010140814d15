"""Climb the likelihood of every series in a batch, in lock step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import select
from anyeig.kalman._newton import newton_step
from anyeig.kalman._objective import Objective, Point
from anyeig.kalman._secant import Secants

# Within this rise of the log-likelihood, the quadratic model is trusted. On 20 systems of 1200
# steps, the number of evaluations was the same at 0.5, 3 and 30.
NEAR = 3.0
BACKTRACK = 0.3
SHORTEST = 1e-9
UNRESOLVED = 1e-4
# Rounding error of the log-likelihood, per observed value.
ROUNDING = 1e-13
# Polishing ends this far below the tolerance.
POLISH_FACTOR = 1e-4


class Climb(NamedTuple):
    point: Point
    remaining: Array  # the rise still expected


def maximize(
    objective: Objective,
    evaluate: Callable[[Array], Point],
    point: Point,
    tol: float,
    max_iterations: int,
    polish: int = 0,
) -> Climb:
    """Climb from `point` to a local maximum, with `polish` more steps once it is within `tol`.

    `evaluate` is the objective or a stand-in. Steps are cautious while a series may be far off.
    """
    space, xp = objective.space, objective.space.xp
    length = xp.ones_like(point.value)
    spare = polish * length
    active = far = length > 0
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

        trial = evaluate(xp.where(active[..., None], target, point.parameters))
        rise = trial.value - point.value
        accepted = active & _is_no_lower(objective, trial, point)
        # A leap that fails is followed by the plain step, at full length.
        length = xp.where(active & ~leaps, BACKTRACK * length, length)
        length = select(xp, ~accepted, length, 1.0)
        trusted = accepted & near & ~far
        far = xp.where(accepted, ~near & (rise > NEAR), far & (remaining > tol))
        point = choose(xp, accepted, trial, point)
    # If no step however short gains anything, rounding hides what little remains.
    return Climb(point, select(xp, (length > SHORTEST) | ~(remaining < UNRESOLVED), remaining))


def _is_no_lower(objective: Objective, trial: Point, point: Point) -> Array:
    return trial.value - point.value > -ROUNDING * objective.series.n_observed


def choose(xp: Any, condition: Array, first: Point, second: Point) -> Point:
    """Return `first` for the series where the condition holds, and `second` for the others."""
    if xp.all(condition):
        return first
    shapes = [(*condition.shape, *[1] * (x.ndim - condition.ndim)) for x in first]
    return Point(*map(xp.where, [xp.reshape(condition, shape) for shape in shapes], first, second))

"""Speed up Newton's iteration with the curvature seen along its path, as L-BFGS does.

On a short series the average information is a rough Hessian, and plain steps converge only
linearly. The moves are measured in the square roots of Q and R. There, the singular matrices
are no boundary, and a leap cannot leave the semidefinite ones.
"""

from typing import NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import select
from anyeig.kalman._blocks import apply
from anyeig.kalman._objective import Point
from anyeig.kalman._parameters import Parameters

MEMORY = 6
# The slope is taken to fall by at least this share over a move, so a leap is at most 5 moves.
LEAST_BEND = 0.2


class Iterate(NamedTuple):
    """A position, the gradient there, and the plain step from it; or a change of all three."""

    position: Array
    gradient: Array
    step: Array


class Leap(NamedTuple):
    target: Array
    promise: Array  # the expected rise; zero for a series with no moves to learn from


class Secants:
    """The last few moves of each series in a batch.

    The plain step plays the part of L-BFGS's initial inverse Hessian times the gradient. That
    matrix is never formed: its product with a change of gradient is the change of step.
    """

    def __init__(self, space: Parameters) -> None:
        self._space = space
        self._last: tuple[Point, Array] | None = None
        self._history: list[tuple[Iterate, Array]] = []

    def leap(self, point: Point, step: Array, trusted: Array) -> Leap | None:
        """Learn from the move to `point` where it is trusted, forget elsewhere, and extrapolate."""
        xp = self._space.xp
        last, self._last = self._last, (point, step)
        if last is None or not xp.any(trusted):
            self._history = []
            return None
        now = self._in_square_roots(point, step)
        learnt = self._record(self._in_square_roots(*last), now, trusted[..., None])
        move = self._two_loops(now)
        root = now.position + move
        promise = select(xp, learnt, _dot(move, now.gradient) / 2)[..., 0]
        return Leap(self._space.product(root, root), promise)

    def _in_square_roots(self, point: Point, step: Array) -> Iterate:
        space, xp = self._space, self._space.xp
        ends = xp.stack([point.parameters, point.parameters + step])
        roots = space.function(ends, lambda x: xp.sqrt(select(xp, x > 0, x)))
        here, there = roots[0, ...], roots[1, ...]
        gradient = 2 * space.product(here, apply(point.axes.mT, point.score))
        return Iterate(here, gradient, there - here)

    def _record(self, before: Iterate, after: Iterate, trusted: Array) -> Array:
        xp = self._space.xp
        move = after.position - before.position
        slope, later = _dot(move, before.gradient), _dot(move, after.gradient)
        trusted = trusted & (slope > 0)
        limit = (1 - LEAST_BEND) * slope
        share = select(xp, trusted & (later > limit), limit / later, 1.0)
        change = Iterate(
            move, before.gradient - share * after.gradient, before.step - share * after.step
        )
        history = [*self._history, (change, 1 / (slope - share * later))][-MEMORY:]
        self._history = [(change, select(xp, trusted, weight)) for change, weight in history]
        return trusted

    def _two_loops(self, at: Iterate) -> Array:
        gradient, step, shares = at.gradient, at.step, []
        for change, weight in reversed(self._history):
            shares.append(weight * _dot(change.position, gradient))
            gradient = gradient - shares[-1] * change.gradient
            step = step - shares[-1] * change.step
        for change, weight in self._history:
            step = step + (shares.pop() - weight * _dot(change.gradient, step)) * change.position
        return step


def _dot(x: Array, y: Array) -> Array:
    return apply(x[..., None, :], y)

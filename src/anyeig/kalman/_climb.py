"""Climb to a local maximum of the likelihood, for every series of a batch in lock step.

A step maximises Newton's quadratic model over the semidefinite matrices. Near the top, the
curvature seen along the path lengthens it to a *leap*.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import diagonal, epsilon, hermitian_part, identity, select
from anyeig._filter.algebra import gram, inner, matvec, outer, sandwich, solve_definite
from anyeig.kalman._objective import Objective, Point
from anyeig.kalman._parameters import Parameters

# Within this rise of the log-likelihood, the quadratic model is trusted. On 20 systems of 1200
# steps, the number of evaluations was the same at 0.5, 3 and 30.
NEAR = 3.0
BACKTRACK = 0.3  # what is left of a step that fails
SHORTEST = 1e-9  # of a full step
UNRESOLVED = 1e-4  # a rise that rounding may hide
# Rounding error of the log-likelihood, per observed value.
ROUNDING = 1e-13
# Polishing ends this far below the tolerance.
POLISH_FACTOR = 1e-4

# Far from the optimum, a step leaves at least this share of each variance: the quadratic model
# knows nothing of how the likelihood plunges where too much noise is taken away.
LEAST_SHARE = 0.01

# The duality gap, in units of log-likelihood, is brought to this share of the rise, or to GAP.
RELATIVE_GAP = 1e-3
GAP = 1e-9
MAX_PATH_STEPS = 60  # of `_interior_point`
MAX_GUESSES = 4  # of `_active_set`
TO_BOUNDARY = 0.99  # of the way, as is usual for interior-point methods

# A start has met a higher one if their squared distance, in standard errors, is below this.
MET = 0.02

MOVES_KEPT = 6  # by `Secants`
# The slope is taken to fall by at least this share over a move, so a leap is at most 5 moves.
LEAST_BEND = 0.2


class Stopping(NamedTuple):
    """A climb ends once it expects to rise by less than `tol`, or up to `polish` steps later."""

    tol: float
    max_iterations: int
    polish: int = 0


class Climb(NamedTuple):
    point: Point
    remaining: Array  # the rise still expected


def maximize(
    objective: Objective, evaluate: Callable[[Array], Point], point: Point, stop: Stopping
) -> Climb:
    """Climb from `point` to a local maximum.

    `evaluate` is the objective or a stand-in. Steps are cautious while a series may be far off.
    An axis before the batch holds competing starts, of which one that meets a higher one ends,
    with a value of −∞.
    """
    space, xp, tol = objective.space, objective.space.xp, stop.tol
    length = xp.ones_like(point.value)
    spare = stop.polish * length
    active = far = length > 0
    trusted = ~active
    secants, competes = Secants(space), length.ndim > len(objective.batch)
    for iteration in range(stop.max_iterations + 1):
        step, remaining = _newton_step(objective, point, far)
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
        if competes:
            is_close = distance(xp, point, point.parameters[:, None, ...]) < MET
            is_close = is_close & xp.moveaxis(is_close, 0, 1)
            meets = active & xp.any(is_close & (point.value > point.value[:, None, ...]), axis=1)
            active = active & ~meets
            point = point._replace(value=select(xp, ~meets, point.value, -xp.inf))
        if iteration == stop.max_iterations or not xp.any(active):
            break

        target = xp.where(active[..., None], target, point.parameters)
        trial = _of_active_starts(xp, evaluate, target, active) if competes else evaluate(target)
        rise = trial.value - point.value
        accepted = active & (rise > -ROUNDING * objective.n_observed)
        # A leap that fails is followed by the plain step, at full length.
        length = xp.where(active & ~leaps, BACKTRACK * length, length)
        length = select(xp, ~accepted, length, 1.0)
        trusted = accepted & near & ~far
        far = xp.where(accepted, ~near & (rise > NEAR), far & (remaining > tol))
        point = choose(xp, accepted, trial, point)
    # If no step however short gains anything, rounding hides what little remains.
    return Climb(point, select(xp, (length > SHORTEST) | ~(remaining < UNRESOLVED), remaining))


def distance(xp: Any, point: Point, parameters: Array) -> Array:
    """Return the squared distance of some parameters from the point, in its standard errors."""
    move = matvec(point.axes, parameters - point.parameters)
    return xp.sum(move * matvec(point.information, move), axis=-1)


def _of_active_starts(
    xp: Any, evaluate: Callable[[Array], Point], starts: Array, active: Array
) -> Point:
    """Evaluate the starts from which some series still climbs. The others get a neighbour's."""
    is_live = xp.any(xp.reshape(active, (active.shape[0], -1)), axis=1)
    if xp.all(is_live):
        return evaluate(starts)
    live = xp.nonzero(is_live)[0]
    places = xp.clip(xp.cumulative_sum(xp.astype(is_live, live.dtype)) - 1, 0, None)
    return Point(*(xp.take(x, places, axis=0) for x in evaluate(xp.take(starts, live, axis=0))))


def choose(xp: Any, condition: Array, first: Point, second: Point) -> Point:
    """Return `first` for the series where the condition holds, and `second` for the others."""
    if xp.all(condition):
        return first
    shapes = [(*condition.shape, *[1] * (x.ndim - condition.ndim)) for x in first]
    return Point(*map(xp.where, [xp.reshape(condition, shape) for shape in shapes], first, second))


def _newton_step(objective: Objective, point: Point, far: Array) -> tuple[Array, Array]:
    """Return the change of parameters, and the rise of the log-likelihood that it promises."""
    space, xp = objective.space, objective.space.xp
    local = matvec(point.axes, point.parameters)
    curvature = objective.curvature(point)
    if xp.any(far):
        damping = _damping(space, local, point.score)
        curvature = curvature + select(xp, far[..., None, None], damping)
        local = xp.where(far[..., None], (1 - LEAST_SHARE) * local, local)
    step = _constrained_step(space, local, point.score, curvature)
    return _unrotated(point, step), _promise(xp, point.score, curvature, step)


def settle(space: Parameters, point: Point, tol: float) -> Point:
    """Make exactly zero the eigenvalues that the iteration has been pushing towards zero."""
    xp = space.xp
    local = matvec(point.axes, point.parameters)
    pushed = local * diagonal(xp, point.information) < -point.score
    vanishing = (local < 0) | (pushed & (local * point.score > -2 * tol))
    kept = select(xp, ~vanishing, local) * space.identity
    value = point.value + xp.sum((kept - local) * point.score, axis=-1)
    return point._replace(parameters=_unrotated(point, kept), value=value)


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


def _promise(xp: Any, score: Array, curvature: Array, step: Array) -> Array:
    """Return the value of the quadratic model at `step`."""
    return xp.sum(step * (score - matvec(curvature, step) / 2), axis=-1)


def _constrained_step(space: Parameters, point: Array, score: Array, curvature: Array) -> Array:
    """Return the step of most promise that keeps the matrix of `point + step` semidefinite.

    That matrix must be diagonal at `point`.
    """
    backend, xp = space.backend, space.xp
    step = solve_definite(xp, curvature, score)
    if space.is_diagonal:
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
        step = drop + free * solve_definite(xp, reduced, free * (score - matvec(curvature, drop)))
        before, held = held, xp.where(held, score < matvec(curvature, step), point + step < 0)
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
    for _ in range(MAX_PATH_STEPS):
        primal = space.matrix(point + step)
        gap = inner(xp, primal, dual)[..., None]
        enough = GAP + RELATIVE_GAP * _promise(xp, score, curvature, step)[..., None]
        factors = backend.cholesky(xp.stack([primal, dual]))
        sound = xp.all(xp.isfinite(factors), axis=(0, -2, -1))[..., None]
        active = sound & ((gap > enough) | (left > RELATIVE_GAP))
        if not xp.any(active):
            break
        whiten = xp.linalg.inv(xp.where(active[..., None], factors, identity(xp, primal)))
        inverse = gram(xp, whiten[0, ...])
        mu = gap / order * (0.01 + (1 - length) ** 2) / 1.01
        barrier = hermitian_part(xp, space.congruence(inverse, dual))
        pull = mu * space.vector(inverse)
        change = solve_definite(xp, curvature + barrier, score - matvec(curvature, step) + pull)
        dual_change = space.matrix(pull - matvec(barrier, change)) - dual
        changes = sandwich(xp, whiten, xp.stack([space.matrix(change), dual_change]))
        lowest = xp.min(backend.eigh(changes, vectors=False)[0], axis=(0, -1))[..., None]
        length = select(xp, active, 1 / xp.maximum(-lowest / TO_BOUNDARY, xp.ones_like(lowest)))
        step = step + length * change
        dual = dual + length[..., None] * dual_change
        left = left * (1 - length)
    return step


class Iterate(NamedTuple):
    """A position, the gradient there, and the plain step from it; or a change of all three."""

    position: Array
    gradient: Array
    step: Array


class Leap(NamedTuple):
    target: Array
    promise: Array  # the expected rise; zero for a series with no moves to learn from


class Secants:
    """The last few moves of each series, whose curvature speeds up Newton's steps as in L-BFGS.

    On a short series the average information is a rough Hessian, and plain steps converge only
    linearly. The moves are measured in the square roots of Q and R. There, the singular matrices
    are no boundary, and a leap cannot leave the semidefinite ones.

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
        gradient = 2 * space.product(here, _unrotated(point, point.score))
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
        history = [*self._history, (change, 1 / (slope - share * later))][-MOVES_KEPT:]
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


def _unrotated(point: Point, local: Array) -> Array:
    """Return in the basis of the parameters a vector that is given along the point's axes."""
    return (local[..., None, :] @ point.axes)[..., 0, :]


def _dot(x: Array, y: Array) -> Array:
    return matvec(x[..., None, :], y)

"""Follow the Perturbed Leader, offline: one pair at a time, from products and dot products alone.

Each pair starts as the leader of A + N, where N is a random rank-one matrix on the scale of ‖A‖
(Garber, Hazan and Ma 2015). N is annealed to zero during shifted power steps. Later steps choose
their own shift and carry momentum, which takes the square root of the number that plain ones need.
Pairs that were found stay projected out.
"""

import math
from collections.abc import Callable
from typing import Any

from anyeig._base.backend import Array
from anyeig._krylov.columns import dots, norms, project_out, unit, zeros
from anyeig._krylov.operators import Product
from anyeig._partial.pencil import Goal, Patience, Pencil, Ritz

_NORM_STEPS = 12  # bring ‖A x‖ within about a quarter of ‖A‖, from below
_SHIFT = 1.5  # times that estimate, so that the other end of the spectrum cannot lead
_ANNEALING = (1.0, 0.5, 0.25, 0.125)
_STEPS_TO_REFRESH = 50  # the recurrence for A x gathers rounding error
_GRACE_STEPS = 5000


def follow_leaders(pencil: Pencil, goal: Goal, v0: Array | None) -> Ritz:
    """Return the k wanted pairs, or the best there are when the products run out."""
    xp, like = pencil.xp, pencil.terms.like
    _estimate_norm(pencil)
    found = zeros(xp, pencil.n, 0, like)
    for j in range(goal.k):
        x = pencil.draw(1)
        is_warm = v0 is not None and j < v0.shape[1]
        if v0 is not None and is_warm:
            # The noise lets the iteration leave a start that is the wrong eigenvector.
            x = unit(xp, v0[:, j : j + 1]) + goal.tol**0.25 * x
        x = _next_leader(pencil, goal, found, _deflated(xp, x, found), is_warm)
        found = xp.concat([found, _deflated(xp, x, found)], axis=1)
        pencil.report((j + 1) / goal.k)
    image = pencil.a(found)
    values = dots(xp, found, image)
    return goal.measure(pencil, values, found, image - found * values)


def _next_leader(pencil: Pencil, goal: Goal, found: Array, x: Array, is_warm: bool) -> Array:
    """Return the most wanted eigenvector that is orthogonal to those found."""
    xp = pencil.xp

    def product(x: Array) -> Array:
        return project_out(xp, pencil.a(x), found)

    def limit(value: float) -> float:
        # Each residual leaks into those of later pairs, so the tolerance is shared out.
        allowed = goal.allowance(pencil, xp.full_like(xp.real(x[0, :]), value))
        share = max(1 / (2 * math.sqrt(goal.k)), min(4 * pencil.eps / goal.tol, 0.5))
        return min(float(allowed[0]) / 2, share * goal.tol * pencil.norm_a)

    def can_step() -> bool:
        return pencil.matvecs_left > goal.k + 3

    if not goal.by_magnitude:
        x = x if is_warm else _anneal(xp, product, pencil.norm_a, x, can_step)
        return _descend(xp, product, found, x, limit, can_step)

    def squared(x: Array) -> Array:
        return product(product(x)) / -pencil.norm_a

    def squared_limit(value: float) -> float:
        size = math.sqrt(abs(value) * pencil.norm_a)
        return math.inf if size <= limit(0.0) else limit(size) * size / pencil.norm_a

    x = x if is_warm else _anneal(xp, squared, pencil.norm_a, x, can_step)
    x = _descend(xp, squared, found, x, squared_limit, can_step)
    if not can_step():
        return x
    # An eigenvector of A² mixes those of A for λ and −λ. Keep the larger part.
    image = product(x)
    size = float(norms(xp, image)[0])
    return x if size <= limit(0.0) else x + image / math.copysign(size, _dot(xp, x, image))


def _anneal(
    xp: Any, product: Product, norm: float, direction: Array, can_step: Callable[[], bool]
) -> Array:
    """Take power steps on shift − A + N, while N = weight·‖A‖·v vᴴ fades."""
    x = direction
    for weight in _ANNEALING:
        if can_step():
            perturbation = weight * (x - project_out(xp, x, direction))
            x = unit(xp, norm * (_SHIFT * x + perturbation) - product(x))
    return x


def _descend(
    xp: Any,
    product: Product,
    found: Array,
    x: Array,
    limit: Callable[[float], float],
    can_step: Callable[[], bool],
) -> Array:
    """Minimise the Rayleigh quotient by conjugate gradients with an exact line search."""
    patience, step, target = Patience(_GRACE_STEPS), 0, math.inf
    heading = last_residual = None
    while can_step():
        if step % _STEPS_TO_REFRESH == 0:
            x = _deflated(xp, x, found)
            ax = product(x)
        value = _dot(xp, x, ax)
        residual = ax - value * x
        size = _dot(xp, residual, residual) ** 0.5
        if size <= target or step % _STEPS_TO_REFRESH == 0:
            target = limit(value)
        if size <= target or patience.is_spent(size, step):
            break
        downhill = residual / -size
        if heading is not None:
            momentum = 1 - _dot(xp, downhill, last_residual) / -size  # Polak and Ribière
            downhill = downhill + (max(momentum, 0.0) * size) * heading
        downhill = project_out(xp, project_out(xp, downhill, found), x)
        length = _dot(xp, downhill, downhill) ** 0.5
        if not length > 0:
            break
        p = downhill / length
        ap = product(p)
        # The lower eigenvector of the 2×2 problem in the plane of x and p.
        angle = math.atan2(-2 * _dot(xp, p, residual), _dot(xp, p, ap) - value) / 2
        cos, sin = math.cos(angle), math.sin(angle)
        heading, last_residual = (length / size) * (cos * p - sin * x), residual
        x, ax, step = cos * x + sin * p, cos * ax + sin * ap, step + 1
    return x


def _estimate_norm(pencil: Pencil) -> None:
    x = pencil.draw(1)
    for _ in range(int(min(_NORM_STEPS, max(pencil.matvecs_left / 4, 0)))):
        x = pencil.a(x)
        pencil.raise_norm(norms(pencil.xp, x)[0])
        x = unit(pencil.xp, x)


def _dot(xp: Any, x: Array, y: Array) -> float:
    return float(dots(xp, x, y)[0])


def _deflated(xp: Any, x: Array, found: Array) -> Array:
    # Twice, because once leaves the rounding error of what it removed.
    return unit(xp, project_out(xp, project_out(xp, x, found), found))

"""What the data can tell about each parameter: whether anything, and how precisely."""

from anyeig._base.backend import Array
from anyeig._base.matrix import diagonal, select
from anyeig.kalman._blocks import apply, outer
from anyeig.kalman._objective import Objective, Point

# An eigenvalue of the equilibrated information below this is rounding error.
FLAT = 1e-11
# A parameter takes part in a flat direction if it has this share of the squared length.
INVOLVED = 1e-8


def undetermined(objective: Objective, information: Array) -> Array:
    """Tell which parameters can change, along with others, without changing the likelihood.

    P is linear in the parameters, so these directions are the same everywhere. They are best
    read from the `information` at a point far from singular.
    """
    xp = objective.series.xp
    own = diagonal(xp, information)
    unit = (own + 1e-3 * xp.max(own, axis=-1, keepdims=True)) ** -0.5
    scaled = information * outer(unit)
    vectors: Array
    values, vectors = objective.series.backend.eigh(scaled, vectors=True)
    return apply(vectors**2, xp.astype(values < FLAT, values.dtype)) > INVOLVED


def standard_errors(objective: Objective, optimum: Point, undetermined: Array) -> Array:
    """Return the standard error of each entry of diag(Q, R): infinite if it is undetermined."""
    xp, space = objective.series.xp, objective.space
    information = objective.curvature(optimum)
    unit = diagonal(xp, information) ** -0.5
    axes = unit[..., None] * optimum.axes
    scaled = information * outer(unit)
    errors = xp.sqrt(xp.abs(xp.sum(axes * xp.linalg.solve(scaled, axes), axis=-2)))
    known = space.matrix(xp.astype(undetermined, errors.dtype)) == 0
    return select(xp, known, space.matrix(errors), xp.inf)

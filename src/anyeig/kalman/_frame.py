"""The coordinates of the state in which the smoother's equations are eliminated."""

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import diagonal, identity, may_hold

# States are nearly dependent if their correlation matrix has an eigenvalue below this.
DEPENDENT = 1e-4


def has_spread(backend: Backend, covariance: Array, share: Array, floor: Array) -> Array:
    """Tell where every combination of the variables keeps a `share` of their variance + `floor`."""
    xp, covariance = backend.xp, backend.detach(covariance)
    least = identity(xp, covariance) * (share * diagonal(xp, covariance) + floor)[..., None, :]
    return xp.all(xp.isfinite(backend.cholesky(covariance - least)), axis=(-2, -1))


def state_frame(backend: Backend, covariance: Array) -> Array:
    """Return orthogonal axes along which the states are far from dependent.

    Elimination is indifferent to a variance that is tiny along an axis, but loses the square of
    the condition number to one that is not. The given axes stay if they can, since the growth of
    a trend usually follows them.
    """
    xp = backend.xp
    unit = identity(xp, covariance)
    if covariance.shape[-1] == 1:
        return unit
    dependent = ~has_spread(backend, covariance, DEPENDENT, -1e-300)  # a zero variance passes
    if not may_hold(backend, dependent):
        return unit
    dependent = dependent & xp.all(xp.isfinite(covariance), axis=(-2, -1))
    dependent = dependent[..., None, None]
    axes = backend.eigh(xp.where(dependent, covariance, unit), vectors=True)[1]
    return xp.where(dependent, axes, unit)

"""The spread of the scores, and which of them are only rounding error."""

from anyeig._base.backend import Array
from anyeig._base.matrix import epsilon, select
from anyeig.online._moments import Moments
from anyeig.online._space import Space

# In eps. On data of low rank with up to a million rows, the worst errors were 102 and 5.
SUM_ERROR, SCATTER_ERROR = 256, 8


def deviations(space: Space, moments: Moments, variances: Array, axes: Array) -> Array:
    """Return the standard deviation along each row of `axes`, or 0 where rounding explains it.

    Each axis is judged by the columns that it mixes, so that their units do not matter.
    """
    xp, eps = space.xp, float(space.limits.eps)
    shares, found = xp.abs(axes), xp.sqrt(variances)
    spreads = xp.sqrt(variances @ shares**2)  # of the columns
    sizes = xp.sqrt(shares**2 @ (xp.abs(moments.mean) + spreads) ** 2)
    noise = epsilon(xp, space.like) * sizes + SUM_ERROR * eps * (sizes + found[0])
    if moments.is_exact:  # squares resolve half as many decades as a sketch
        noise = noise + (SCATTER_ERROR * eps) ** 0.5 * (shares @ spreads)
    return select(xp, found > noise, found)

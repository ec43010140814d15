"""The spread of the scores, and which of them are only rounding error."""

from anyeig._base.backend import Array
from anyeig._base.matrix import epsilon, select
from anyeig.online._space import Space

# A sum over many rows is rounded by up to about so many eps.
SUM_ERROR = 64


def deviations(space: Space, variances: Array, axes: Array, mean: Array) -> Array:
    """Return the standard deviation along each row of `axes`, or 0 where rounding explains it.

    Each axis is judged by the columns that it mixes, so that their units do not matter.
    """
    xp, eps = space.xp, SUM_ERROR * float(space.limits.eps)
    shares, offsets, found = xp.abs(axes), xp.abs(mean), xp.sqrt(variances)
    column_variances = variances @ shares**2
    from_input = epsilon(xp, space.like) * xp.sqrt(shares**2 @ (offsets**2 + column_variances))
    from_products = eps**0.5 * (shares @ xp.sqrt(column_variances))
    from_sums = eps * (shares @ offsets + found[0])
    return select(xp, found > from_input + from_products + from_sums, found)

"""The size of each row of a matrix, from its products with random columns."""

from typing import Any

from anyeig._base.backend import Array
from anyeig._base.matrix import epsilon, select
from anyeig._krylov.columns import safe_norms
from anyeig._krylov.operators import Product
from anyeig._krylov.pencil import Pencil

# With these, the estimate for a row is within about a fifth of its norm.
_COLUMNS = 16
# Each pass halves the decades by which the rows are out of balance.
_MOST_PASSES = 10


def even_spread(eps: float) -> float:
    """Return the ratio between rows up to which ‖A‖ may stand for the size of each."""
    return eps**-0.25


def row_norms(xp: Any, x: Array) -> Array:
    """Return the norms of the rows as a column. A row of zeros counts as the least other."""
    sizes = safe_norms(xp, xp.matrix_transpose(x))[..., None]
    least = xp.min(select(xp, sizes > 0, sizes, xp.inf), axis=-2, keepdims=True)
    return xp.where(sizes > 0, sizes, select(xp, xp.isfinite(least), least, 1.0))


def is_uneven(xp: Any, sizes: Array, eps: float | None = None) -> Array:
    """Tell for each column of row sizes whether they differ too much for one norm to serve."""
    largest, least = xp.max(sizes, axis=(-2, -1)), xp.min(sizes, axis=(-2, -1))
    return largest / even_spread(eps or epsilon(xp, sizes)) > least


def probed_sizes(pencil: Pencil, product: Product) -> tuple[Array, Array]:
    """Return the norms of the rows of a matrix, and the probe that estimated them."""
    probe = pencil.draw(_COLUMNS)
    probe = probe / row_norms(pencil.xp, probe)  # so that a dominant entry is read exactly
    return row_norms(pencil.xp, product(probe)), probe


def balanced_sizes(pencil: Pencil, product: Product) -> Array:
    """Return a column w such that A/√(w wᵀ) has rows of about unit norm (Ruiz's iteration).

    Unlike the norms of the rows, w follows a change of units as the diagonal does.
    """
    xp, (first, probe) = pencil.xp, probed_sizes(pencil, product)
    sizes = first
    for _ in range(_MOST_PASSES if is_uneven(xp, first) else 0):
        root, last = xp.sqrt(sizes), sizes
        # A pattern such as a star has no balance, and its hub would grow without end.
        sizes = xp.minimum(first, root * row_norms(xp, product(probe / root)))
        if xp.all(sizes > last / 2):
            break
    return sizes

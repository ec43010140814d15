"""Rayleigh-Ritz that keeps small values beside huge ones.

One solve settles only the values near its spectral radius. The smaller pairs are freed of those to
first order and solved again among themselves, from fresh products, level by level.
"""

from anyeig._base.backend import Array
from anyeig._base.matrix import pairs, select
from anyeig._krylov.columns import inner
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.subspace import small_eigh

# A solve is as good as can be for a vector that sees entries within this factor of its radius.
_SLACK = 30
# Each round leaves eps of what the large pairs had leaked into the small ones.
_ROUNDS = 2


def ritz_by_levels(pencil: Pencil, x: Array) -> tuple[Array, Array]:
    """Return the ascending Ritz pairs in the span of B-orthonormal columns."""
    xp, settled, settled_values = pencil.xp, x[:, :0], pencil.xp.real(x[0, :0])
    while True:
        values, rotation = small_eigh(pencil.backend, inner(xp, x, pencil.a(x)))
        x, radius = x @ rotation, xp.max(xp.abs(values))
        is_small = xp.abs(values) < pencil.eps**0.2 * radius
        is_over = not xp.any(is_small & (pencil.seen(x) < radius / _SLACK))
        first = 0 if is_over else int(xp.argmax(xp.astype(is_small, xp.int8)))
        last = 0 if is_over else first + int(xp.count_nonzero(is_small))
        settled = xp.concat([settled, x[:, :first], x[:, last:]], axis=1)
        settled_values = xp.concat([settled_values, values[:first], values[last:]])
        if is_over:
            order = xp.argsort(settled_values, stable=True)
            return xp.take(settled_values, order), xp.take(settled, order, axis=1)

        x, values = x[:, first:last], values[first:last]
        large, small = pairs(settled_values)[0], pairs(values)[1]
        gaps = select(xp, xp.abs(large) > 2 * xp.abs(small), large - small, xp.inf)
        for _ in range(_ROUNDS):
            x = x - settled @ (inner(xp, settled, pencil.residuals(values, x)) / gaps)

"""Block Davidson: the Krylov method that takes b, a preconditioner and a warm start.

The basis grows by the residuals of its Ritz pairs, which without the first two is block Lanczos. A
restart keeps the best Ritz vectors and those of the step before (Stathopoulos and Saad 1998).
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import adjoint, to_basis
from anyeig._krylov.bases import bordered, orthonormalize, small_eigh
from anyeig._krylov.columns import inner, unit, zeros
from anyeig._partial.pencil import Goal, Pencil, Ritz

# The size of the basis before and after a restart, in blocks. On Laplacians and random matrices
# twice as much saves under a tenth of the products.
_DEPTH, _KEPT = 7, 2
# Each restart adds rounding error to the stored products; after this many they are recomputed.
_RESTARTS_TO_REFRESH = 12


class _Basis(NamedTuple):
    """Columns with their products."""

    x: Array
    ax: Array
    bx: Array | None = None

    def times(self, coefficients: Array) -> "_Basis":
        return _Basis(*(None if part is None else part @ coefficients for part in self))

    def joined(self, xp: Any, other: "_Basis") -> "_Basis":
        both = zip(self, other, strict=True)
        return _Basis(*(None if x is None else xp.concat([x, y], axis=1) for x, y in both))


def _with_products(pencil: Pencil, x: Array) -> _Basis:
    return _Basis(x, pencil.a(x), None if pencil.b is None else pencil.b(x))


def davidson_steps(pencil: Pencil, goal: Goal, start: Array) -> Iterator[Ritz]:
    """Yield ever better Ritz pairs, as many as the orthonormal block `start` has columns."""
    backend, xp, m = pencil.backend, pencil.xp, start.shape[1]
    basis = _with_products(pencil, start)
    projected, previous, restarts = adjoint(xp, start) @ basis.ax, None, itertools.count(1)
    while True:
        values, rotation = goal.ranked(pencil, *small_eigh(backend, projected))
        values, (x, ax, bx) = values[:m], basis.times(rotation[:, :m])
        ritz = goal.measure(pencil, values, x, ax - (x if bx is None else bx) * values, bx)
        yield ritz

        current, size = rotation[:, :m], basis.x.shape[1]
        if previous is not None and size + m > _DEPTH * m:
            kept = rotation[:, : _KEPT * m]
            previous = xp.concat([previous, zeros(xp, size - previous.shape[0], m, previous)])
            momentum = orthonormalize(backend, previous, pencil.eps, kept)
            kept = xp.concat([kept, momentum], axis=1)
            basis, projected = basis.times(kept), to_basis(xp, kept, projected)
            current = adjoint(xp, kept) @ current
            if next(restarts) % _RESTARTS_TO_REFRESH == 0 and pencil.matvecs_left > _DEPTH * m:
                basis = _with_products(pencil, pencil.polished(basis.x))
                projected = adjoint(xp, basis.x) @ basis.ax
        previous = current

        directions = _directions(pencil, ritz, basis)
        if directions.shape[1] == 0:
            return
        added = _with_products(pencil, directions)
        basis = basis.joined(xp, added)
        projected = bordered(xp, projected, inner(xp, basis.x, added.ax))


def _directions(pencil: Pencil, ritz: Ritz, basis: _Basis) -> Array:
    """Return orthonormal columns that extend the basis along the unconverged residuals."""
    xp, active = pencil.xp, ritz.unconverged(pencil.xp)
    count = min(pencil.n - basis.x.shape[1], active.shape[0])
    if count == 0:
        return basis.x[:, :0]
    x = xp.take(ritz.residuals, active[:count], axis=1)
    if pencil.preconditioner is not None:
        x = unit(xp, pencil.preconditioner(x))
    return orthonormalize(pencil.backend, x, pencil.eps, basis.x, pencil.b, basis.bx)

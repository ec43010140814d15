"""A restarted block Krylov method, in Davidson's form so that it takes b and a preconditioner.

The basis grows by the residuals of its Ritz pairs, which without either is block Lanczos. A
restart keeps the best Ritz vectors and those of the step before (Stathopoulos and Saad 1998).
"""

import itertools
from collections.abc import Iterator
from typing import Any

from array_api_compat import device

from anyeig._backend import Array
from anyeig._matrix import adjoint, indices, to_basis
from anyeig._partial.columns import nonzero, safe_norms
from anyeig._partial.goal import Goal, Ritz
from anyeig._partial.pencil import Pencil
from anyeig._partial.subspace import Basis, orthonormalize, small_eigh, with_products

# The size of the basis before and after a restart, in blocks. On Laplacians and random matrices
# twice as much saves under a tenth of the products.
_DEPTH, _KEPT = 7, 2
# Each restart adds rounding error to the stored products; after this many they are recomputed.
_RESTARTS_TO_REFRESH = 12


def krylov_steps(pencil: Pencil, goal: Goal, start: Basis) -> Iterator[Ritz]:
    """Yield ever better Ritz pairs, as many as the orthonormal block `start` has columns."""
    backend, xp, m = pencil.backend, pencil.xp, start.x.shape[1]
    basis, projected = start, adjoint(xp, start.x) @ start.ax
    previous, restarts = None, itertools.count(1)
    while True:
        values, rotation = small_eigh(backend, projected)
        if pencil.b is None:
            pencil.raise_norm(xp.max(xp.abs(values)))
            pencil.highest = max(pencil.highest, float(values[-1]))
        if goal.by_magnitude:
            order = _by_magnitude(xp, values, goal.k)
            values, rotation = xp.take(values, order), xp.take(rotation, order, axis=1)
        ritz = goal.assess(pencil, values[:m], *basis.times(rotation[:, :m]))
        yield ritz

        current, size = rotation[:, :m], basis.x.shape[1]
        if previous is not None and size + m > _DEPTH * m:
            kept = rotation[:, : _KEPT * m]
            momentum = orthonormalize(backend, _padded(xp, previous, size), pencil.eps, kept)
            kept = xp.concat([kept, momentum], axis=1)
            basis, projected = basis.times(kept), to_basis(xp, kept, projected)
            current = adjoint(xp, kept) @ current
            if next(restarts) % _RESTARTS_TO_REFRESH == 0 and pencil.matvecs_left > _DEPTH * m:
                basis = with_products(pencil, _polished(pencil, basis.x))
                projected = adjoint(xp, basis.x) @ basis.ax
        previous = current

        directions = _directions(pencil, ritz, basis)
        if directions.shape[1] == 0:
            return
        added = with_products(pencil, directions)
        basis = basis.joined(xp, added)
        border = adjoint(xp, basis.x) @ added.ax
        bottom = adjoint(xp, border[: projected.shape[0], :])
        projected = xp.concat([xp.concat([projected, bottom], axis=0), border], axis=1)


def _directions(pencil: Pencil, ritz: Ritz, basis: Basis) -> Array:
    """Return orthonormal columns that extend the basis along the unconverged residuals."""
    xp, room = pencil.xp, pencil.n - basis.x.shape[1]
    count = min(room, int(xp.count_nonzero(ritz.excess > 1)))
    if count == 0:
        return basis.x[:, :0]
    unconverged = xp.argsort(xp.astype(ritz.excess <= 1, xp.int8), stable=True)[:count]
    x = xp.take(ritz.residuals, unconverged, axis=1)
    if pencil.preconditioner is not None:
        x = pencil.preconditioner(x)
        x = x / nonzero(xp, safe_norms(xp, x))
    return orthonormalize(pencil.backend, x, pencil.eps, basis.x, pencil.b, basis.bx)


def _by_magnitude(xp: Any, values: Array, k: int) -> Array:
    """Order ascending values: the k largest in magnitude, then the two ends in turn.

    Both ends must stay in the search, because the one that lags may hold the larger values.
    """
    size, place = values.shape[0], indices(xp, values)
    largest = xp.argsort(-xp.abs(values), stable=True)[:k]
    low = int(xp.count_nonzero(xp.take(values, largest) < 0))
    high = size - (k - low)
    if high == low:
        return largest
    rest = xp.minimum(2 * (place[low:high] - low), 2 * (high - place[low:high]) - 1)
    return xp.concat([largest, low + xp.argsort(rest)])


def _padded(xp: Any, coefficients: Array, size: int) -> Array:
    shape = (size - coefficients.shape[0], coefficients.shape[1])
    zeros = xp.zeros(shape, dtype=coefficients.dtype, device=device(coefficients))
    return xp.concat([coefficients, zeros], axis=0)


def _polished(pencil: Pencil, x: Array) -> Array:
    """Restore orthonormality by a Newton step, which leaves each column where it is."""
    return 1.5 * x - x @ (adjoint(pencil.xp, x) @ pencil.times_b(x) / 2)

"""A sum of Hermitian matrices, each kept in the cheapest form that it came in."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from anyeig._base.backend import Array, products
from anyeig._base.errors import Cause
from anyeig._base.inputs import as_operands
from anyeig._base.matrix import adjoint, total
from anyeig._krylov.columns import inner
from anyeig._krylov.operators import Coordinates
from anyeig._krylov.terms import Terms, is_asymmetric
from anyeig.online._space import Space


class RunningSum(NamedTuple):
    """dense + sparse + vectors·vectorsᴴ. A part that is None costs nothing."""

    stored: Terms
    vectors: Array | None  # in columns

    @staticmethod
    def of(
        space: Space, n: int, dense: Array = None, sparse: Any = None, vectors: Array = None
    ) -> "RunningSum":
        """Build a sum from its `parts`."""
        sparse = sparse and Coordinates(*sparse)
        return RunningSum(Terms(space.backend, n, space.zeros(), dense, sparse), vectors)

    def parts(self) -> dict[str, Any]:
        """Return the parts as arrays and tuples, which any release can unpickle."""
        dense, sparse = self.stored.dense, self.stored.sparse
        return {"dense": dense, "sparse": sparse and tuple(sparse), "vectors": self.vectors}

    def multiply(self, x: Array) -> Array:
        """Return the product with a block of columns."""
        xp, image = self.stored.backend.xp, self.stored.product(x)
        return image if self.vectors is None else image + self.vectors @ inner(xp, self.vectors, x)

    def plus(self, space: Space, other: "RunningSum") -> "RunningSum":
        xp, stored, n = space.xp, self.stored.plus(other.stored), self.stored.n
        columns = [part for part in (self.vectors, other.vectors) if part is not None]
        count = sum(part.shape[1] for part in columns)
        # With n/2 vectors, a product through them costs as much as one with their sum.
        is_summed = 2 * count >= n
        request = f"a sum of {count:,} vectors of length {n:,}"
        remedy = "Use a shorter stream, or StreamingPCA."
        space.check_room(n * (count + n * is_summed), request, remedy)
        vectors = xp.concat(columns, axis=1) if columns else None
        if vectors is not None and is_summed:
            dense = total(stored.dense, vectors @ adjoint(xp, vectors))
            return RunningSum(replace(stored, dense=dense), None)
        return RunningSum(stored, vectors)


def as_term(space: Space, a: Array, n: int, scale: float) -> RunningSum:
    """Return the Hermitian part of a/scale, in memory of its own."""
    sparse = products().recognise(a)
    is_sparse = isinstance(sparse, Coordinates)
    entries = sparse.values if is_sparse else a
    x = space.backend.detach(space.accept("a_t", entries))
    shape, allowed = (sparse.shape, [(n, n)]) if is_sparse else (tuple(x.shape), [(n, n), (n,)])
    if shape not in allowed:
        raise ValueError(f"a_t must have shape {' or '.join(map(str, allowed))}; got {shape}")
    is_vector = x.ndim == 1 and not is_sparse
    x = x / (math.sqrt(scale) if is_vector else scale)
    space.checked_squared_norm("a_t", x)
    if is_vector:
        return RunningSum.of(space, n, vectors=x[:, None])
    dense, sparse = (None, sparse._replace(values=x)) if is_sparse else (x, None)
    stored = Terms(space.backend, n, space.zeros(), dense, sparse)
    if is_asymmetric(stored, as_operands(a_t=entries).input_eps):
        message = "is not symmetric (not Hermitian). Fill both triangles, or pass (A + Aᴴ)/2."
        raise Cause.NOT_HERMITIAN.error("a_t", message=message)
    return RunningSum(stored.symmetrized(), None)

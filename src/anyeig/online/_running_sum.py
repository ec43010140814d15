"""A sum of Hermitian matrices, each kept in the cheapest form that it came in."""

from dataclasses import replace
from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import adjoint, total
from anyeig._krylov.columns import inner
from anyeig._krylov.operators import Coordinates
from anyeig._krylov.terms import Terms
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
        if self.vectors is None:
            return self.stored.product(x)
        return self.stored.product(x) + self.vectors @ inner(
            self.stored.backend.xp, self.vectors, x
        )

    def plus(self, space: Space, other: "RunningSum") -> "RunningSum":
        xp, stored, n = space.xp, self.stored.plus(other.stored), self.stored.n
        columns = [part for part in (self.vectors, other.vectors) if part is not None]
        count = sum(part.shape[1] for part in columns)
        # With n/2 vectors, a product through them costs as much as one with their sum.
        is_summed = 2 * count >= n
        request = f"a sum of {count:,} vectors of length {n:,}"
        space.check_room(
            n * (count + n * is_summed), request, "Use a shorter stream, or StreamingPCA."
        )
        vectors = xp.concat(columns, axis=1) if columns else None
        if vectors is not None and is_summed:
            dense = total(stored.dense, vectors @ adjoint(xp, vectors))
            return RunningSum(replace(stored, dense=dense), None)
        return RunningSum(stored, vectors)

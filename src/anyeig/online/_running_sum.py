"""A sum of Hermitian matrices, each kept in the cheapest form that it came in."""

from typing import NamedTuple

from anyeig._backend import Array
from anyeig._matrix import adjoint, total
from anyeig.online._space import Space


class RunningSum(NamedTuple):
    """dense + sparse + vectors·vectorsᴴ. A part that is None costs nothing."""

    dense: Array | None = None
    sparse: Array | None = None
    vectors: Array | None = None  # in columns

    def multiply(self, space: Space, x: Array) -> Array:
        """Return the product with a block of columns."""
        terms = [matrix @ x for matrix in (self.dense, self.sparse) if matrix is not None]
        if self.vectors is not None:
            terms.append(self.vectors @ adjoint(space.xp, adjoint(space.xp, x) @ self.vectors))
        return total(*terms) if terms else space.zeros(*x.shape)

    def plus(self, space: Space, other: "RunningSum") -> "RunningSum":
        xp = space.xp
        dense = total(self.dense, other.dense)
        columns = [part for part in (self.vectors, other.vectors) if part is not None]
        vectors = xp.concat(columns, axis=1) if columns else None
        # With n/2 vectors, a product through them costs as much as one with their sum.
        if vectors is not None and 2 * vectors.shape[1] >= vectors.shape[0]:
            dense, vectors = total(dense, vectors @ adjoint(xp, vectors)), None
        return RunningSum(dense, total(self.sparse, other.sparse), vectors)

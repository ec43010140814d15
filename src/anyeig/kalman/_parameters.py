"""Q and R as one block diagonal matrix, and that matrix as a vector of free parameters."""

import math
from collections.abc import Callable
from typing import Any

from anyeig._base.backend import Array, Backend, device
from anyeig._base.errors import check_room
from anyeig._base.matrix import identity, recompose
from anyeig.kalman._blocks import block_diagonal, flatten

# A fit holds at least this many float64 arrays as large as the basis.
COPIES = 4


class Parameters:
    """An orthonormal basis of the matrices diag(Q, R) that a structure allows.

    The diagonal entries come first.
    """

    def __init__(self, backend: Backend, like: Array, sizes: tuple[int, int], full: bool) -> None:
        self.backend, self.n_noises = backend, sizes[0]
        self.xp: Any = backend.xp
        self.order = order = sum(sizes)
        entries = [(i, i) for i in range(order)]
        if full:
            blocks = (range(sizes[0]), range(sizes[0], order))
            entries += [(i, j) for block in blocks for i in block for j in block if j < i]
        self.count = len(entries)
        check_room(
            backend,
            like,
            8 * COPIES * self.count * order**2,
            f"fitting {self.count:,} parameters",
            'Fit fewer, with structure="diagonal" or g.',
        )
        rows = [[0.0] * order**2 for _ in entries]
        for row, (i, j) in zip(rows, entries, strict=True):
            row[i * order + j] = row[j * order + i] = 1.0 if i == j else math.sqrt(0.5)
        self._rows = self.xp.asarray(rows, dtype=like.dtype, device=device(like))
        self.basis = self.xp.reshape(self._rows, (self.count, order, order))
        self.identity = self.vector(identity(self.xp, self.basis))

    def matrix(self, vector: Array) -> Array:
        return self.xp.reshape(vector @ self._rows, (*vector.shape[:-1], self.order, self.order))

    def vector(self, matrix: Array) -> Array:
        return flatten(self.xp, matrix) @ self._rows.mT

    def split(self, matrix: Array) -> tuple[Array, Array]:
        """Return the blocks Q and R."""
        m = self.n_noises
        return matrix[..., :m, :m], matrix[..., m:, m:]

    def congruence(self, left: Array, right: Array) -> Array:
        """Return the matrix of the map X ↦ left X right, whose row i is the image of basis i."""
        return self.vector(left[..., None, :, :] @ self.basis @ right[..., None, :, :])

    def eigh(self, vector: Array) -> tuple[Array, Array]:
        """Return the eigenpairs of Q, then those of R."""
        xp = self.xp
        if self.count == self.order:
            return vector, identity(xp, vector) + xp.zeros_like(vector)[..., None]
        q, r = (self.backend.eigh(x, vectors=True) for x in self.split(self.matrix(vector)))
        return xp.concat([q[0], r[0]], axis=-1), block_diagonal(xp, q[1], r[1])

    def principal_axes(self, vectors: Array) -> Array:
        """Return the rotation of the basis whose first `order` rows are those eigenspaces."""
        return vectors if self.count == self.order else self.congruence(vectors, vectors.mT)

    def trace_form(self, left: Array, right: Array) -> Array:
        """Return Re tr(left Eᵢ right Eⱼ) for the basis E, summed over the third axis from last."""
        xp, order = self.xp, self.order
        if self.count == self.order:
            return xp.real(xp.sum(left * right.mT, axis=-3))
        products = xp.real(flatten(xp, left).mT @ flatten(xp, right.mT))
        batch = products.shape[:-2]
        products = xp.moveaxis(xp.reshape(products, (*batch, *[order] * 4)), -3, -2)
        return self._rows @ xp.reshape(products, (*batch, order**2, order**2)) @ self._rows.mT

    def function(self, vector: Array, f: Callable[[Array], Array]) -> Array:
        """Apply `f` to the eigenvalues."""
        if self.count == self.order:
            return f(vector)
        values, vectors = self.backend.eigh(self.matrix(vector), vectors=True)
        return self.vector(recompose(self.xp, vectors, f(values)))

    def product(self, x: Array, y: Array) -> Array:
        """Return (X Y + Y X) / 2."""
        if self.count == self.order:
            return x * y
        return self.vector(self.matrix(x) @ self.matrix(y))

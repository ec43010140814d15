"""The free parameters of Q and R: an orthonormal basis of the matrices that they may take."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from anyeig._base.backend import Array, Backend, device
from anyeig._base.errors import check_room
from anyeig._base.matrix import diagonal, identity, recompose
from anyeig._filter.algebra import block_diagonal, flatten, gram, transposed

Structure: TypeAlias = Literal["full", "diagonal", "scalar"]

# A fit holds at least this many float64 arrays as large as the basis.
BASIS_COPIES = 4


class Parameters:
    """A basis of the matrices diag(Q, R) that two structures allow. Diagonal entries come first.

    A scalar Q or R is a block of order one here, and one whose structure is None is left out.
    """

    def __init__(
        self,
        backend: Backend,
        like: Array,
        sizes: tuple[int, int],
        structures: tuple[Structure | None, Structure | None],
    ) -> None:
        self.backend, self.xp, self.structures = backend, backend.xp, structures
        m, p = (
            {None: 0, "scalar": 1}.get(x, size) for x, size in zip(structures, sizes, strict=True)
        )
        self.n_noises, self.order = m, m + p
        order, entries = m + p, [(i, i) for i in range(m + p)]
        for block, structure in zip((range(m), range(m, order)), structures, strict=True):
            if structure == "full":
                entries += [(i, j) for i in block for j in block if j < i]
        self.count = len(entries)
        self.is_diagonal = self.count == order
        check_room(
            backend,
            like,
            8 * BASIS_COPIES * self.count * order**2,
            f"fitting {self.count:,} parameters",
            'Fit fewer, with structure="diagonal" or g.',
        )
        rows = [[0.0] * order**2 for _ in entries]
        for row, (i, j) in zip(rows, entries, strict=True):
            row[i * order + j] = row[j * order + i] = 1.0 if i == j else math.sqrt(0.5)
        self._rows = self.xp.asarray(rows, dtype=like.dtype, device=device(like))
        self._columns = transposed(self.xp, self._rows)
        self.basis = self.xp.reshape(self._rows, (self.count, order, order))
        self.identity = self.vector(identity(self.xp, self.basis))

    def matrix(self, vector: Array) -> Array:
        return self.xp.reshape(vector @ self._rows, (*vector.shape[:-1], self.order, self.order))

    def vector(self, matrix: Array) -> Array:
        return flatten(self.xp, matrix) @ self._columns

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
        if self.is_diagonal:
            return vector, identity(xp, vector) + xp.zeros_like(vector)[..., None]
        pairs = [
            self.backend.eigh(x, vectors=True)
            if structure == "full"
            else (diagonal(xp, x), identity(xp, x) + xp.zeros_like(x))
            for x, structure in zip(self.split(self.matrix(vector)), self.structures, strict=True)
            if structure is not None
        ]
        values, vectors = zip(*pairs, strict=True)
        return xp.concat(values, axis=-1), block_diagonal(xp, *vectors) if vectors[1:] else vectors[
            0
        ]

    def principal_axes(self, vectors: Array) -> Array:
        """Return the rotation of the basis whose first `order` rows are those eigenspaces."""
        if self.is_diagonal:
            return vectors
        return self.congruence(vectors, transposed(self.xp, vectors))

    def trace_form(self, left: Array, right: Array) -> Array:
        """Return Re tr(left Eᵢ right Eⱼ) for the basis E, summed over the third axis from last."""
        xp, order, right = self.xp, self.order, transposed(self.xp, right)
        if self.is_diagonal:
            return xp.real(xp.sum(left * right, axis=-3))
        products = xp.real(gram(xp, flatten(xp, left), flatten(xp, right)))
        batch = products.shape[:-2]
        products = xp.moveaxis(xp.reshape(products, (*batch, *[order] * 4)), -3, -2)
        return self._rows @ xp.reshape(products, (*batch, order**2, order**2)) @ self._columns

    def function(self, vector: Array, f: Callable[[Array], Array]) -> Array:
        """Apply `f` to the eigenvalues."""
        if self.is_diagonal:
            return f(vector)
        values, vectors = self.backend.eigh(self.matrix(vector), vectors=True)
        return self.vector(recompose(self.xp, vectors, f(values)))

    def product(self, x: Array, y: Array) -> Array:
        """Return (X Y + Y X) / 2."""
        if self.is_diagonal:
            return x * y
        return self.vector(self.matrix(x) @ self.matrix(y))

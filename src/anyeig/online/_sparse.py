"""A rectangular sparse matrix of any library."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from anyeig._base.backend import Array, Backend, Shape, device, products
from anyeig._base.matrix import adjoint, conj
from anyeig._krylov.operators import Coordinates, Product

# Where a sparse matrix is made dense, that is done so many entries at a time: 8 MB of float64.
PIECE_ENTRIES = 2**20
# Above this share of stored entries, BLAS on dense pieces beats a product of two sparse matrices.
# Timed on random matrices of 100 to 20,000 columns.
MAX_GRAM_DENSITY = 0.025


@dataclass(frozen=True, eq=False)
class Sparse:
    """A matrix S with at most one entry at each place."""

    backend: Backend
    entries: Coordinates

    @staticmethod
    def merged(backend: Backend, entries: Coordinates) -> "Sparse":
        """Add up the entries at each place, and order them by rows, in memory of their own."""
        return Sparse(backend, products().merged(backend, entries))

    @staticmethod
    def of_dense(backend: Backend, x: Array) -> "Sparse":
        is_stored = x != 0
        rows, columns = backend.xp.nonzero(is_stored)
        return Sparse(backend, Coordinates(rows, columns, x[is_stored], tuple(x.shape)))

    @property
    def shape(self) -> Shape:
        return self.entries.shape

    @property
    def values(self) -> Array:
        return self.entries.values

    def with_values(self, values: Array) -> "Sparse":
        return Sparse(self.backend, self.entries._replace(values=values))

    def adjoint(self) -> "Sparse":
        entries = self.entries.adjoint(self.backend.xp)
        return Sparse(self.backend, entries._replace(shape=self.shape[::-1]))

    def to_dense(self) -> Array:
        return products().to_dense(self.backend, self.entries)

    def dense_pieces(self, least_height: int) -> Iterator[Array]:
        """Yield the rows, a few at a time."""
        xp, (count, n) = self.backend.xp, self.shape
        rows, columns, values, _ = Sparse.merged(self.backend, self.entries).entries
        height = max(least_height, PIECE_ENTRIES // n)
        for top in range(0, count, height):
            bottom = min(top + height, count)
            limits = xp.asarray([top, bottom], dtype=rows.dtype, device=device(rows))
            part = slice(*map(int, xp.searchsorted(rows, limits)))
            piece = Coordinates(rows[part] - top, columns[part], values[part], (bottom - top, n))
            yield products().to_dense(self.backend, piece)

    @functools.cached_property
    def times(self) -> Product:
        """The function x → S x."""
        return products().rectangular_product(self.backend, self.entries)

    def column_sums(self, weights: Array) -> Array:
        """Return weights @ S, for real weights."""
        return conj(self.backend.xp, self.adjoint().times(weights[:, None])[:, 0])

    def gram(self) -> Array:
        """Return S Sᴴ, dense."""
        if self.values.shape[0] <= MAX_GRAM_DENSITY * math.prod(self.shape):
            return products().gram(self.backend, self.entries)
        terms = (adjoint(self.backend.xp, x) @ x for x in self.adjoint().dense_pieces(1))
        return functools.reduce(operator.add, terms)

    def scaled(self, scales: Array) -> "Sparse":
        """Multiply each row by a number."""
        return self.with_values(self.values * self.backend.xp.take(scales, self.entries.rows))

    def minus(self, row: Array) -> "Sparse":
        """Subtract a row, most of which is zero, from each."""
        xp = self.backend.xp
        (columns,) = xp.nonzero(row != 0)
        block = xp.broadcast_to(-xp.take(row, columns), (self.shape[0], columns.shape[0]))
        added = Sparse.of_dense(self.backend, block).entries
        added = added._replace(columns=xp.take(columns, added.columns))
        return Sparse.merged(self.backend, self.entries.plus(xp, added))

    def under_zeros(self, count: int) -> "Sparse":
        """Put empty rows on top."""
        rows, columns, values, (height, n) = self.entries
        return Sparse(self.backend, Coordinates(rows + count, columns, values, (count + height, n)))

    @staticmethod
    def stacked(parts: list["Sparse"]) -> "Sparse":
        """Put matrices under one another."""
        backend, moved, height = parts[0].backend, [], 0
        for part in parts:
            moved.append(part.under_zeros(height).entries)
            height += part.shape[0]
        rows, columns, values = (backend.xp.concat([x[i] for x in moved]) for i in range(3))
        return Sparse(backend, Coordinates(rows, columns, values, moved[-1].shape))

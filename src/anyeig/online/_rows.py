"""Batches of rows, dense or sparse, and the matrices that centring makes of them."""

from typing import Any, NamedTuple, TypeAlias

from anyeig._base.backend import Array, Backend, Shape, device
from anyeig._base.matrix import adjoint, conj, real, select
from anyeig.online._sparse import Sparse

# A column is centred entry by entry if that shrinks its squares by more than this, since a
# correction of low rank would cancel as much. Most of such a column is stored anyway.
MAX_CANCELLATION = 16
# Longer sums are split or corrected. In one run, a million equal terms lost 10⁴ eps, which gave a
# constant column a variance.
SUM_LENGTH = 1024


class NeedsEntriesError(Exception):
    """Products with a sparse matrix cannot resolve what is asked."""


class Dense(NamedTuple):
    """A matrix M that is stored as it is."""

    xp: Any
    entries: Array

    @property
    def shape(self) -> Shape:
        return self.entries.shape

    def adjoint(self) -> "Dense":
        return Dense(self.xp, adjoint(self.xp, self.entries))

    def times(self, x: Array) -> Array:
        return self.entries @ x

    def mixed(self, mixtures: Array) -> Array:
        """Return mixturesᴴ M."""
        return adjoint(self.xp, mixtures) @ self.entries

    def gram(self) -> Array:
        """Return M Mᴴ."""
        return self.entries @ adjoint(self.xp, self.entries)

    def under(self, rows: Array) -> "Dense":
        return Dense(self.xp, self.xp.concat([rows, self.entries]))

    def singular_pairs(self) -> tuple[Array, Array]:
        """Return the singular values, and the left vectors."""
        vectors, lengths, _ = self.xp.linalg.svd(self.entries, full_matrices=False)
        return lengths, vectors


class Corrected(NamedTuple):
    """M = sparse + left·right, with the methods of `Dense`. The correction has a low rank."""

    xp: Any
    sparse: Sparse
    left: Array
    right: Array

    @property
    def shape(self) -> Shape:
        return self.sparse.shape

    def adjoint(self) -> "Corrected":
        xp = self.xp
        return Corrected(xp, self.sparse.adjoint(), adjoint(xp, self.right), adjoint(xp, self.left))

    def times(self, x: Array) -> Array:
        return self.sparse.times(x) + self.left @ (self.right @ x)

    def mixed(self, mixtures: Array) -> Array:
        return adjoint(self.xp, self.adjoint().times(mixtures))

    def gram(self) -> Array:
        xp, left, right = self.xp, self.left, adjoint(self.xp, self.right)
        half = self.sparse.times(right) + left @ (self.right @ right) / 2
        rest = xp.concat([half, left], axis=1) @ adjoint(xp, xp.concat([left, half], axis=1))
        return self.sparse.gram() + rest

    def under(self, rows: Array) -> "Corrected":
        xp, count, (height, rank) = self.xp, rows.shape[0], self.left.shape
        picks = xp.eye(count + height, count, dtype=rows.dtype, device=device(rows))
        zeros = xp.zeros((count, rank), dtype=rows.dtype, device=device(rows))
        left = xp.concat([picks, xp.concat([zeros, self.left])], axis=1)
        return Corrected(xp, self.sparse.under_zeros(count), left, xp.concat([rows, self.right]))

    def singular_pairs(self) -> tuple[Array, Array]:
        raise NeedsEntriesError


Batch: TypeAlias = Array | Sparse
Matrix: TypeAlias = Dense | Corrected


def stored(rows: Batch) -> Array:
    return rows.values if isinstance(rows, Sparse) else rows


def mean_row(xp: Any, rows: Batch, shares: Array) -> Array:
    """Return the mean of the rows, with weights that add up to 1."""
    runs = rows.shape[0] // SUM_LENGTH
    if isinstance(rows, Sparse):
        mean = rows.column_sums(shares)
        return mean if runs < 2 else mean + centred(xp, rows, mean)[0].mixed(shares[:, None])[0, :]
    if runs < 2:
        return shares @ rows
    end = runs * SUM_LENGTH
    left = xp.reshape(shares[:end], (runs, 1, SUM_LENGTH))
    sums = left @ xp.reshape(rows[:end, :], (runs, SUM_LENGTH, rows.shape[1]))
    return xp.sum(sums, axis=(0, 1)) + shares[end:] @ rows[end:, :]


def centred(xp: Any, rows: Batch, centre: Array, roots: Array = None) -> tuple[Matrix, Array]:
    """Return the rows less `centre`, each times the root of its weight if given.

    Also return a dense array with the same sum of squares.
    """
    if not isinstance(rows, Sparse):
        moved = rows - centre if roots is None else (rows - centre) * roots[:, None]
        return Dense(xp, moved), moved
    ones = xp.ones(rows.shape[0], dtype=centre.dtype, device=device(centre))
    scaled, left = (rows, ones) if roots is None else (rows.scaled(roots), roots)
    raw = real(xp, scaled.with_values(conj(xp, scaled.values) * scaled.values).column_sums(ones))
    change = conj(xp, centre) * (centre * (left @ left) - 2 * scaled.column_sums(left))
    squares = raw + real(xp, change)
    cancels = MAX_CANCELLATION * squares < raw
    if xp.any(cancels):
        moved = rows.minus(select(xp, cancels, centre))
        return centred(xp, moved, select(xp, ~cancels, centre), roots)
    return Corrected(xp, scaled, -left[:, None], centre[None, :]), xp.sqrt(squares)


def joined(backend: Backend, batches: list[Batch]) -> Batch:
    """Put batches under one another, in the form that most of their rows have."""
    if len(batches) == 1:
        return batches[0]
    if sum(x.shape[0] * (1 if isinstance(x, Sparse) else -1) for x in batches) > 0:
        parts = [x if isinstance(x, Sparse) else Sparse.of_dense(backend, x) for x in batches]
        return Sparse.stacked(parts)
    return backend.xp.concat([x.to_dense() if isinstance(x, Sparse) else x for x in batches])

"""Which segments of a series have the same matrices, so that those are computed once.

The matrices of a segment depend only on where its gaps are. They are kept in a *table* of shape
(..., rows, i, j), and a `Sharing` says which row belongs to each of `count` segments.
"""

import itertools
import math
from typing import Any

from anyeig._base.backend import Array, Backend, device
from anyeig.kalman._blocks import flatten

# A pattern of gaps gets one row if it occurs this often. Rarer ones would cost more in array
# calls than they save in arithmetic. On three fits of 10⁴ steps with a tenth missing, 8 was a
# tenth faster than 32, and 512 took up to twice as long.
COMMON = 8
# At most this many patterns are common, so that a group's pattern fits in one integer.
MOST_PATTERNS = 500
MOST_BITS = 52


class Sharing:
    """Every segment has a row of its own.

    Attributes
    ----------
    repeats : how many segments use each row; of length 1 if that is the same for all.
    """

    def __init__(self, xp: Any, like: Array, count: int, repeats: Any = (1,)) -> None:
        self.xp, self.count = xp, count
        self.repeats = xp.asarray(repeats, dtype=like.dtype, device=device(like))

    def compress(self, values: Array) -> Array:
        """Return the table of values (..., count, i) that are equal within a row."""
        return values

    def expand(self, table: Array) -> Array:
        """Return each segment's matrix."""
        return table

    def collect(self, matrices: Array) -> Array:
        """Add up the matrices of the segments in each row: the transpose of `expand`."""
        return matrices

    def times(self, vectors: Array, table: Array) -> Array:
        """Multiply each segment's row vector (..., count, i) by its matrix."""
        return _each_times(vectors, table)

    def grouped(self, size: int) -> tuple["Sharing", "Sharing"]:
        """Join the segments in groups of `size`, leaving over fewer than that at the end.

        Return the sharing among the groups, and that of their *parts*: the members of each row
        of the groups' table, followed by the segments left over.
        """
        return Sharing(self.xp, self.repeats, self.count // size), self

    def total(self, values: Array) -> Array:
        """Add up over the segments a number (..., rows) that is given for each row."""
        return self.xp.sum(self.repeats * values, axis=-1)


class Alike(Sharing):
    """All segments use one row, as in a series without gaps."""

    def __init__(self, xp: Any, like: Array, count: int) -> None:
        super().__init__(xp, like, count, (count,))

    def expand(self, table: Array) -> Array:
        return self.xp.concat([table] * self.count, axis=-3)

    def collect(self, matrices: Array) -> Array:
        return self.xp.sum(matrices, axis=-3, keepdims=True)

    def times(self, vectors: Array, table: Array) -> Array:
        return vectors @ table[..., 0, :, :]

    def grouped(self, size: int) -> tuple[Sharing, Sharing]:
        n_groups, left_over = divmod(self.count, size)
        return Alike(self.xp, self.repeats, n_groups), Alike(
            self.xp, self.repeats, size + left_over
        )

    def total(self, values: Array) -> Array:
        return self.count * values[..., 0]


class Mixed(Sharing):
    """Each of the `common` patterns has a row. Every other segment has its own, after those."""

    def __init__(self, xp: Any, like: Array, patterns: Array, common: list[int]) -> None:
        place = device(like)
        self._n_common = len(common)
        rare = xp.full_like(patterns, len(common))
        codes = xp.asarray(common, dtype=patterns.dtype, device=place)
        ranks = xp.minimum(xp.searchsorted(codes, patterns), rare - 1)
        self._ranks = ranks = xp.where(xp.take(codes, ranks) == patterns, ranks, rare)
        self._order = xp.argsort(ranks)
        self._positions = xp.argsort(self._order)
        starts = xp.searchsorted(
            xp.take(ranks, self._order), xp.arange(len(common) + 1, device=place)
        )
        bounds = [int(start) for start in xp.unstack(starts)]
        self._runs = [slice(*ends) for ends in itertools.pairwise(bounds)]
        self._rare = slice(bounds[-1], None)
        self._rows = xp.where(ranks < rare, ranks, self._positions + (len(common) - bounds[-1]))
        self._firsts = xp.concat([xp.take(self._order, starts[:-1]), self._order[self._rare]])
        sizes = [run.stop - run.start for run in self._runs]
        count = patterns.shape[0]
        super().__init__(xp, like, count, sizes + [1] * (count - bounds[-1]))

    def compress(self, values: Array) -> Array:
        return self.xp.take(values, self._firsts, axis=-2)

    def expand(self, table: Array) -> Array:
        return self.xp.take(table, self._rows, axis=-3)

    def collect(self, matrices: Array) -> Array:
        xp = self.xp
        ordered = xp.take(matrices, self._order, axis=-3)
        sums = [xp.sum(ordered[..., run, :, :], axis=-3, keepdims=True) for run in self._runs]
        return xp.concat([*sums, ordered[..., self._rare, :, :]], axis=-3)

    def times(self, vectors: Array, table: Array) -> Array:
        xp = self.xp
        ordered = xp.take(vectors, self._order, axis=-2)
        products = [
            ordered[..., run, :] @ table[..., row, :, :] for row, run in enumerate(self._runs)
        ]
        rest = _each_times(ordered[..., self._rare, :], table[..., self._n_common :, :, :])
        return xp.take(xp.concat([*products, rest], axis=-2), self._positions, axis=-2)

    def grouped(self, size: int) -> tuple[Sharing, Sharing]:
        xp, like = self.xp, self.repeats
        used = self.count - self.count % size
        members = xp.reshape(self._ranks[:used], (-1, size))
        digits = xp.asarray([(self._n_common + 1) ** i for i in range(size)], device=device(like))
        is_common = xp.all(members < self._n_common, axis=-1)
        patterns = xp.sum(members * digits, axis=-1)
        groups = _by_pattern(xp, like, xp.where(is_common, patterns, -xp.ones_like(patterns)))
        parts = xp.concat([flatten(xp, groups.compress(members)), self._ranks[used:]])
        return groups, Mixed(xp, like, parts, list(range(self._n_common)))


def share_steps(backend: Backend, like: Array, observed: Array | None, n_steps: int) -> Sharing:
    """Return the sharing among time steps. `observed` (..., N, p) is None, or holds 0 and 1."""
    xp = backend.xp
    if observed is None:
        return Alike(xp, like, n_steps)
    n_bits = math.prod(observed.shape) // n_steps
    if not backend.is_readable(observed) or not 0 < n_bits <= MOST_BITS:
        return Sharing(xp, like, n_steps)
    bits = xp.reshape(xp.moveaxis(observed, -2, 0), (n_steps, n_bits))
    # A device's own power function need not be exact.
    values = xp.asarray([2.0**i for i in range(n_bits)], dtype=like.dtype, device=device(like))
    return _by_pattern(xp, like, xp.astype(bits @ values, xp.int64))


def _by_pattern(xp: Any, like: Array, patterns: Array) -> Sharing:
    """Share among the segments whose pattern is common. A negative one never is."""
    count = patterns.shape[0]
    codes, counts = xp.unique_counts(patterns)
    common = codes[(codes >= 0) & (counts >= max(COMMON, count // MOST_PATTERNS))]
    if common.shape[0] == 0:
        return Sharing(xp, like, count)
    return Mixed(xp, like, patterns, sorted(int(code) for code in xp.unstack(common)))


def _each_times(vectors: Array, matrices: Array) -> Array:
    return (vectors[..., None, :] @ matrices)[..., 0, :]

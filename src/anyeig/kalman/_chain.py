"""Cyclic reduction of the smoother's equations: O(N) work in O(log N) array calls.

A *segment* is a run of time steps with everything inside it eliminated. What remains is a
symmetric 2n × 2n *form* on the state x that enters it and the adjoint r that leaves it, and a
*load* on the same unknowns. Neighbours are tied by the term −rᵀx. Joining a group of segments
eliminates the ties inside it and leaves one longer segment, and so on until few enough remain
to solve at once.

Loads have shape (..., count, 2n). A form depends only on where its segment's gaps are, so forms are
kept in a *table* (..., rows, 2n, 2n), and a `Sharing` says which row belongs to each segment.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array, Backend, device
from anyeig.kalman._algebra import concat, eye, flatten, left_divide, pad, transposed, zeros

# A pattern of gaps gets one row if it occurs this often. Rarer ones would cost more in array
# calls than they save in arithmetic. On three fits of 10⁴ steps with a tenth missing, 8 was a
# tenth faster than 32, and 512 took up to twice as long.
COMMON = 8
# At most this many patterns are common, so that a group's pattern fits in one integer.
MOST_PATTERNS = 500
MOST_BITS = 52

# Largest order of a group's matrix. Larger groups need fewer array calls and more arithmetic.
# On fits of 10⁴ steps, CPU time was within 20% from 16 to 48 (1, 2 and 4 states, no gaps), and
# from 4 to 12 (1 and 2 states, a tenth missing).
ORDER_FOR_FEW_FORMS = 32
ORDER_FOR_MANY_FORMS = 8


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
        return (vectors[..., None, :] @ table)[..., 0, :]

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
        xp, like = self.xp, self.repeats
        return Alike(xp, like, n_groups), Alike(xp, like, size + left_over)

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
        rest = super().times(ordered[..., self._rare, :], table[..., self._n_common :, :, :])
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


class Group:
    """The constant matrices that join `size` segments with `n` states."""

    def __init__(self, backend: Backend, like: Array, n: int, size: int) -> None:
        self._backend, self.n, self.size = backend, n, size
        self.xp = xp = backend.xp
        self.order = order = 2 * n * size
        self._places = eye(xp, like, size)[:, None, :, None]
        whole = eye(xp, like, order)
        self._ends = xp.concat([whole[:, :n], whole[:, order - n :]], axis=1)
        self._inside = whole[n : order - n, :]
        swap = eye(xp, like, 2 * n, k=n) + eye(xp, like, 2 * n, k=-n)
        ties = self._places[1:, :, 1:, :] * swap[:, None, :]
        rows = xp.arange(order, device=device(like))
        self._diagonal = rows * size + rows // (2 * n)
        self._ties = xp.reshape(ties, (order - 2 * n, order - 2 * n))

    def assemble(self, forms: Array) -> Array:
        """Put forms (..., size or 1, 2n, 2n) on the diagonal of one matrix."""
        blocks = forms[..., None, :] * self._places
        return self.xp.reshape(blocks, (*forms.shape[:-3], self.order, self.order))

    def eliminate(self, matrix: Array) -> "Join":
        """Eliminate all unknowns but the first x and the last r."""
        n, stop = self.n, self.order - self.n
        pivot = matrix[..., n:stop, n:stop] - self._ties
        border = matrix @ self._ends
        sign = (-1) ** (n * (self.size - 1))
        reaction, inverse, log_det = left_divide(self._backend, pivot, border[..., n:stop, :], sign)
        lift = self._ends - self._inside.mT @ reaction
        inverse = self._inside.mT @ (inverse @ self._inside)
        return Join(border.mT @ lift, lift, inverse, log_det)

    def diagonal_blocks(self, matrix: Array) -> Array:
        """Undo `assemble`, dropping what lies between the blocks."""
        xp, batch, width = self.xp, matrix.shape[:-2], 2 * self.n
        pieces = xp.reshape(matrix, (*batch, self.order * self.size, width))
        pieces = xp.take(pieces, self._diagonal, axis=-2)
        return xp.reshape(pieces, (*batch, self.size, width, width))


class Join(NamedTuple):
    """A group after elimination. Its unknowns are `lift @ ends + inverse @ load`."""

    form: Array
    lift: Array
    inverse: Array
    log_det: Array


class Tier(NamedTuple):
    """One round of joins. `parts` is explained at `Sharing.grouped`."""

    group: Group
    groups: Sharing
    parts: Sharing
    left_over: int


class Grouping:
    """How the steps are grouped, tier by tier. It does not depend on Q or R, so it is reusable.

    Segments left over at a tier go straight to the root, which also has one for the start.
    """

    def __init__(self, backend: Backend, n: int, steps: Sharing, *, few_forms: bool) -> None:
        largest = max(2, (ORDER_FOR_FEW_FORMS if few_forms else ORDER_FOR_MANY_FORMS) // (2 * n))
        group_of = functools.cache(lambda size: Group(backend, steps.repeats, n, size))
        self.tiers: list[Tier] = []
        segments = steps
        while (count := segments.count) > largest:
            size = min(range(largest, largest // 2, -1), key=count.__mod__)
            segments, parts = segments.grouped(size)
            self.tiers.append(Tier(group_of(size), segments, parts, count % size))
        self.top = segments
        self.root = group_of(1 + count + sum(tier.left_over for tier in self.tiers))


class Chain:
    """The factorised equations of a whole series.

    `start` is a form on the first r and the first x, which is where the prior enters.
    """

    def __init__(self, grouping: Grouping, forms: Array, start: Array) -> None:
        self._grouping = grouping
        self._xp = xp = grouping.root.xp
        self._joins: list[tuple[Tier, Join]] = []
        self.log_det: Array = 0.0
        batch, block = forms.shape[:-3], forms.shape[-2:]
        spare: list[Array] = []
        for tier in grouping.tiers:
            group, groups, parts, left_over = tier
            members = parts.expand(forms)
            if left_over:
                spare.insert(0, members[..., -left_over:, :, :])
                members = members[..., :-left_over, :, :]
            rows = parts.count // group.size
            join = group.eliminate(
                group.assemble(xp.reshape(members, (*batch, rows, group.size, *block)))
            )
            self.log_det = self.log_det + groups.total(join.log_det)
            self._joins.append((tier, join))
            forms = join.form
        root, empty = grouping.root, zeros(xp, forms, *batch, 1, *block)
        matrix = root.assemble(xp.concat([empty, grouping.top.expand(forms), *spare], axis=-3))
        join = root.eliminate(matrix + pad(xp, start, root.n, root.order - 3 * root.n))
        self._root_inverse = join.inverse
        self.start_block = join.inverse[..., root.n : 2 * root.n, root.n : 2 * root.n]
        self.log_det = self.log_det + join.log_det

    def solve(self, loads: Array, start_load: Array) -> tuple[Array, Array]:
        """Return each segment's (x, r), and the first r, on which `start_load` (..., 1, n) acts."""
        xp, grouping, n = self._xp, self._grouping, self._grouping.root.n
        batch = loads.shape[:-2]
        grouped: list[Array] = []
        spare: list[Array] = []
        for (group, groups, _, left_over), join in self._joins:
            if left_over:
                spare.insert(0, loads[..., -left_over:, :])
                loads = loads[..., :-left_over, :]
            grouped.append(xp.reshape(loads, (*batch, groups.count, group.order)))
            loads = groups.times(grouped[-1], join.lift)
        first = xp.concat([xp.zeros_like(start_load), start_load], axis=-1)
        loads = concat(xp, [first, loads, *spare], axis=-2)
        root = xp.reshape(loads, (*loads.shape[:-2], 1, grouping.root.order)) @ self._root_inverse
        batch = root.shape[:-2]
        root = xp.reshape(root, (*batch, grouping.root.size, 2 * n))
        taken = 1 + grouping.top.count
        unknowns = root[..., 1:taken, :]
        for (group, groups, _, left_over), join in reversed(self._joins):
            unknowns = groups.times(unknowns, transposed(xp, join.lift))
            unknowns = unknowns + groups.times(grouped.pop(), join.inverse)
            unknowns = xp.reshape(unknowns, (*batch, groups.count * group.size, 2 * n))
            if left_over:
                unknowns = xp.concat([unknowns, root[..., taken : taken + left_over, :]], axis=-2)
                taken += left_over
        return unknowns, root[..., :1, n:]

    def inverse_blocks(self) -> Array:
        """Return the derivative of `log_det` by the forms; `start_block` is that by the prior.

        These are diagonal blocks of the inverse (Takahashi's recurrence). Segments that share a
        form get the sum of theirs.
        """
        xp, grouping, n = self._xp, self._grouping, self._grouping.root.n
        root = grouping.root.diagonal_blocks(self._root_inverse)
        taken = 1 + grouping.top.count
        blocks = grouping.top.collect(root[..., 1:taken, :, :])
        for (group, groups, parts, left_over), join in reversed(self._joins):
            own = groups.repeats[:, None, None] * join.inverse
            blocks = group.diagonal_blocks(join.lift @ blocks @ join.lift.mT + own)
            blocks = xp.reshape(blocks, (*blocks.shape[:-4], parts.count - left_over, 2 * n, 2 * n))
            if left_over:
                blocks = xp.concat([blocks, root[..., taken : taken + left_over, :, :]], axis=-3)
                taken += left_over
            blocks = parts.collect(blocks)
        return blocks

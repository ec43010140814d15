"""Cyclic reduction of the smoother's equations: O(N) work in O(log N) array calls.

A *segment* is a run of time steps with everything inside it eliminated. What remains is a
symmetric 2n × 2n *form* on the state x that enters it and the adjoint r that leaves it, and a
*load* on the same unknowns. Neighbours are tied by the term −rᵀx. Joining a group of segments
eliminates the ties inside it and leaves one longer segment, and so on until few enough remain
to solve at once.

Loads have shape (..., count, 2n). Forms are kept in a table (..., rows, 2n, 2n), whose rows the
segments share where their gaps are the same.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from anyeig._base.backend import Array, Backend, device
from anyeig.kalman._blocks import concat, divide, eye, pad, transposed, zeros
from anyeig.kalman._sharing import Sharing

# Largest order of a group's matrix. Larger groups need fewer array calls and more arithmetic.
# On fits of 10⁴ steps, CPU time was within 20% from 16 to 48 (1, 2 and 4 states, no gaps), and
# from 4 to 12 (1 and 2 states, a tenth missing).
ORDER_FOR_FEW_FORMS = 32
ORDER_FOR_MANY_FORMS = 8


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
        reaction, inverse, log_det = divide(self._backend, pivot, border[..., n:stop, :], sign)
        lift = self._ends - self._inside.mT @ reaction
        inverse = self._inside.mT @ (inverse @ self._inside)
        return Join(border.mT @ lift, lift, inverse, log_det)

    def diagonal_blocks(self, matrix: Array) -> Array:
        """Undo `assemble`, dropping what lies between the blocks."""
        xp, batch, width = self.xp, matrix.shape[:-2], 2 * self.n
        pieces = xp.reshape(matrix, (*batch, self.order * self.size, width))
        return xp.reshape(
            xp.take(pieces, self._diagonal, axis=-2), (*batch, self.size, width, width)
        )


class Join(NamedTuple):
    """A group after elimination. Its unknowns are `lift @ ends + inverse @ load`."""

    form: Array
    lift: Array
    inverse: Array
    log_det: Array


class Level(NamedTuple):
    """One round of joins. `parts` is explained at `Sharing.grouped`."""

    group: Group
    groups: Sharing
    parts: Sharing
    left_over: int


class Plan:
    """How the steps are grouped, level by level. It does not depend on Q or R, so it is reusable.

    Segments left over at a level go straight to the root, which also has one for the start.
    """

    def __init__(self, backend: Backend, n: int, steps: Sharing, *, few_forms: bool) -> None:
        largest = max(2, (ORDER_FOR_FEW_FORMS if few_forms else ORDER_FOR_MANY_FORMS) // (2 * n))
        group_of = functools.cache(lambda size: Group(backend, steps.repeats, n, size))
        self.levels: list[Level] = []
        segments = steps
        while (count := segments.count) > largest:
            size = min(range(largest, largest // 2, -1), key=count.__mod__)
            segments, parts = segments.grouped(size)
            self.levels.append(Level(group_of(size), segments, parts, count % size))
        self.top = segments
        self.root = group_of(1 + count + sum(level.left_over for level in self.levels))


class Chain:
    """The factorised equations of a whole series.

    `start` is a form on the first r and the first x, which is where the prior enters.
    """

    def __init__(self, plan: Plan, forms: Array, start: Array) -> None:
        self._plan = plan
        self._xp = xp = plan.root.xp
        self._joins: list[Join] = []
        self.log_det: Array = 0.0
        batch, block = forms.shape[:-3], forms.shape[-2:]
        spare: list[Array] = []
        for group, groups, parts, left_over in plan.levels:
            members = parts.expand(forms)
            if left_over:
                spare.insert(0, members[..., -left_over:, :, :])
                members = members[..., :-left_over, :, :]
            rows = parts.count // group.size
            join = group.eliminate(
                group.assemble(xp.reshape(members, (*batch, rows, group.size, *block)))
            )
            self.log_det = self.log_det + groups.total(join.log_det)
            self._joins.append(join)
            forms = join.form
        root, empty = plan.root, zeros(xp, forms, *batch, 1, *block)
        matrix = root.assemble(xp.concat([empty, plan.top.expand(forms), *spare], axis=-3))
        join = root.eliminate(matrix + pad(xp, start, root.n, root.order - 3 * root.n))
        self._root_inverse = join.inverse
        self.start_block = join.inverse[..., root.n : 2 * root.n, root.n : 2 * root.n]
        self.log_det = self.log_det + join.log_det

    def solve(self, loads: Array, start_load: Array) -> tuple[Array, Array]:
        """Return each segment's (x, r), and the first r, on which `start_load` (..., 1, n) acts."""
        xp, plan, n = self._xp, self._plan, self._plan.root.n
        batch = loads.shape[:-2]
        grouped: list[Array] = []
        spare: list[Array] = []
        for (group, groups, _, left_over), join in zip(plan.levels, self._joins, strict=True):
            if left_over:
                spare.insert(0, loads[..., -left_over:, :])
                loads = loads[..., :-left_over, :]
            grouped.append(xp.reshape(loads, (*batch, groups.count, group.order)))
            loads = groups.times(grouped[-1], join.lift)
        first = xp.concat([xp.zeros_like(start_load), start_load], axis=-1)
        loads = concat(xp, [first, loads, *spare], axis=-2)
        root = xp.reshape(loads, (*loads.shape[:-2], 1, plan.root.order)) @ self._root_inverse
        batch = root.shape[:-2]
        root = xp.reshape(root, (*batch, plan.root.size, 2 * n))
        taken = 1 + plan.top.count
        unknowns = root[..., 1:taken, :]
        for (group, groups, _, left_over), join in self._downwards():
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
        xp, plan, n = self._xp, self._plan, self._plan.root.n
        root = plan.root.diagonal_blocks(self._root_inverse)
        taken = 1 + plan.top.count
        blocks = plan.top.collect(root[..., 1:taken, :, :])
        for (group, groups, parts, left_over), join in self._downwards():
            own = groups.repeats[:, None, None] * join.inverse
            blocks = group.diagonal_blocks(join.lift @ blocks @ join.lift.mT + own)
            blocks = xp.reshape(blocks, (*blocks.shape[:-4], parts.count - left_over, 2 * n, 2 * n))
            if left_over:
                blocks = xp.concat([blocks, root[..., taken : taken + left_over, :, :]], axis=-3)
                taken += left_over
            blocks = parts.collect(blocks)
        return blocks

    def _downwards(self) -> Iterator[tuple[Level, Join]]:
        return zip(reversed(self._plan.levels), reversed(self._joins), strict=True)

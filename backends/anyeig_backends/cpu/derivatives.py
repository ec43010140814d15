"""Products with known eigenvectors on the CPU. Each function stands in for its namesake."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anyeig._base import matrix as _matrix
from anyeig._base.backend import Array, Arrays, default_backend
from anyeig._dense import broadening as _broadening
from anyeig._dense import daleckii_krein as rules
from anyeig._dense import rule as _eigh_rule
from anyeig._dense import ties as _ties
from anyeig_backends.cpu import routes
from anyeig_backends.cpu.host import Host, NDArray, as_input, flatten
from anyeig_backends.cpu.launch import Plan, launch

_ENTRIES_PER_CHUNK = 2**18
# Up to these NumPy's products wake no threads of their own, and its passes beat torch's.
_LARGEST_BY_NUMPY, _ENTRIES_BY_NUMPY = 64, 2**14


class _Stacks:
    """The eigenvectors, and the arrays that share their batch, in the layout of the kernels."""

    def __init__(self, host: Host, v: Array, *others: tuple[int, ...]) -> None:
        self.host, self.v, self.n = host, v, v.shape[-1]
        self.batch = np.broadcast_shapes(tuple(v.shape[:-2]), *map(tuple, others))
        self.plan = Plan(math.prod(self.batch), self.n)

    @property
    def suit_kernel(self) -> bool:
        return routes.multiplies_on_kernel(self.plan.total, self.plan.n)

    def matrices(self, x: Array) -> NDArray:
        return as_input(self.output(False) if x is None else self.flat(x, 2))

    def values(self, x: Array) -> NDArray:
        return as_input(self.output(False).real if x is None else self.flat(x, 1)[:, None, :])

    def flat(self, x: Array, core: int) -> NDArray:
        x = self.host.to_numpy(x)
        return flatten(x[(None,) * (len(self.batch) + core - x.ndim)], self.batch)

    def output(self, wanted: bool = True) -> NDArray:
        allocate = np.zeros if len(self.plan.sizes) else np.empty
        shape = (self.plan.total, self.n, self.n) if wanted else (0, 0, 0)
        return allocate(shape, self.host.to_numpy(self.v).dtype)

    def result(self, x: NDArray) -> Array:
        return self.host.from_numpy(x.reshape(*self.batch, *x.shape[1:])) if len(x) else None

    def by_chunks(self, portable: Callable[..., Arrays], *arrays: tuple[Array, int]) -> Arrays:
        """Call a portable function on a few matrices at a time, so that its temporaries are small.

        Each array comes with its number of axes after the batch.
        """
        total, length = self.plan.total, max(_ENTRIES_PER_CHUNK // max(self.n, 1) ** 2, 1)
        if total <= length:
            return self._call(portable, [x for x, _ in arrays])
        # The inputs stay in their library, which does the products on its own threads.
        flat = [None if x is None else self._spread(x, core) for x, core in arrays]
        outputs: dict[int, NDArray] = {}
        inexact = False
        for start in range(0, total, length):
            span = slice(start, min(start + length, total))
            parts = portable(self.host, *(None if x is None else x[span, ...] for x in flat))
            for i, x in enumerate(parts):
                if isinstance(x, bool):
                    inexact |= x
                elif x is not None:
                    x = self.host.to_numpy(x)
                    if not start:
                        outputs[i] = np.empty((total, *x.shape[1:]), x.dtype)
                    outputs[i][span] = x
        return tuple(
            self.result(outputs[i]) if i in outputs else None if x is None else inexact
            for i, x in enumerate(parts)
        )

    def redo(
        self,
        chosen: NDArray,
        outputs: tuple[NDArray | None, ...],
        portable: Callable[..., Arrays],
        *arrays: tuple[Array, int],
    ) -> None:
        """Overwrite the chosen matrices of flat outputs with the results of a portable function."""
        length = max(_ENTRIES_PER_CHUNK // self.n**2, 1)
        flat = [None if x is None else self.flat(x, core) for x, core in arrays]
        for start in range(0, len(chosen), length):
            some = chosen[start : start + length]
            parts = [x if x is None else self.host.from_numpy(x[some % len(x)]) for x in flat]
            for output, x in zip(outputs, self._call(portable, parts), strict=False):
                if x is not None and output is not None:
                    output[some] = self.host.to_numpy(x)

    def _call(self, portable: Callable[..., Arrays], arrays: list[Array]) -> Arrays:
        """Give small work to NumPy, whose operations cost a fraction of a tensor's to start."""
        size = max(math.prod(x.shape) for x in arrays if x is not None)
        if self.n > _LARGEST_BY_NUMPY or size > _ENTRIES_BY_NUMPY:
            return portable(self.host, *arrays)
        with np.errstate(all="ignore"):
            views = (x if x is None else self.host.to_numpy(x) for x in arrays)
            results = portable(default_backend(), *views)
        return tuple(self.host.from_numpy(x) if isinstance(x, np.ndarray) else x for x in results)

    def sizes(self, mask: Array | None) -> NDArray | None:
        """Return the order of each matrix, unless some padding is not at the end."""
        if mask is None:
            return np.full(self.plan.total, self.n, np.int64)
        flat = np.broadcast_to(self.flat(mask, 1), (self.plan.total, self.n))
        is_mixed = (flat[:, 1:] > flat[:, :-1]).any()
        return None if is_mixed else np.count_nonzero(flat, axis=-1).astype(np.int64)

    def _spread(self, x: Array, core: int) -> Array:
        xp, shape = self.host.xp, x.shape[x.ndim - core :]
        return xp.reshape(xp.broadcast_to(x, (*self.batch, *shape)), (self.plan.total, *shape))

    def run(self, name: str, *arguments: Any) -> None:
        from anyeig_backends.cpu.kernels import derivatives as lanes

        rows, n = as_input(self.flat(self.v, 2).swapaxes(-1, -2)), self.plan.n
        launch(
            *(self.host, getattr(lanes, name), self.plan, (rows, *arguments)),
            rows=lanes.scratch_rows(n),
            seconds=routes.kernel_seconds(n) / 3,
        )


def assemble(host: Host, v: Array, values: Array) -> Array:
    stacks = _Stacks(host, v, values.shape[:-1])
    if not stacks.suit_kernel:
        return stacks.by_chunks(lambda *x: (_matrix.assemble(*x),), (v, 2), (values, 1))[0]
    out = stacks.output()
    stacks.run("assemble_groups", stacks.values(values), out)
    return stacks.result(out)


def gradients(host: Host, w: Array, v: Array, jet: Array, c: Array, *, b_varies: bool) -> Arrays:
    stacks = _Stacks(host, v, w.shape[:-1], jet.shape[:-2], c.shape[:-2])
    if not stacks.suit_kernel or c.dtype != v.dtype:
        portable = partial(rules.gradients, b_varies=b_varies)
        return stacks.by_chunks(portable, (w, 1), (v, 2), (jet, 2), (c, 2))
    a_bar, b_bar = stacks.output(), stacks.output(b_varies)
    value_bar = np.empty((len(a_bar), 1, stacks.n), a_bar.real.dtype)
    inputs = stacks.values(w), stacks.matrices(jet), stacks.matrices(c)
    stacks.run("gradients_groups", *inputs, _matrix.epsilon(host.xp, w), a_bar, b_bar, value_bar)
    return stacks.result(a_bar), stacks.result(b_bar), stacks.result(value_bar[:, 0])


def part_ties(host: Host, *arrays: Array, moves: bool, may_wait: bool) -> Arrays:
    a, b, mask, w, v = arrays
    stacks, xp = _Stacks(host, v), default_backend().xp
    values, n = stacks.flat(w, 1), stacks.n
    links = np.zeros((len(values), n - 1), np.int8)
    # NumPy reduces a long axis much faster than a short one.
    near = _ties.may_tie(
        xp, np.asfortranarray(values), mask if mask is None else stacks.flat(mask, 1)
    )
    if not near.any():
        return w, v, stacks.result(links)
    chosen, sizes = np.flatnonzero(near), stacks.sizes(mask)
    values, rows = values.copy(), stacks.flat(v, 2).swapaxes(-1, -2).copy() if moves else None
    if rows is not None and sizes is not None and routes.multiplies_on_kernel(len(chosen), n):
        chosen = chosen[np.argsort(-sizes[chosen], kind="stable")]
        stacks.plan = Plan.of(chosen, sizes[chosen])
        found = np.zeros((len(values), 1, n), values.dtype)
        stacks.run(
            *("part_groups", stacks.values(w), stacks.matrices(a), stacks.matrices(b)),
            *(as_input(_ties.direction(xp, rows)[None, None]), _matrix.epsilon(xp, values)),
            *(values[:, None, :], rows, found),
        )
        links[:] = found[:, 0, :-1]
    else:
        outputs = values, rows if rows is None else rows.swapaxes(-1, -2), links
        portable = partial(_ties.part_ties, moves=moves, may_wait=may_wait)
        stacks.redo(chosen, outputs, portable, *zip(arrays, (2, 2, 1, 1, 2), strict=True))
    v = v if rows is None else stacks.result(rows.swapaxes(-1, -2))
    return stacks.result(values), v, stacks.result(links)


def pull_back(host: Host, *arrays: Array, broadening: str | None, **options: Any) -> Arrays:
    a, w, v, mask, factor, links, w_bar, v_bar = arrays
    stacks = _Stacks(host, v, v_bar.shape[:-2], () if w_bar is None else w_bar.shape[:-1])
    portable = partial(_eigh_rule.pull_back, broadening=broadening, **options)
    operands = tuple(zip(arrays, (2, 1, 2, 1, 0, 1, 1, 2), strict=True))
    is_plain = factor is None or math.prod(factor.shape) == 1
    if mask is not None:
        sizes = stacks.sizes(mask)
        is_plain = is_plain and sizes is not None
        stacks.plan = stacks.plan if sizes is None else Plan.by_size(sizes)
    if not (is_plain and stacks.suit_kernel):
        return stacks.by_chunks(portable, *operands)
    from anyeig_backends.cpu.kernels import derivatives as lanes

    eps, values, group = _matrix.epsilon(host.xp, w), stacks.values(w), stacks.values(None)
    method = {"cond": lanes.CONDITIONAL, "lorn": lanes.LORENTZIAN}.get(
        broadening or "", lanes.EXACT if links is None else lanes.DEFAULT
    )
    if links is not None and (linked := stacks.flat(links, 1) != _ties.APART).any():
        group = as_input(
            _ties.groups(default_backend().xp, linked).astype(values.dtype)[:, None, :]
        )
    width = 0.0
    if factor is not None:
        width = _broadening.fixed_width(broadening, host.to_numpy(factor).item())
    bars = stacks.output(), stacks.output(options["b_varies"])
    flagged = np.zeros((stacks.plan.total, 1, 1), values.dtype)
    stacks.run(
        "pull_back_groups",
        *(values, stacks.matrices(a), group, stacks.values(w_bar), stacks.matrices(v_bar)),
        *(method, _broadening.tie_fraction(eps, stacks.n), width, eps, *bars, flagged),
    )
    is_flagged = bool(flagged.any())
    if is_flagged and links is not None:
        stacks.redo(np.flatnonzero(flagged), bars, portable, *operands)
    return *map(stacks.result, bars), is_flagged and links is None

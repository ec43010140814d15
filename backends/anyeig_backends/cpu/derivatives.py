"""Products with known eigenvectors on the CPU. Each function stands in for its namesake."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anyeig import _broadening, _eigh_rule, _matrix, _ties
from anyeig._backend import Array, Arrays, default_backend
from anyeig._functions import rules
from anyeig_backends.cpu import routes
from anyeig_backends.cpu.host import Host, NDArray, as_input, flatten
from anyeig_backends.cpu.launch import Plan, launch

_ENTRIES_PER_CHUNK = 2**18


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
            return portable(*(x for x, _ in arrays))
        # The inputs stay in their library, which does the products on its own threads.
        flat = [None if x is None else self._spread(x, core) for x, core in arrays]
        outputs: dict[int, NDArray] = {}
        inexact = False
        for start in range(0, total, length):
            span = slice(start, min(start + length, total))
            parts = portable(*(None if x is None else x[span, ...] for x in flat))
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
            parts = (x if x is None else self.host.from_numpy(x[some % len(x)]) for x in flat)
            for output, x in zip(outputs, portable(*parts), strict=False):
                if x is not None and output is not None:
                    output[some] = self.host.to_numpy(x)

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
        return stacks.by_chunks(lambda *x: (_matrix.assemble(host, *x),), (v, 2), (values, 1))[0]
    out = stacks.output()
    stacks.run("assemble_groups", stacks.values(values), out)
    return stacks.result(out)


def gradients(host: Host, w: Array, v: Array, jet: Array, c: Array, *, b_varies: bool) -> Arrays:
    stacks = _Stacks(host, v, w.shape[:-1], jet.shape[:-2], c.shape[:-2])
    if not stacks.suit_kernel or c.dtype != v.dtype:
        portable = partial(rules.gradients, host, b_varies=b_varies)
        return stacks.by_chunks(portable, (w, 1), (v, 2), (jet, 2), (c, 2))
    a_bar, b_bar = stacks.output(), stacks.output(b_varies)
    value_bar = np.empty((len(a_bar), 1, stacks.n), a_bar.real.dtype)
    inputs = stacks.values(w), stacks.matrices(jet), stacks.matrices(c)
    stacks.run("gradients_groups", *inputs, _matrix.epsilon(host.xp, w), a_bar, b_bar, value_bar)
    return stacks.result(a_bar), stacks.result(b_bar), stacks.result(value_bar[:, 0])


def part_ties(host: Host, *arrays: Array, moves: bool, may_wait: bool) -> Arrays:
    mask, w, v = arrays[2:]
    stacks = _Stacks(host, v)
    values = stacks.flat(w, 1)
    links = np.zeros((len(values), stacks.n - 1), np.int8)
    # NumPy reduces a long axis much faster than a short one.
    xp = default_backend().xp
    near = _ties.may_tie(
        xp, np.asfortranarray(values), mask if mask is None else stacks.flat(mask, 1)
    )
    if not near.any():
        return w, v, stacks.result(links)
    values, vectors = values.copy(), stacks.flat(v, 2).copy(order="K") if moves else None
    outputs = values, vectors, links
    portable = partial(_ties.part_ties, host, moves=moves, may_wait=may_wait)
    stacks.redo(np.flatnonzero(near), outputs, portable, *zip(arrays, (2, 2, 1, 1, 2), strict=True))
    v = v if vectors is None else stacks.result(vectors)
    return stacks.result(values), v, stacks.result(links)


def pull_back(host: Host, *arrays: Array, broadening: str | None, **options: bool) -> Arrays:
    a, w, v, mask, factor, links, w_bar, v_bar = arrays
    stacks = _Stacks(host, v, v_bar.shape[:-2], () if w_bar is None else w_bar.shape[:-1])
    portable = partial(_eigh_rule.pull_back, host, broadening=broadening, **options)
    operands = tuple(zip(arrays, (2, 1, 2, 1, 0, 1, 1, 2), strict=True))
    is_plain = factor is None or math.prod(factor.shape) == 1
    if mask is not None:
        flat = np.broadcast_to(stacks.flat(mask, 1), (stacks.plan.total, stacks.n))
        is_plain = is_plain and not (flat[:, 1:] > flat[:, :-1]).any()
        stacks.plan = Plan.by_size(np.count_nonzero(flat, axis=-1))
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

"""Products with known eigenvectors on the CPU. Each function stands in for its namesake."""

import math
from typing import Any

import numpy as np

from anyeig import _broadening, _eigh_rule, _matrix
from anyeig._backend import Array, Arrays
from anyeig._functions import rules
from anyeig_backends.cpu import routes
from anyeig_backends.cpu.host import Host, NDArray, as_input, flatten
from anyeig_backends.cpu.launch import Plan, launch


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
        return _matrix.assemble(host, v, values)
    out = stacks.output()
    stacks.run("assemble_groups", stacks.values(values), out)
    return stacks.result(out)


def gradients(host: Host, w: Array, v: Array, jet: Array, c: Array, *, b_varies: bool) -> Arrays:
    stacks = _Stacks(host, v, w.shape[:-1], jet.shape[:-2], c.shape[:-2])
    if not stacks.suit_kernel or c.dtype != v.dtype:
        return rules.gradients(host, w, v, jet, c, b_varies=b_varies)
    a_bar, b_bar = stacks.output(), stacks.output(b_varies)
    value_bar = np.empty((len(a_bar), 1, stacks.n), a_bar.real.dtype)
    inputs = stacks.values(w), stacks.matrices(jet), stacks.matrices(c)
    stacks.run("gradients_groups", *inputs, _matrix.epsilon(host.xp, w), a_bar, b_bar, value_bar)
    return stacks.result(a_bar), stacks.result(b_bar), stacks.result(value_bar[:, 0])


def pull_back(host: Host, *arrays: Array, broadening: str | None, b_varies: bool) -> Arrays:
    a, w, v, mask, factor, w_bar, v_bar = arrays
    stacks = _Stacks(host, v, v_bar.shape[:-2], () if w_bar is None else w_bar.shape[:-1])
    is_plain = factor is None or math.prod(factor.shape) == 1
    if mask is not None:
        flat = np.broadcast_to(stacks.flat(mask, 1), (stacks.plan.total, stacks.n))
        is_plain = is_plain and not (flat[:, 1:] > flat[:, :-1]).any()
        stacks.plan = Plan.by_size(np.count_nonzero(flat, axis=-1))
    if not (is_plain and stacks.suit_kernel):
        return _eigh_rule.pull_back(host, *arrays, broadening=broadening, b_varies=b_varies)
    from anyeig_backends.cpu.kernels import derivatives as lanes

    eps = _matrix.epsilon(host.xp, w)
    method = {"cond": lanes.CONDITIONAL, "lorn": lanes.LORENTZIAN}.get(
        broadening or "", lanes.EXACT
    )
    widths = _broadening.width_fraction(broadening, eps), 0.0
    if factor is not None:
        widths = 0.0, _broadening.fixed_width(broadening, host.to_numpy(factor).item())
    a_bar, b_bar, inexact = stacks.output(), stacks.output(b_varies), np.zeros(1, bool)
    stacks.run(
        "pull_back_groups",
        *(stacks.values(w), stacks.matrices(a), stacks.values(w_bar), stacks.matrices(v_bar)),
        *(method, _broadening.tie_fraction(eps, stacks.n), *widths, eps),
        *(a_bar, b_bar, inexact),
    )
    return stacks.result(a_bar), stacks.result(b_bar), bool(inexact[0])

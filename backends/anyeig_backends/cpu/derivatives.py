"""Products with known eigenvectors on the CPU. Each function stands in for its namesake."""

import math
from functools import partial
from typing import Any

import numpy as np

from anyeig import extend
from anyeig.extend import Array, Arrays, default_backend, ties
from anyeig_backends.cpu import routes
from anyeig_backends.cpu.host import Host, as_input, kernels
from anyeig_backends.cpu.stacks import Schedule, Stacks


def assemble(host: Host, v: Array, values: Array) -> Array:
    stacks = Stacks(host, v, values.shape[:-1])
    if not stacks.suit_kernel:
        return stacks.by_chunks(lambda *x: (extend.assemble(*x),), (v, 2), (values, 1))[0]
    out = stacks.output()
    stacks.run(kernels("derivatives").assemble_groups, stacks.values(values), out)
    return stacks.result(out)


def gradients(host: Host, w: Array, v: Array, jet: Array, c: Array, *, b_varies: bool) -> Arrays:
    stacks = Stacks(host, v, w.shape[:-1], jet.shape[:-2], c.shape[:-2])
    if not stacks.suit_kernel or c.dtype != v.dtype:
        portable = partial(extend.gradients, b_varies=b_varies)
        return stacks.by_chunks(portable, (w, 1), (v, 2), (jet, 2), (c, 2))
    a_bar, b_bar = stacks.output(), stacks.output(b_varies)
    value_bar = np.empty((len(a_bar), 1, stacks.n), a_bar.real.dtype)
    inputs = stacks.values(w), stacks.matrices(jet), stacks.matrices(c)
    stacks.run(
        kernels("derivatives").gradients_groups, *inputs, stacks.eps, a_bar, b_bar, value_bar
    )
    return stacks.result(a_bar), stacks.result(b_bar), stacks.result(value_bar[:, 0])


def part_ties(host: Host, *arrays: Array, moves: bool, may_wait: bool) -> Arrays:
    a, b, mask, w, v = arrays
    stacks, xp = Stacks(host, v), default_backend().xp
    values, n = stacks.flat(w, 1), stacks.n
    links = np.zeros((len(values), n - 1), np.int8)
    # NumPy reduces a long axis much faster than a short one.
    near = ties.may_tie(
        xp, np.asfortranarray(values), mask if mask is None else stacks.flat(mask, 1)
    )
    if not near.any():
        return w, v, stacks.result(links)
    chosen, sizes = np.flatnonzero(near), stacks.sizes(mask)
    values, rows = values.copy(), stacks.flat(v, 2).swapaxes(-1, -2).copy() if moves else None
    if rows is not None and sizes is not None and routes.multiplies_on_kernel(len(chosen), n):
        chosen = chosen[np.argsort(-sizes[chosen], kind="stable")]
        stacks.schedule = Schedule.of(chosen, sizes[chosen])
        found = np.zeros((len(values), 1, n), values.dtype)
        stacks.run(
            kernels("derivatives").part_groups,
            *(stacks.values(w), stacks.matrices(a), stacks.matrices(b)),
            *(as_input(ties.direction(xp, rows)[None, None]), stacks.eps),
            *(values[:, None, :], rows, found),
        )
        links[:] = found[:, 0, :-1]
    else:
        outputs = values, rows if rows is None else rows.swapaxes(-1, -2), links
        portable = partial(ties.part_ties, moves=moves, may_wait=may_wait)
        stacks.redo(chosen, outputs, portable, *zip(arrays, (2, 2, 1, 1, 2), strict=True))
    v = v if rows is None else stacks.result(rows.swapaxes(-1, -2))
    return stacks.result(values), v, stacks.result(links)


def pull_back(host: Host, *arrays: Array, broadening: str | None, **options: Any) -> Arrays:
    a, w, v, mask, factor, links, w_bar, v_bar = arrays
    stacks = Stacks(host, v, v_bar.shape[:-2], () if w_bar is None else w_bar.shape[:-1])
    portable = partial(extend.pull_back, broadening=broadening, **options)
    operands = tuple(zip(arrays, (2, 1, 2, 1, 0, 1, 1, 2), strict=True))
    is_plain = factor is None or math.prod(factor.shape) == 1
    if mask is not None:
        sizes = stacks.sizes(mask)
        is_plain = is_plain and sizes is not None
        stacks.schedule = stacks.schedule if sizes is None else Schedule.by_size(sizes)
    if not (is_plain and routes.multiplies_on_kernel(stacks.schedule.total, stacks.schedule.n)):
        return stacks.by_chunks(portable, *operands)
    lanes = kernels("derivatives")
    eps, values, group = stacks.eps, stacks.values(w), stacks.values(None)
    method = {"cond": lanes.CONDITIONAL, "lorn": lanes.LORENTZIAN}.get(
        broadening or "", lanes.EXACT if links is None else lanes.DEFAULT
    )
    if links is not None and (linked := stacks.flat(links, 1) != ties.APART).any():
        group = as_input(ties.groups(default_backend().xp, linked).astype(values.dtype)[:, None, :])
    width = 0.0
    if factor is not None:
        width = extend.broadening.fixed_width(broadening, host.to_numpy(factor).item())
    bars = stacks.output(), stacks.output(options["b_varies"])
    flagged = np.zeros((stacks.schedule.total, 1, 1), values.dtype)
    stacks.run(
        lanes.pull_back_groups,
        *(values, stacks.matrices(a), group, stacks.values(w_bar), stacks.matrices(v_bar)),
        *(method, extend.broadening.tie_fraction(eps, stacks.n), width, eps, *bars, flagged),
    )
    is_flagged = bool(flagged.any())
    if is_flagged and links is not None:
        stacks.redo(np.flatnonzero(flagged), bars, portable, *operands)
    return *map(stacks.result, bars), is_flagged and links is None

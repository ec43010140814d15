"""Fill levels with electrons on the CPU. Each function stands in for its namesake."""

from functools import partial
from typing import Any

import numpy as np

from anyeig import extend
from anyeig.extend import Array, Arrays
from anyeig_backends.cpu import threads
from anyeig_backends.cpu.host import Host, NDArray, as_input, kernels
from anyeig_backends.cpu.stacks import Stacks

_SECONDS_PER_LEVEL = 5e-8


def _numbers(stacks: Stacks, x: Array) -> NDArray:
    return stacks.flat(x, 1)[:, 0].astype(np.float64)


def _counts(stacks: Stacks, mask: Array | None) -> NDArray:
    if mask is None:
        return np.array([stacks.n], np.float64)
    return np.add.reduce(stacks.flat(mask, 1), -1, np.float64)


def fermi_shift(host: Host, w: Array, real: Array | None, *numbers: Array) -> Array:
    stacks = Stacks(host, w[..., None, :], *(x.shape[:-1] for x in numbers))
    if not stacks.suit_kernel:
        portable, given = extend.fermi_shift, zip((w, real, *numbers), (1,) * 5, strict=True)
        return stacks.by_chunks(lambda *x: (portable(*x),), *given)[0]
    values, total = as_input(stacks.flat(w, 1)), stacks.schedule.total
    out = np.empty((total, stacks.n), values.dtype)
    arguments = values, _counts(stacks, real), *(_numbers(stacks, x) for x in numbers), out
    seconds = out.size * _SECONDS_PER_LEVEL
    threads.run_range(kernels("filling").search_rows, arguments, total, seconds, host.team())
    return stacks.result(out[:, :1].copy())


def fill_levels(host: Host, *arrays: Array, full: float, plan: Any) -> Arrays:
    _, _, mask, w, v, electrons, level, kt = arrays
    target = level if electrons is None else electrons
    stacks = Stacks(host, v, target.shape[:-1], kt.shape[:-1])
    if not stacks.suit_kernel:
        return extend.fill_levels(host, *arrays, full=full, plan=plan)
    lanes, values, total = kernels("filling"), stacks.values(w), stacks.schedule.total
    matrices, flags = (stacks.output(), stacks.output()), np.empty(total, np.int8)
    sums, occupations = (
        np.empty((3, total), values.dtype),
        np.empty((total, 1, stacks.n), values.dtype),
    )
    stacks.run(
        lanes.fill_groups,
        *(values, _counts(stacks, mask), _numbers(stacks, target), electrons is not None),
        *(_numbers(stacks, kt), full, extend.level_widths(plan.noise)),
        (*matrices, sums, occupations, flags),
    )
    outputs, worst = (*matrices, *sums, occupations[:, 0]), np.maximum.reduce(flags)
    if worst == lanes.IMPOSSIBLE:  # the error must count in the whole batch
        return extend.fill_levels(host, *arrays, full=full, plan=plan)
    if worst:
        portable = partial(extend.fill_levels, full=full, plan=plan)
        stacks.redo(
            np.flatnonzero(flags),
            outputs,
            portable,
            *zip(arrays, (2, 2, 1, 1, 2, 1, 1, 1), strict=True),
        )
    return tuple(map(stacks.result, outputs))

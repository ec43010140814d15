"""The kernels that work in a known eigenbasis. `v` holds the vectors as rows.

An optional array that is absent has length 0. One that holds a number for each eigenpair has the
shape (count, 1, n).
"""

from typing import Any

import numpy as np

from anyeig import _broadening, _tie_warning
from anyeig._functions import divided
from anyeig_backends.cpu.kernels import simd
from anyeig_backends.cpu.kernels.compiler import inline, kernel, step
from anyeig_backends.cpu.kernels.groups import (
    aim_ahead,
    begin_group,
    clear_padding,
    load,
    store,
)
from anyeig_backends.cpu.kernels.phase import pull_phase
from anyeig_backends.cpu.kernels.products import FULL, LOWER, mirror, multiply
from anyeig_backends.cpu.kernels.simd import (
    Grid,
    Lanes,
    Line,
    abs_squared,
    adjoint,
    as_grid,
    as_real,
    bits_of,
    conj,
    full_like,
    lane_count,
    maximum,
    minimum,
    part_count,
    real,
    rows_from,
    sqrt,
    transpose,
    where,
)

CONDITIONAL, LORENTZIAN, EXACT = range(3)
_LINES = 5

conditional, lorentzian = inline(_broadening.conditional), inline(_broadening.lorentzian)
tells_apart = inline(_tie_warning.tells_apart)
hermite_estimate = inline(divided.hermite_estimate)
differences_times_w = inline(divided.differences_times_w)


def scratch_rows(n: int) -> int:
    return _LINES + 4 * n


@step
def layout(lines: Grid, n: int) -> tuple[Grid, Grid, Grid, Grid, Grid]:
    """Divide the scratch rows into real lines and four matrices."""
    u = rows_from(lines, _LINES)
    return as_real(lines), u, rows_from(u, n), rows_from(u, 2 * n), rows_from(u, 3 * n)


@step
def store_product(out: Any, x: Grid, u: Grid, spare: Grid, integers: Any, n: int) -> None:
    """Write X Vᴴ, which is Hermitian."""
    multiply(spare, x, transpose(adjoint(u)), n, np.int64(FULL), np.int64(LOWER), integers)
    mirror(spare, n)
    store(spare, out, integers, n, n)


@step
def store_from_basis(out: Any, x: Grid, u: Grid, spare: Grid, integers: Any, n: int) -> None:
    """Write V X Vᴴ, for the lower triangle of a Hermitian X, which is destroyed."""
    mirror(x, n)
    multiply(spare, transpose(u), x, n, np.int64(FULL), np.int64(FULL), integers)
    store_product(out, spare, u, x, integers, n)


@step
def largest_modulus(x: Line, n: int) -> Lanes:
    largest = abs(x[0])
    for i in range(1, n):
        largest = maximum(abs(x[i]), largest)
    return largest


@step
def squared_norm(x: Line, n: int) -> Lanes:
    total = abs_squared(x[0])
    for i in range(1, n):
        total += abs_squared(x[i])
    return total


@kernel
def assemble_groups(
    start: int,
    stop: int,
    memory: Any,
    integers: Any,
    schedule: Any,
    sizes: Any,
    v: Any,
    values: Any,
    out: Any,
) -> None:
    """See `anyeig._matrix.assemble`."""
    width = lane_count(as_grid(memory, 0))
    for first in range(start, stop, width):
        lines, n, _, _ = begin_group(first, stop, memory, integers, schedule, sizes, v.shape[1])
        reals, u, x, y, _ = layout(lines, n)
        aim_ahead(integers, 0, v, first + width, u)
        aim_ahead(integers, 1, out, first, u)
        load(reals, values, integers, 1, n)
        load(u, v, integers, n, n)
        for k in range(n):
            for i in range(n):
                x[i, k] = u[k, i] * reals[0, k]
        store_product(out, x, u, y, integers, n)


@kernel
def gradients_groups(
    start: int,
    stop: int,
    memory: Any,
    integers: Any,
    schedule: Any,
    sizes: Any,
    v: Any,
    w: Any,
    jet: Any,
    c: Any,
    eps: float,
    a_bar: Any,
    b_bar: Any,
    value_bar: Any,
) -> None:
    """See `anyeig._functions.rules.gradients`."""
    width = lane_count(as_grid(memory, 0))
    for first in range(start, stop, width):
        lines, n, _, _ = begin_group(first, stop, memory, integers, schedule, sizes, v.shape[1])
        reals, u, g, x, y = layout(lines, n)
        aim_ahead(integers, 0, v, first + width, u)
        aim_ahead(integers, 1, c, first + width, u)
        aim_ahead(integers, 2, a_bar, first, u)
        load(reals, w, integers, 1, n)
        load(rows_from(reals, 1), jet, integers, 3, n)
        load(u, v, integers, n, n)
        load(g, c, integers, n, n)
        for i in range(n):
            for j in range(i):
                g[i, j] = (g[i, j] + conj(g[j, i])) * 0.5
        mirror(g, n)
        multiply(x, transpose(adjoint(u)), g, n, np.int64(FULL), np.int64(FULL), integers)
        multiply(g, x, transpose(u), n, np.int64(FULL), np.int64(LOWER), integers)

        radius, height = largest_modulus(reals[0], n), largest_modulus(reals[1], n)
        for i in range(n):
            reals[4, i] = real(g[i, i])
            p = reals[0, i], reals[1, i], reals[2, i], reals[3, i]
            for j in range(i + 1):
                q = reals[0, j], reals[1, j], reals[2, j], reals[3, j]
                estimate, is_close = hermite_estimate(p, q, radius, height, eps)
                d = where(is_close, estimate, (p[1] - q[1]) / (p[0] - q[0]))
                if len(b_bar):
                    y[i, j] = g[i, j] * -differences_times_w(simd, p[0], q[0], p[1], q[1], d)
                g[i, j] = g[i, j] * d
        store(rows_from(reals, 4), value_bar, integers, 1, n)
        store_from_basis(a_bar, g, u, x, integers, n)
        if len(b_bar):
            store_from_basis(b_bar, y, u, x, integers, n)


@step
def infinity_norm(x: Grid, n: int) -> Lanes:
    norm = full_like(real(x[0, 0]), 0.0)
    for i in range(n):
        total = full_like(norm, 0.0)
        for j in range(n):
            larger = abs(x[i, j])
            if part_count(x) == 2:
                larger = where(larger > 0.0, larger * sqrt(abs_squared(x[i, j] / larger)), 0.0)
            total += larger
        norm = maximum(total, norm)
    return norm


@kernel
def pull_back_groups(
    start: int,
    stop: int,
    memory: Any,
    integers: Any,
    schedule: Any,
    sizes: Any,
    v: Any,
    w: Any,
    a: Any,
    w_bar: Any,
    v_bar: Any,
    broadening: int,
    tie_fraction: float,
    width_fraction: float,
    fixed_width: float,
    eps: float,
    a_bar: Any,
    b_bar: Any,
    inexact: Any,
) -> None:
    """See `anyeig._eigh_rule.pull_back`. One of the two parts of the width is zero."""
    lanes = lane_count(as_grid(memory, 0))
    for first in range(start, stop, lanes):
        lines, n, smallest, own = begin_group(
            first, stop, memory, integers, schedule, sizes, v.shape[1]
        )
        reals, u, g, x, y = layout(lines, n)
        values, weights, scale, root, pull = reals[0], reals[1], reals[2], reals[3], reals[4]
        if not len(sizes):
            aim_ahead(integers, 0, v, first + lanes, u)
            aim_ahead(integers, 1, v_bar, first + lanes, u)
            aim_ahead(integers, 2, a_bar, first, u)
        load(reals, w, integers, 1, n)
        if len(w_bar):
            load(rows_from(reals, 1), w_bar, integers, 1, n)
        load(u, v, integers, n, n)
        clear_padding(u, n, smallest, own, 0.0)
        norm = radius = largest_modulus(values, n)
        if len(a):
            load(x, a, integers, n, n)
            clear_padding(x, n, smallest, own, 0.0)
            norm = infinity_norm(x, n)
        load(x, v_bar, integers, n, n)
        clear_padding(x, n, smallest, own, 0.0)
        for i in range(n):
            weights[i] = where(own > (i if len(w_bar) else n), weights[i], 0.0)
            square = squared_norm(u[i], n)
            scale[i] = minimum(norm * square, radius) if len(a) else radius
            root[i] = sqrt(scale[i])
            pull[i] = sqrt(square) * sqrt(squared_norm(transpose(x)[i], n))
            if part_count(u) == 2:
                pull_phase(u[i], transpose(x)[i], n)
        multiply(g, transpose(adjoint(u)), x, n, np.int64(FULL), np.int64(FULL), integers)

        weight, warn = largest_modulus(weights, n), own < 0.0
        for i in range(n):
            for j in range(i):
                gap, twist = values[j] - values[i], g[i, j] - conj(g[j, i])
                is_tie = abs(gap) <= (scale[i] * 0.5 + scale[j] * 0.5) * tie_fraction
                width = root[i] * root[j] * width_fraction + fixed_width
                if broadening == EXACT:
                    inverse, tied, is_tie = 1.0 / gap, full_like(gap, 0.0), own < 0.0
                elif broadening == LORENTZIAN:
                    inverse, tied = lorentzian(simd, gap, width)
                else:
                    inverse, tied = conditional(simd, gap, width)
                distinct = ~is_tie & (own > i)
                inverse, tied = where(distinct, inverse, 0.0), where(distinct, tied, 1.0)
                if j == i - 1:
                    split = abs(weights[i] - weights[j])
                    told = tells_apart(abs(twist), pull[i] + pull[j], split, weight, eps)
                    warn |= told & is_tie & (own > i)
                if len(b_bar):
                    change = (g[i, j] * values[j] - conj(g[j, i]) * values[i]) * inverse
                    y[i, j] = (change + (g[i, j] + conj(g[j, i])) * (tied * 0.5)) * -0.5
                g[i, j] = twist * (inverse * 0.5)
            y[i, i] = -(weights[i] * values[i] + real(g[i, i]) * 0.5)
            g[i, i] = weights[i]
        if bits_of(warn):
            inexact[0] = True
        store_from_basis(a_bar, g, u, x, integers, n)
        if len(b_bar):
            store_from_basis(b_bar, y, u, x, integers, n)

"""Householder's reduction of the lower triangle, from the last row up, and its reflectors' return.

Each step makes one pass: it applies the last step's update A − u qᴴ − q uᴴ, and multiplies by the
new reflector v. Blocks on the diagonal, a register wide, are held whole.

Threads share a pass by ranges of rows. A part stays with one thread, whose cache holds it, unless
the leader finds it unclaimed. The sums do not depend on who did what.
"""

import math
from typing import Any

from anyeig_backends.cpu.kernels.compiler import inline, step
from anyeig_backends.cpu.kernels.simd import (
    TILE_ROWS,
    Grid,
    Lanes,
    Line,
    abs_squared,
    add_product,
    conj,
    entry,
    epsilon,
    flush_subnormals,
    full_like,
    lane_count,
    lane_numbers,
    lane_sum,
    largest,
    observe,
    part_count,
    raise_to,
    real,
    set_entry,
    stagger,
    strip,
    view,
    where,
)
from anyeig_backends.cpu.kernels.single.crew import CLAIMED, DONE, TURN, counter, wait_for
from anyeig_backends.cpu.kernels.single.layout import (
    NORM,
    PARTIAL_SUMS,
    PLAIN,
    REFLECTORS,
    STATE,
    TAU,
    D,
    E,
    Layout,
    Q,
    line,
    matrix_at,
    plain_lines,
    vector_lines,
)
from anyeig_backends.cpu.kernels.single.panels import (
    NO_END,
    add_columns,
    conjugated,
    multiply_rows,
    tile_at,
    tile_height,
)
from anyeig_backends.cpu.kernels.tridiagonal import householder

_PASS_ROWS = TILE_ROWS // 2  # each keeps three factors and a sum in registers
LEAST_SHARED = 224  # the order below which a pass is shorter than its messages between cores


@inline
def factors(lines: Grid, k: int) -> tuple[Line, Line, Line]:
    """Return u, v and q of step k. Its v is the u of the next."""
    return lines[REFLECTORS + (k & 1)], lines[REFLECTORS + 1 - (k & 1)], lines[Q]


@inline
def strips_above(k: int, height: int, part: int, parts: int) -> int:
    """Count the strips down to the end of a part. The parts have equal areas; part 0 is lowest."""
    count = (k + height - 1) // height
    return int(count * math.sqrt(1 - part / parts)) if 0 < part < parts else count * (part == 0)


@step
def update_and_multiply(a: Grid, lines: Grid, k: int, part: int, parts: int) -> None:
    """Do one part of a pass over rows 0 to k − 1. The sums of all parts add up to A v."""
    width, height = lane_count(a), _PASS_ROWS // part_count(a)
    (u, v, q), sums = factors(lines, k), lines[PARTIAL_SUMS + part]
    first, last = strips_above(k, height, part + 1, parts), strips_above(k, height, part, parts)
    for j in range((last * height + width - 1) // width):
        sums[j] = 0.0
    for index in range(first, last):
        top = (index if k & 1 else first + last - 1 - index) * height  # the cache has the last rows
        rows, block = strip(a, top, NO_END, _PASS_ROWS), top // width
        u_i, q_i = -entry(stagger(u, _PASS_ROWS), top), -entry(stagger(q, _PASS_ROWS), top)
        v_i, dots = entry(stagger(v, _PASS_ROWS), top), full_like(rows[0], 0.0)
        for j in range(block):
            x = add_product(q_i, conj(u[j]), add_product(u_i, conj(q[j]), rows[j]))
            dots, sums[j] = add_product(x, v[j], dots), add_product(conj(x), v_i, sums[j])
            rows[j] = x
        x = add_product(q_i, conj(u[block]), add_product(u_i, conj(q[block]), rows[block]))
        dots, own_sums = add_product(x, v[block], dots), stagger(sums, _PASS_ROWS)
        rows[block] = x
        set_entry(own_sums, top, entry(own_sums, top) + lane_sum(dots))


@inline
def make_reflector(a: Grid, lines: Grid, k: int) -> tuple[Lanes, Lanes, Lanes]:
    """Update row k, and write its reflector v. Return the diagonal entry, τ and β."""
    row, (u, v, q), width = a[k], factors(lines, k), lane_count(a)
    u_k, q_k, last, places = entry(u, k), entry(q, k), k // width, lane_numbers(a)
    corner = real(entry(row, k) - u_k * conj(q_k) * 2.0)
    alpha = entry(row, k - 1) - u_k * conj(entry(q, k - 1)) - q_k * conj(entry(u, k - 1))
    rest = full_like(places, 0.0)
    for j in range(last + 1):
        x = where(places < k - 1 - j * width, row[j] - u_k * conj(q[j]) - q_k * conj(u[j]), 0.0)
        v[j], rest = x, rest + abs_squared(x)
    factor, tau, beta = householder(conj(alpha), lane_sum(rest), abs_squared(epsilon(corner)))
    for j in range(last + 1):
        v[j] = where(places == k - 1 - j * width, 1.0, conj(v[j]) * factor)
    is_left = places < k - last * width  # the pass must leave row k and those below as they are
    u[last], q[last] = where(is_left, u[last], 0.0), where(is_left, q[last], 0.0)
    return corner, tau, beta


@inline
def prepare_update(a: Grid, lines: Grid, k: int, tau: Lanes, parts: int) -> None:
    """Turn A v into the next q, and keep v in row k."""
    row, (_, v, q), width = a[k], factors(lines, k), lane_count(a)
    places, overlap = lane_numbers(a), full_like(real(v[0]), 0.0)
    sums, height = lines[PARTIAL_SUMS], _PASS_ROWS // part_count(a)
    for part in range(1, parts):
        for j in range((strips_above(k, height, part, parts) * height + width - 1) // width):
            sums[j] += lines[PARTIAL_SUMS + part, j]
    for j in range(k // width + 1):
        sums[j] = product = where(places < k - j * width, sums[j], 0.0)
        overlap += real(conj(v[j]) * product)
    half = lane_sum(overlap) * (abs_squared(tau) * 0.5)
    for j in range(k // width + 1):
        q[j] = tau * sums[j] - half * v[j]
        row[j] = v[j]


@step
def tridiagonalize(memory: Any, layout: Layout, role: int) -> None:
    """The thread in role 0 leads. One in another role offers to do that part of every pass."""
    n, a, lines = (
        layout.n,
        matrix_at(memory, layout, layout.reflectors),
        vector_lines(memory, layout),
    )
    d, e, taus = line(memory, layout, D), line(memory, layout, E), plain_lines(memory, layout)[TAU]
    was_flushing, k, tau, turn = flush_subnormals(a, True), n - 1, taus[0], counter(memory, TURN, 0)
    while k >= (LEAST_SHARED if role else 1):
        parts = layout.seats if k >= LEAST_SHARED else 1
        if role:
            if not wait_for(memory, turn, n - k):
                break
            k = n - observe(turn)
        else:
            corner, tau, beta = make_reflector(a, lines, k)
            d[k], e[k - 1], taus[k] = largest(corner), largest(beta), tau
            if parts > 1:
                raise_to(turn, n - k)
        for part in range(role, role + 1 if role else parts):
            if parts == 1 or raise_to(counter(memory, CLAIMED, part), n - k) < n - k:
                update_and_multiply(a, lines, k, part, parts)
                if parts > 1:
                    raise_to(counter(memory, DONE, part), n - k)
        if not role:
            for part in range(parts if parts > 1 else 0):
                k *= wait_for(memory, counter(memory, DONE, part), n - k)
            prepare_update(a, lines, k, tau, parts)
        k -= 1
    if not role:
        d[0] = largest(
            real(entry(a[0], 0) - entry(factors(lines, 0)[0], 0) * conj(entry(lines[Q], 0)) * 2.0)
        )
        a[0, 0], taus[0], e[n - 1], norm = 0.0, 0.0, 0.0, d[0] * 0
        for i in range(n):
            norm = max(norm, abs(d[i]), abs(e[i]))
        line(memory, layout, STATE)[NORM] = norm
    flush_subnormals(a, was_flushing)


@inline
def gram_of(memory: Any, layout: Layout) -> Grid:
    return view(memory, layout.gram, 8, PLAIN)


@step
def multiply_reflectors(memory: Any, layout: Layout) -> None:
    """Find the products uᵢᴴ uⱼ within each tile of reflectors."""
    a, gram = matrix_at(memory, layout, layout.reflectors), gram_of(memory, layout)
    for top in range(0, layout.n, tile_height(a)):
        rows = strip(conjugated(a), top, NO_END, TILE_ROWS)
        for k in range(min(tile_height(a), layout.n - top) - 1):
            total = full_like(rows[0], 0.0)
            for j in range(top // lane_count(a) + 1):
                total = add_product(rows[j], a[top + k, j], total)
            tile_at(gram, top)[k] = lane_sum(total)


@inline
def reflect(memory: Any, layout: Layout, panel: Grid, weights: Grid) -> None:
    """Turn vectors of the tridiagonal matrix into those of the full one, a tile of reflectors at a
    time. `weights` is scratch memory."""
    n, a = layout.n, matrix_at(memory, layout, layout.reflectors)
    gram, taus, height = gram_of(memory, layout), plain_lines(memory, layout)[TAU], tile_height(a)
    for top in range(0, n, height):
        length = min(top + height, n) - 1
        rows = strip(conjugated(a), top, NO_END, TILE_ROWS)
        tile_at(weights, 0)[0] = multiply_rows(rows, panel, 0, length)
        for i in range(length + 1 - top):
            x = weights[i, 0]
            for k in range(i):
                x = add_product(gram[top + i, k], weights[k, 0], x)
            weights[i, 0] = -taus[top + i] * x
        add_columns(panel, strip(a, top, NO_END, TILE_ROWS), tile_at(weights, 0)[0], 0, length)

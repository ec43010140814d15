"""The kernel for `solve` on one matrix at a time: checks, reduction by b, solve, order and phase.

Like the kernel on groups it diagnoses nothing, and it sets the same flags.
"""

import math
from typing import Any

from anyeig_backends.cpu.kernels.compiler import kernel
from anyeig_backends.cpu.kernels.graded import has_small_row, is_wide, least_on_diagonal
from anyeig_backends.cpu.kernels.phase import fix_phase
from anyeig_backends.cpu.kernels.simd import (
    REGISTER_BYTES,
    TILE_ROWS,
    abs_squared,
    as_integers,
    as_real,
    bits_of,
    full_like,
    lane_count,
    lane_numbers,
    largest,
    maximum,
    member,
    numbers,
    part_count,
    real,
    set_entry,
    strip,
    transpose,
    view,
    where,
)
from anyeig_backends.cpu.kernels.single.layout import (
    A_SIZE,
    PANELS,
    PLAIN,
    STATE,
    UNIT,
    WEIGHTS,
    D,
    E,
    Layout,
    Q,
    U,
    lay_out,
    line,
    matrix_at,
    panels,
    plain_lines,
    tridiagonal_vectors,
)
from anyeig_backends.cpu.kernels.single.panels import (
    multiply_rows,
    tile_at,
    tile_height,
    unpack,
)
from anyeig_backends.cpu.kernels.single.pencil import factorize, invert, transform
from anyeig_backends.cpu.kernels.single.reduction import (
    multiply_reflectors,
    reflect,
    tridiagonalize,
)
from anyeig_backends.cpu.kernels.single.tree import (
    LARGEST_LEAF,
    combine_vectors,
    find_values,
    order_values,
    set_aside,
    solve_leaves,
)
from anyeig_backends.cpu.kernels.solve import (
    ASYMMETRIC,
    FULL_BASIS,
    ILL_CONDITIONED,
    MATRIX,
    NO_METRIC,
    UNSOLVED,
    has_grown,
    is_asymmetric,
    measure_metric,
    take_mean,
    to_unit_metric,
    unit_of,
)

_TAKEN_ROWS = 4
_ENTRIES_PER_CALL = 2**27  # of the reduction, so that Ctrl-C gets in


@kernel
def take(
    memory: Any, layout: Layout, stack: Any, m: int, offset: int, whole: bool, noise: float
) -> int:
    """Copy the Hermitian part of a matrix, or its lower blocks, and note its size. Return flags."""
    n, source, target = layout.n, member(stack, m), matrix_at(memory, layout, offset)
    width, zero = lane_count(target), real(source[0, 0]) * 0.0
    for i in range(layout.rows):
        for j in range((n - 1) // width if i < n else 0, (n - 1) // width + 1):
            target[i, j] = 0.0
    poison = full_like(strip(source, 0, n, _TAKEN_ROWS)[0], 0.0)
    size = asymmetry = real(poison)
    for top in range(0, n, _TAKEN_ROWS // part_count(source)):
        rows, out = strip(source, top, n, _TAKEN_ROWS), strip(target, top, n, _TAKEN_ROWS)
        columns = strip(transpose(source), top, n, _TAKEN_ROWS)
        for j in range(n if whole else min(top // width * width + width, n)):
            mean, size, asymmetry, poison = take_mean(rows[j], columns[j], size, asymmetry, poison)
            set_entry(out, j, mean)
    line(memory, layout, STATE)[A_SIZE] = found = largest(size + abs_squared(poison))
    if not math.isfinite(found):
        return UNSOLVED
    return ASYMMETRIC * bits_of(is_asymmetric(zero + found, zero + largest(asymmetry), noise))


@kernel
def normalize(memory: Any, layout: Layout) -> int:
    """Scale the matrix exactly, to a size near 1, and ready its reduction. Return flags."""
    n, a = layout.n, matrix_at(memory, layout, layout.reflectors)
    width, size, poison = lane_count(a), full_like(real(a[0, 0]), 0.0), full_like(a[0, 0], 0.0)
    is_inside = lane_numbers(a) < n - (n - 1) // width * width
    for i in range(layout.rows):
        last = min(i, n - 1) // width
        for j in range(last + 1):
            x = a[i, j] if i < n else full_like(poison, 0.0)
            a[i, j] = x = where(is_inside, x, 0.0) if j == (n - 1) // width else x
            size, poison = maximum(abs(x), size), poison + x * 0.0
    unit = unit_of(full_like(size, largest(size + abs_squared(poison))))
    inverse = 1.0 / unit
    for i in range(n):
        for j in range(i // width + 1):
            a[i, j] = a[i, j] * inverse
    lines = view(memory, 0, 2 * layout.stride, REGISTER_BYTES)
    for j in range(n // width + 1):
        lines[U, j], lines[Q, j] = 0.0, 0.0
    for i in range(2 * layout.seats + 1):
        as_integers(numbers(memory, layout.counters + 16 * i))[0] = 0
    line(memory, layout, STATE)[UNIT] = largest(unit)
    return UNSOLVED * (not math.isfinite(largest(size + abs_squared(poison))))


@kernel
def finish_vectors(
    memory: Any,
    layout: Layout,
    basis: Any,
    kind: int,
    v: Any,
    m: int,
    seat: int,
    start: int,
    stop: int,
) -> int:
    """Undo both reductions on panels of vectors, fix their phase, and write them as rows."""
    n, found, flags = layout.n, tridiagonal_vectors(memory, layout, 0)[1], 0
    panel, spare = panels(memory, layout, seat, 0), panels(memory, layout, seat, 1)
    for task in range(start, stop):
        for i in range(n):
            panel[i, 0] = found[i, task]
        reflect(memory, layout, panel, spare)
        for top in range(0, 0 if kind == NO_METRIC else n, tile_height(panel)):
            rows = strip(member(basis, m), top, n, TILE_ROWS)
            tile_at(spare, top)[0] = multiply_rows(rows, panel, 0 if kind == FULL_BASIS else top, n)
        result, first = panel if kind == NO_METRIC else spare, task * lane_count(panel)
        count = min(lane_count(panel), n - first)
        if bits_of(fix_phase(transpose(result)[0], n)) & (1 << count) - 1:
            flags = UNSOLVED
        unpack(result, member(v, m), first, count, 0, n)
    return flags


@kernel
def judge(
    memory: Any, layout: Layout, a: Any, b: Any, basis: Any, kind: int, limits: Any, w: Any, m: int
) -> int:
    """Write the values, and flag a problem that is ill-conditioned or graded."""
    _, singular_limit, growth_limit, grading_limit, spread_limit = limits[:5]
    n, source, state = layout.n, member(a, m), line(memory, layout, STATE)
    lines = as_real(plain_lines(memory, layout))
    d, weights, zero = lines[D], lines[WEIGHTS], full_like(lines[D, 0], 0.0)
    for i in range(n):
        d[i] = d[i] * state[UNIT]
        w[m, i] = largest(d[i])
    radius, a_size, order = maximum(abs(d[0]), abs(d[n - 1])), zero + state[A_SIZE], zero + n
    flags, balance = UNSOLVED * (not math.isfinite(largest(radius))), zero + 1.0
    for i in range(n):
        weights[i] = zero + 1.0 if kind == NO_METRIC else real(member(b, m)[i, i])
    if kind != NO_METRIC:
        b_size, balance, condition = measure_metric(member(basis, m), kind, weights, n, order)
        if kind == MATRIX and not largest(condition) < singular_limit:
            return UNSOLVED
        flags |= ILL_CONDITIONED * bits_of(
            has_grown(condition, radius, a_size, b_size, growth_limit)
        )
    is_suspect = least_on_diagonal(source, n, order) * balance < a_size * (1 / grading_limit)
    if bits_of(is_suspect) and bits_of(is_wide(d, n, order, spread_limit)):
        moduli = as_real(view(memory, layout.halves, layout.stride, PLAIN))
        for i in range(n):
            for j in range(n):
                moduli[i, j] = abs(source[i, j])
        to_unit_metric(moduli, weights, n, order)
        flags |= ILL_CONDITIONED * bits_of(has_small_row(moduli, n, grading_limit, lines[E]))
    return flags


@kernel
def solve_members(
    memory: Any,
    shape: tuple[int, int, int],
    members: Any,
    sizes: Any,
    a: Any,
    b: Any,
    basis: Any,
    kind: int,
    limits: tuple[float, ...],
    w: Any,
    v: Any,
    flags: Any,
    start: int,
    stop: int,
) -> int:
    """Solve some matrices of a stack, and return all their flags. `v`, unless empty, gets rows.

    `shape` is the arguments of `lay_out` after n. `members` and `sizes` list the matrices and their
    orders, or are empty. For the `kind` MATRIX, `basis` is scratch memory for one inverse factor.

    This is also run as Python, with each stage spread over threads.
    """
    (width, parts, seats), vectors, zero, worst = shape, len(v) > 0, start * 0, 0
    for index in range(start, stop):
        m, n = (members[index], sizes[index]) if len(sizes) else (index, w.shape[1])
        layout, count, found = lay_out(n, width, parts, seats), (n + width - 1) // width, 0
        if b is not None and kind == MATRIX:
            found |= take(memory, layout, b, m, layout.halves, n < 0, limits[0])
            factorize(memory, layout, zero, zero, count)
            invert(memory, layout, basis, zero, zero, count)
        offset = layout.reflectors if b is None else layout.halves
        found |= take(memory, layout, a, m, offset, offset == layout.halves, limits[0])
        if b is not None:
            transform(memory, layout, basis, m, kind == FULL_BASIS, zero, zero, count)
        found |= normalize(memory, layout)

        if not found & UNSOLVED:
            bottom = n
            while bottom:
                top = max(bottom - max(_ENTRIES_PER_CALL // bottom**2, 8), 0)
                tridiagonalize(memory, layout, top, bottom, zero, zero, seats)
                bottom = top
            depth = zero
            while n > LARGEST_LEAF << depth:
                depth += 1
            found |= solve_leaves(memory, layout, depth, vectors)
            for level in range(depth - 1, -1, -1):
                tasks = ((n - 1 >> level) // (PANELS * width) + 1) << level
                set_aside(memory, layout, level)
                found |= find_values(memory, layout, level, zero, zero, tasks)
                order_values(memory, layout, level, vectors or level > 0, zero, zero, tasks)
                if vectors or level:
                    combine_vectors(memory, layout, level, vectors, zero, zero, tasks)
            if vectors:
                multiply_reflectors(memory, layout)
                found |= finish_vectors(memory, layout, basis, kind, v, m, zero, zero, count)
            found |= judge(memory, layout, a, a if b is None else b, basis, kind, limits, w, m)
        flags[m] = found = UNSOLVED if found & UNSOLVED else found
        worst |= found
    return worst

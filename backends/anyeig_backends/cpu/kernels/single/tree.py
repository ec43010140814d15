"""Divide and conquer on the tridiagonal matrix (Cuppen 1981), one level of the tree at a time.

Level l has 2ˡ blocks. The values of a block ascend in D, and its vectors are the first columns of
its own rows. The leaves are solved by the QL method, one in each lane. Without vectors, only the
first and last row of a block are kept: they are all that the values depend on.
"""

import math
from typing import Any, NamedTuple

from anyeig_backends.cpu.kernels.compiler import inline, step
from anyeig_backends.cpu.kernels.simd import (
    REGISTER_BYTES,
    TILE_ROWS,
    VECTOR_BYTES,
    Grid,
    Line,
    abs_squared,
    add_product,
    as_integers,
    as_real,
    at,
    bits_of,
    entry,
    epsilon,
    flush_subnormals,
    full_like,
    inverse_sqrt,
    lane_count,
    lane_numbers,
    largest,
    minimum,
    numbers,
    read,
    reciprocal,
    rows_from,
    set_entry,
    strip,
    view,
    where,
    write,
)
from anyeig_backends.cpu.kernels.single.layout import (
    NORM,
    PANELS,
    STATE,
    D,
    E,
    Layout,
    line,
    tridiagonal_vectors,
)
from anyeig_backends.cpu.kernels.single.panels import clear
from anyeig_backends.cpu.kernels.single.secular import exact_z, find_roots
from anyeig_backends.cpu.kernels.solve import UNSOLVED, rank_values
from anyeig_backends.cpu.kernels.tridiagonal import SWEEPS_PER_VALUE, chase, deflate

LARGEST_LEAF = 8
# Leaves are solved at this scale, at which the bulge of a sweep keeps a normal square in float32.
_LEAF_SCALE = 2.0**36
_NO_ROOT = 1e30  # the origin of a column that is no root


@inline
def block_start(layout: Layout, level: int, block: int) -> int:
    return block * layout.n >> level


@inline
def ql_iteration(d: Line, e: Line, z: Grid, n: int, columns: int, norm: float) -> bool:
    """Turn d into the eigenvalues and the rows of z with them. Tell whether that has converged."""
    lo, hi, zero = 0, n - 1, full_like(d[0], 0.0)
    negligible = abs_squared(epsilon(d)) * (norm * _LEAF_SCALE)
    for _ in range(SWEEPS_PER_VALUE * n):
        lo, hi, shift = deflate(d, e, lo, hi, negligible)
        if lo >= hi:
            return True
        state = zero, zero + 1.0, zero, d[hi], zero
        for k in range(hi - 1, lo - 1, -1):
            _, c, s, _, _ = state = chase(d, e, k, shift, state)
            above, below = z[k], z[k + 1]
            for j in range(columns):
                above[j], below[j] = c * above[j] - s * below[j], c * below[j] + s * above[j]
        e[lo], _, _, d[lo], _ = state
    return False


@step
def solve_leaves(memory: Any, layout: Layout, level: int, vectors: bool) -> int:
    """Return the flags. Each cut takes its coupling from the two diagonal entries beside it."""
    diagonal, couplings = line(memory, layout, D), line(memory, layout, E)
    by_numbers, by_panels = tridiagonal_vectors(memory, layout, level)
    width, n, flags = lane_count(by_panels) // 2, (layout.n - 1 >> level) + 1, 0
    lines = as_real(view(memory, layout.private, (n + 1) * width, REGISTER_BYTES))
    d, e, ranks, sizes, z = lines[0], lines[1], lines[2], lines[3], rows_from(lines, 4)
    columns, was_flushing = n if vectors or level else 0, flush_subnormals(z, True)
    for first in range(0, 1 << level, width):
        count = min(width, (1 << level) - first)
        for i in range(n):
            d[i], e[i], sizes[i] = 0.0, 0.0, 0.0
            for j in range(columns):
                z[i, j] = 1.0 if i == j else 0.0
        for lane in range(count):
            lo, hi = (
                block_start(layout, level, first + lane),
                block_start(layout, level, first + lane + 1),
            )
            set_entry(sizes, lane, hi - lo)
            if lo:
                diagonal[lo] -= abs(couplings[lo - 1])
            diagonal[hi - 1] -= abs(couplings[hi - 1])
            for i in range(lo, hi):
                set_entry(d, (i - lo) * width + lane, diagonal[i] * _LEAF_SCALE)
                set_entry(e, (i - lo) * width + lane, couplings[i] * _LEAF_SCALE * (i < hi - 1))
        if not ql_iteration(d, e, z, n, columns, line(memory, layout, STATE)[NORM]):
            flags = UNSOLVED
        rank_values(d, n, sizes[0], ranks)
        for lane in range(count):
            lo, hi = (
                block_start(layout, level, first + lane),
                block_start(layout, level, first + lane + 1),
            )
            clear(by_panels, lo, hi)
            for i in range(hi - lo):
                rank = int(largest(entry(ranks, i * width + lane)))
                diagonal[lo + rank] = largest(entry(d, i * width + lane)) * (1 / _LEAF_SCALE)
                for j in range(min(hi - lo, columns)):
                    by_numbers[lo + j, rank] = entry(z[i], j * width + lane)
    flush_subnormals(z, was_flushing)
    return flags


class Merge(NamedTuple):
    """Two neighbouring blocks, and pointers to what is known of their union."""

    lo: int
    mid: int
    hi: int
    counts: Any  # of the poles, and of the rotations
    poles: Any
    weights: Any
    z: Any
    origins: Any
    offsets: Any
    kept: Any  # for each pole, its old column, counted from the left block's first
    resting: Any  # the old columns that are eigenvectors as they stand, by ascending value
    resting_values: Any
    turned: Any  # pairs of old columns, rotated so that one of them rests
    turns: Any  # and the cosines and sines
    sources: Any  # for each new column, the one that rests, or else its root's origin and offset
    column_origins: Any
    column_offsets: Any


@inline
def merge_at(memory: Any, layout: Layout, level: int, block: int) -> Merge:
    lo, hi = block_start(layout, level, block), block_start(layout, level, block + 1)
    shift = lo + block * lane_count(view(memory, 0, 0, VECTOR_BYTES))  # room for whole vectors
    p, k = numbers(memory, layout.lists + shift), layout.list_length
    return Merge(
        lo, block_start(layout, level + 1, 2 * block + 1), hi,
        as_integers(p), at(p, k), at(p, 2 * k), at(p, 3 * k), at(p, 4 * k), at(p, 5 * k),
        as_integers(at(p, 6 * k)), as_integers(at(p, 7 * k)), at(p, 8 * k),
        as_integers(at(p, 9 * k + shift)), at(p, 11 * k + shift),
        as_integers(at(p, 13 * k)), at(p, 14 * k), at(p, 15 * k),
    )  # fmt: skip


@step
def set_aside(memory: Any, layout: Layout, level: int) -> None:
    """Deflate: list the poles of each merge in order, without those that rounding alone couples."""
    vectors, couplings = tridiagonal_vectors(memory, layout, level + 1)[0], line(memory, layout, E)
    tolerance = 2 * largest(epsilon(vectors)) * line(memory, layout, STATE)[NORM]
    for block in range(1 << level):
        m = merge_at(memory, layout, level, block)
        d, coupling, half = at(line(memory, layout, D), m.lo), couplings[m.mid - 1], m.mid - m.lo
        rho, left, right, k, turns = 2.0 * abs(coupling), 0, half, 0, 0
        for done in range(m.hi - m.lo):
            is_left = (right == m.hi - m.lo) | ((left < half) & (d[left] <= d[right]))
            i, left, right = left if is_left else right, left + is_left, right + 1 - is_left
            z = largest(vectors[m.mid - is_left, i if is_left else i - half]) * math.sqrt(0.5)
            z, value = z if is_left | (coupling > 0) else -z, d[i] * 1.0
            if rho * abs(z) > tolerance:
                gap, other = (value - m.poles[k - 1], m.z[k - 1] * 1.0) if k else (math.inf, 1.0)
                square = z * z + other * other
                if abs(gap * z * other) > tolerance * square:
                    m.kept[k], m.poles[k], m.z[k], k = i, value, z, k + 1
                    continue
                length, move = math.sqrt(square), gap * other * other / square
                m.turned[2 * turns], m.turned[2 * turns + 1] = i, m.kept[k - 1]
                m.turns[2 * turns], m.turns[2 * turns + 1] = z / length, other / length
                m.kept[k - 1], i = i, m.kept[k - 1]
                m.poles[k - 1], value = value - move, m.poles[k - 1] + move
                m.z[k - 1], turns = length, turns + 1
            place = done - k
            while place and m.resting_values[place - 1] > value:
                m.resting[place] = m.resting[place - 1]
                m.resting_values[place], place = m.resting_values[place - 1], place - 1
            m.resting[place], m.resting_values[place] = i, value
        m.counts[0], m.counts[1] = k, turns
        for i in range(k):
            m.weights[i] = rho * m.z[i] * m.z[i]
        if k:  # the last root is less than rho above its pole, and so the nearer to it
            beyond = m.poles[k - 1] + 2.01 * rho + 4 * tolerance
            write(at(m.poles, k), full_like(read(m.poles, REGISTER_BYTES), beyond))


@inline
def columns_per_task(layout: Layout, level: int, width: int) -> int:
    """More panels at a time read the old vectors less often, once those outgrow the cache."""
    return min(1 + (layout.n >> level) // 256, PANELS) * width


@inline
def task_of(memory: Any, layout: Layout, level: int, task: int) -> tuple[Merge, int, int]:
    """Return a merge, and the range of its roots or columns that a task takes."""
    length = columns_per_task(layout, level, lane_count(view(memory, 0, 0, VECTOR_BYTES)))
    first = (task >> level) * length
    return merge_at(memory, layout, level, task & (1 << level) - 1), first, first + length


@step
def find_values(memory: Any, layout: Layout, level: int, task: int) -> int:
    """Solve the secular equations, and return the flags."""
    flags = 0
    m, first, last = task_of(memory, layout, level, task)
    k = m.counts[0] + 0
    for j in range(first, min(last, k), lane_count(read(m.poles, REGISTER_BYTES))):
        below = minimum(read(at(m.poles, j), REGISTER_BYTES), m.poles[k - 1])
        above = read(at(m.poles, j + 1), REGISTER_BYTES)
        origin, offset, has_converged = find_roots(m.poles, m.weights, k, j, below, above)
        write(at(m.origins, j), origin)
        write(at(m.offsets, j), offset)
        flags = flags if has_converged else UNSOLVED
    return flags


@step
def order_values(memory: Any, layout: Layout, level: int, vectors: bool, task: int) -> None:
    """Sort the roots in among the values that rest, and correct z if vectors are to follow."""
    m, first, last = task_of(memory, layout, level, task)
    k, size, d, j = m.counts[0] + 0, m.hi - m.lo, at(line(memory, layout, D), m.lo), 0
    for column in range(0 if first else size):
        root, rest = m.origins[j] + m.offsets[j], m.resting_values[column - j]
        is_root = (j < k) & ((column - j == size - k) | (root <= rest))
        d[column], m.sources[column] = (root, -1) if is_root else (rest, m.resting[column - j])
        m.column_origins[column] = m.origins[j] if is_root else _NO_ROOT
        m.column_offsets[column], j = m.offsets[j], j + is_root
    for i in range(first, min(last, k) * vectors, lane_count(read(m.z, REGISTER_BYTES))):
        pole, z = read(at(m.poles, i), REGISTER_BYTES), read(at(m.z, i), REGISTER_BYTES)
        write(at(m.z, i), exact_z(m.poles, m.origins, m.offsets, k, pole, z))


@inline
def mixing_panel(m: Merge, first: int, u: Grid, places: Any) -> None:
    """Write how a panel of new columns combines the old ones.

    Only the rows that matter are kept. places[2:] lists their old columns, each in its own block,
    and places[0] and places[1] count those of the left block and of both.
    """
    size, half, columns = m.hi - m.lo, m.mid - m.lo, min(lane_count(u), m.hi - m.lo - first)
    origin = read(at(m.column_origins, first), VECTOR_BYTES)
    offset = read(at(m.column_offsets, first), VECTOR_BYTES)
    is_root, square = (lane_numbers(u) < columns) & (origin < _NO_ROOT / 2), full_like(origin, 0.0)
    clear(u, 0, size)
    for i in range(m.counts[0] if bits_of(is_root) else 0):
        x = where(is_root, m.z[i] * reciprocal((m.poles[i] - origin) - offset), 0.0)
        u[m.kept[i] + 0, 0], square = x, square + x * x
    for lane in range(columns):
        if m.sources[first + lane] >= 0:
            set_entry(u[m.sources[first + lane] + 0], lane, 1.0)
    for turn in range(m.counts[1] - 1, -1, -1):
        i, j = m.turned[2 * turn] + 0, m.turned[2 * turn + 1] + 0
        c, s = m.turns[2 * turn], m.turns[2 * turn + 1]
        u[i, 0], u[j, 0] = c * u[i, 0] - s * u[j, 0], c * u[j, 0] + s * u[i, 0]
    scale, count = where(is_root, inverse_sqrt(square), 1.0), 0
    for i in range(size):
        if i == half:
            places[0] = count
        u[count, 0] = x = u[i, 0] * scale
        places[2 + count] = i if i < half else i - half
        count += bits_of(abs(x) <= epsilon(x) * 2.0**-10) != (1 << lane_count(u)) - 1
    places[1] = count


@step
def combine_vectors(
    memory: Any, layout: Layout, level: int, vectors: bool, seat: int, task: int
) -> None:
    """Multiply each block's vectors by its rows of the mixing matrix."""
    old, new = (
        tridiagonal_vectors(memory, layout, level + 1)[0],
        tridiagonal_vectors(memory, layout, level)[1],
    )
    width, private = lane_count(new), layout.private + seat * layout.seat_length
    mixing = as_real(view(memory, private, width, VECTOR_BYTES))
    lists, was_flushing = (
        numbers(memory, private + PANELS * layout.rows * width),
        flush_subnormals(new, True),
    )
    m, first, last = task_of(memory, layout, level, task)
    size = m.hi - m.lo
    count = (min(last, size) - first + width - 1) // width
    for p in range(count):
        places = as_integers(at(lists, p * (size + 2)))
        mixing_panel(m, first + p * width, rows_from(mixing, p * size), places)
    for side in range(2):
        lo, hi = (m.mid, m.hi) if side else (m.lo, m.mid)
        if not vectors:
            lo, hi = (hi - 1, hi) if side else (lo, lo + 1)
        for top in range(lo, hi, TILE_ROWS):
            rows, result = strip(old, top, hi, TILE_ROWS), strip(new, top, hi, TILE_ROWS)
            for p in range(count):
                u, places = rows_from(mixing, p * size), as_integers(at(lists, p * (size + 2)))
                total = full_like(result[0], 0.0)
                for i in range(places[0] * side, places[side] + 0):
                    total = add_product(rows[places[2 + i] + 0], u[i, 0], total)
                result[first // width + p] = total
    flush_subnormals(new, was_flushing)

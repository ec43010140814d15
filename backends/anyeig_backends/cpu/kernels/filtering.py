"""The recursions of the Kalman filter, one step after another. `extend.recursions` defines them.

Small matrices lie in scratch memory as squares whose rows are whole registers. What lies beyond a
matrix in its square is never a term of a sum.
"""

import math
from typing import Any

from anyeig_backends.cpu.kernels.compiler import inline, kernel, step
from anyeig_backends.cpu.kernels.simd import (
    REGISTER_BYTES,
    at,
    flush_subnormals,
    numbers,
    read,
    write,
    zeros,
)

WIDTH = REGISTER_BYTES // 8
SQUARES = 19
BLOCK = 32  # steps that `propagate` gathers at once, so that it never reads a number just written
# A covariance is steady once a step changes it by no more than rounding does.
STEADY = 2e-15
SET, ADD, SUBTRACT = 0, 1, 2


@inline
def _product(
    out: Any, base: Any, mode: int, x: Any, down: int, across: int, y: Any, shape: Any, side: int
) -> None:
    """Set out = x y, or add that to `base`, or subtract it. The shape is (rows, inner, columns)."""
    rows, inner, columns = shape
    paired = (columns + WIDTH - 1) // (2 * WIDTH) * (2 * WIDTH)
    if paired:
        _paired_product(out, base, mode, x, down, across, y, (rows, inner, paired), side)
    for i in range(0, rows if paired < columns else 0, 4):
        a = b = c = d = zeros(y, REGISTER_BYTES)
        for k in range(inner):
            left = at(x, i * down + k * across)
            right = read(at(y, k * side + paired), REGISTER_BYTES)
            a, b = a + right * left[0], b + right * left[down]
            c, d = c + right * left[2 * down], d + right * left[3 * down]
        _store_rows(out, base, mode, i * side + paired, side, (a, b, c, d))


@step
def _paired_product(
    out: Any, base: Any, mode: int, x: Any, down: int, across: int, y: Any, shape: Any, side: int
) -> None:
    """Take two registers of columns at a time: it needs eight sums to keep the multipliers busy."""
    rows, inner, columns = shape
    for i in range(0, rows, 4):
        for j in range(0, columns, 2 * WIDTH):
            a = b = c = d = e = f = g = h = zeros(y, REGISTER_BYTES)
            for k in range(inner):
                left, row = at(x, i * down + k * across), at(y, k * side + j)
                one, two = read(row, REGISTER_BYTES), read(at(row, WIDTH), REGISTER_BYTES)
                a, e = a + one * left[0], e + two * left[0]
                b, f = b + one * left[down], f + two * left[down]
                c, g = c + one * left[2 * down], g + two * left[2 * down]
                d, h = d + one * left[3 * down], h + two * left[3 * down]
            _store_rows(out, base, mode, i * side + j, side, (a, b, c, d))
            _store_rows(out, base, mode, i * side + j + WIDTH, side, (e, f, g, h))


@inline
def _store_rows(out: Any, base: Any, mode: int, place: int, side: int, rows: Any) -> None:
    _store(out, base, mode, place, rows[0])
    _store(out, base, mode, place + side, rows[1])
    _store(out, base, mode, place + 2 * side, rows[2])
    _store(out, base, mode, place + 3 * side, rows[3])


@inline
def _store(out: Any, base: Any, mode: int, place: int, value: Any) -> None:
    if mode == ADD:
        value = read(at(base, place), REGISTER_BYTES) + value
    elif mode == SUBTRACT:
        value = read(at(base, place), REGISTER_BYTES) - value
    write(at(out, place), value)


@inline
def _row(stack: Any, member: int, t: int) -> Any:
    """Point to a matrix of a stack (members, steps, i, j), of which either axis may end early."""
    return at(stack, min(member, stack.shape[0] - 1), min(t, stack.shape[1] - 1), 0, 0)


@inline
def _load(out: Any, down: int, across: int, stack: Any, member: int, t: int) -> None:
    source, source_down, source_across = _row(stack, member, t), stack.strides[2], stack.strides[3]
    for i in range(stack.shape[2]):
        for j in range(stack.shape[3]):
            out[i * down + j * across] = source[(i * source_down + j * source_across) >> 3]


@inline
def _save(out: Any, stride: int, x: Any, rows: int, columns: int, side: int) -> None:
    for i in range(rows):
        for j in range(columns):
            out[i * stride + j] = x[i * side + j]


@inline
def _symmetrize(x: Any, n: int, side: int) -> None:
    for i in range(1, n):
        for j in range(i):
            x[i * side + j] = x[j * side + i] = (x[i * side + j] + x[j * side + i]) / 2


@inline
def _is_steady(new: Any, old: Any, n: int, side: int) -> bool:
    for i in range(n):
        for j in range(i, -1, -1):
            size = math.sqrt(abs(old[i * side + i])) * math.sqrt(abs(old[j * side + j]))
            if not abs(new[i * side + j] - old[i * side + j]) <= STEADY * size:
                return False
    return True


@inline
def _whiten(f: Any, w: Any, p: int, side: int, degenerate: float) -> None:
    """Overwrite F by its Cholesky factor, and set W to the inverse of that."""
    for i in range(p):
        row = at(f, i * side)
        pivot = row[i]
        for j in range(i):
            total = row[j]
            for k in range(j):
                total -= row[k] * f[j * side + k]
            row[j] = total * w[j * side + j]
            pivot -= row[j] * row[j]
        row[i] = math.sqrt(pivot) if pivot > degenerate * row[i] else math.nan
        w[i * side + i] = inverse = 1 / row[i]
        for j in range(i):
            total = 0.0
            for k in range(j, i):
                total += row[k] * w[k * side + j]
            w[i * side + j] = -total * inverse


@step
def repeat_last(stack: Any, member: int, length: int, stop: int) -> None:
    """Repeat the row before `length` up to `stop`, unless the stack is empty."""
    size = stack.shape[2] * stack.shape[3]
    last = at(stack, member, length - 1, 0, 0)
    for t in range(1, stop - length + 1):
        for i in range(size):
            last[t * size + i] = last[i]


@kernel
def extend_rows(stack: Any, lengths: Any, stop: int) -> None:
    for member in range(stack.shape[0]):
        repeat_last(stack, member, lengths[member], stop)


@kernel
def filter_gains(
    a: Any,
    c: Any,
    g: Any,
    q: Any,
    r: Any,
    observed: Any,
    start: Any,
    table: Any,
    filtered: Any,
    cross: Any,
    following: Any,
    log_det: Any,
    lengths: Any,
    degenerate: float,
    side: int,
    scratch: Any,
    first: int,
    stop: int,
) -> None:
    """Fill each member's table as far as `lengths`. An empty `g` or `filtered` is absent."""
    was_flushing = flush_subnormals(scratch, True)
    n, p, m, s, size = a.shape[2], c.shape[2], q.shape[2], side, side * side
    a_t, c_seen, c_t = numbers(scratch, 0), numbers(scratch, size), numbers(scratch, 2 * size)
    noise, r_seen = numbers(scratch, 3 * size), numbers(scratch, 4 * size)
    g_t, own_noise = numbers(scratch, 5 * size), numbers(scratch, 6 * size)
    predicted, ahead = numbers(scratch, 7 * size), numbers(scratch, 8 * size)
    reach, f, w = (
        numbers(scratch, 9 * size),
        numbers(scratch, 10 * size),
        numbers(scratch, 11 * size),
    )
    update, gain = numbers(scratch, 12 * size), numbers(scratch, 13 * size)
    posterior, work = numbers(scratch, 14 * size), numbers(scratch, 15 * size)
    other, third = numbers(scratch, 16 * size), numbers(scratch, 17 * size)
    zero = numbers(scratch, 18 * size)
    noise_varies = g.shape[1] > 1 or q.shape[1] > 1
    outputs_vary = c.shape[1] > 1 or r.shape[1] > 1
    varies = noise_varies or outputs_vary or a.shape[1] > 1
    for member in range(first, stop):
        _load(predicted, s, 1, start, member, 0)
        total, volume, last, length, is_steady = 0.0, 1.0, 1.0, 0, False
        for t in range(table.shape[1]):
            seen, before = _row(observed, member, t), _row(observed, member, max(t - 1, 0))
            is_new = t == 0 or outputs_vary
            for i in range(p):
                is_new |= seen[i] != before[i]
            if is_steady and not is_new:
                if observed.shape[1] == 1:
                    break
                continue
            if t > length:
                total += (t - length) * last
                repeat_last(table, member, length, t)
                repeat_last(filtered, member, length, t)
                repeat_last(cross, member, length, t)
            length = t + 1

            if t == 0 or a.shape[1] > 1:
                _load(a_t, 1, s, a, member, t)
            if t == 0 or noise_varies:
                _load(own_noise if g.shape[2] else noise, s, 1, q, member, t)
                if g.shape[2]:
                    _load(g_t, 1, s, g, member, t)
                    _product(work, work, SET, own_noise, s, 1, g_t, (m, m, n), s)
                    _product(noise, noise, SET, g_t, 1, s, work, (n, m, n), s)
            if is_new:
                _load(c_seen, s, 1, c, member, t)
                _load(r_seen, s, 1, r, member, t)
                _symmetrize(r_seen, p, s)
                for i in range(p):
                    for j in range(n):
                        c_t[j * s + i] = c_seen[i * s + j] = c_seen[i * s + j] if seen[i] else 0.0
                    if not seen[i]:
                        for j in range(p):
                            r_seen[i * s + j] = r_seen[j * s + i] = 0.0
                        r_seen[i * s + i] = 1.0

            _product(reach, reach, SET, c_seen, s, 1, predicted, (p, n, n), s)
            _product(f, r_seen, ADD, reach, s, 1, c_t, (p, n, p), s)
            _whiten(f, w, p, s, degenerate)
            for i in range(p):
                # A logarithm costs as much as a small step, so pivots are multiplied first.
                volume *= f[i * s + i]
                if not 1e-100 < volume < 1e100:
                    total, volume = total + math.log(volume), 1.0
                if not seen[i]:
                    w[i * s + i] = 0.0
            _product(update, update, SET, w, s, 1, reach, (p, p, n), s)
            _product(gain, gain, SET, w, 1, s, update, (p, p, n), s)
            _product(posterior, predicted, SUBTRACT, update, 1, s, update, (n, p, n), s)
            _product(work, work, SET, r_seen, s, 1, gain, (p, p, n), s)
            _product(work, work, SUBTRACT, c_seen, s, 1, posterior, (p, n, n), s)
            _product(posterior, posterior, ADD, gain, 1, s, work, (n, p, n), s)
            # The transpose has the same symmetric part, and is read number by number.
            _product(work, work, SET, posterior, 1, s, a_t, (n, n, n), s)
            _product(ahead, noise, ADD, a_t, 1, s, work, (n, n, n), s)
            _symmetrize(ahead, n, s)

            row = at(table, member, t, 0, 0)
            _product(other, other, SET, gain, s, 1, a_t, (p, n, n), s)
            _product(third, a_t, SUBTRACT, c_t, s, 1, other, (n, p, n), s)
            _product(reach, reach, SET, w, s, 1, c_seen, (p, p, n), s)
            _save(row, n + p, third, n, n, s)
            _save(at(row, n * (n + p)), n + p, other, p, n, s)
            for i in range(p):
                for j in range(n):
                    row[j * (n + p) + n + i] = -reach[i * s + j]
                for j in range(p):
                    row[(n + j) * (n + p) + n + i] = w[i * s + j]
            if filtered.shape[2]:
                # With precise sensors, the smoother needs both to come from one symmetric matrix.
                _symmetrize(posterior, n, s)
                _save(at(filtered, member, t, 0, 0), n, posterior, n, n, s)
                _product(work, zero, SUBTRACT, a_t, 1, s, posterior, (n, n, n), s)
                _save(at(cross, member, t, 0, 0), n, work, n, n, s)
                _save(at(cross, member, t, n, 0), n, update, p, n, s)

            is_steady = not varies and _is_steady(ahead, predicted, n, s)
            if is_steady:
                last = 0.0
                for i in range(p):
                    last += math.log(f[i * s + i])
            predicted, ahead = ahead, predicted
        log_det[member] = 2 * (total + math.log(volume) + (table.shape[1] - length) * last)
        lengths[member] = length
        _save(at(following, member, 0, 0), n, predicted, n, n, s)
    flush_subnormals(scratch, was_flushing)


@inline
def _gather(
    out: Any, stride: int, columns: Any, member: int, column: int, count: int, span: Any
) -> None:
    """Move the steps (first, direction, number) of `count` columns into lanes."""
    begin, direction, number = span
    down = direction * (columns.strides[2] >> 3)
    for lane in range(count):
        for i in range(columns.shape[3]):
            source, target = at(columns, member, column + lane, begin, i), at(out, i * WIDTH + lane)
            for t in range(number):
                target[t * stride] = source[t * down]


@inline
def _scatter(
    lanes: Any, stride: int, columns: Any, member: int, column: int, count: int, span: Any
) -> None:
    begin, direction, number = span
    down = direction * (columns.strides[2] >> 3)
    for lane in range(count):
        for i in range(columns.shape[3]):
            target, source = (
                at(columns, member, column + lane, begin, i),
                at(lanes, i * WIDTH + lane),
            )
            for t in range(number):
                target[t * down] = source[t * stride]


@kernel
def propagate(
    table: Any,
    inputs: Any,
    drive: Any,
    start: Any,
    states: Any,
    outputs: Any,
    end: Any,
    reverse: bool,
    scratch: Any,
    first: int,
    stop: int,
) -> None:
    """Run groups of columns, one in each lane. A `drive` or `states` of no width is absent."""
    was_flushing = flush_subnormals(scratch, True)
    n, p, width = start.shape[3], inputs.shape[3], table.shape[3]
    n_steps, groups = inputs.shape[2], (inputs.shape[1] + WIDTH - 1) // WIDTH
    down, across = table.strides[2] >> 3, table.strides[3] >> 3
    # Slot t holds the state that enters step t, and then the outputs of the step before.
    slot = (width + 3) // 4 * 4 * WIDTH
    slots, loads = numbers(scratch, 0), numbers(scratch, (BLOCK + 1) * slot)
    drives = at(loads, BLOCK * p * WIDTH)
    for item in range(first, stop):
        member, column = item // groups, item % groups * WIDTH
        count = min(WIDTH, inputs.shape[1] - column)
        _gather(slots, 0, start, member, column, count, (0, 1, 1))
        for done in range(0, n_steps, BLOCK):
            number = min(BLOCK, n_steps - done)
            span = (n_steps - 1 - done, -1, number) if reverse else (done, 1, number)
            _gather(loads, p * WIDTH, inputs, member, column, count, span)
            _gather(drives, slot, drive, member, column, count, span)
            for t in range(number):
                rows = _row(table, member, span[0] + t * span[1])
                state, load = at(slots, t * slot), at(loads, t * p * WIDTH)
                for j in range(0, width, 4):
                    # Past the table's edge its last column repeats, which does no harm.
                    left, rest = at(rows, j * across), width - 1 - j
                    one, two, three = (
                        min(1, rest) * across,
                        min(2, rest) * across,
                        min(3, rest) * across,
                    )
                    base = at(drives, t * slot + j * WIDTH)
                    a = b = c = d = zeros(scratch, REGISTER_BYTES)
                    if drive.shape[3]:
                        a, b = read(base, REGISTER_BYTES), read(at(base, WIDTH), REGISTER_BYTES)
                        c = read(at(base, 2 * WIDTH), REGISTER_BYTES)
                        d = read(at(base, 3 * WIDTH), REGISTER_BYTES)
                    # The state comes last, since only it waits for the step before.
                    for i in range(n + p - 1, -1, -1):
                        source = at(state, i * WIDTH) if i < n else at(load, (i - n) * WIDTH)
                        x, factor = read(source, REGISTER_BYTES), at(left, i * down)
                        a += x * factor[0]
                        b += x * factor[one]
                        c += x * factor[two]
                        d += x * factor[three]
                    out = at(state, slot + j * WIDTH)
                    write(out, a)
                    write(at(out, WIDTH), b)
                    write(at(out, 2 * WIDTH), c)
                    write(at(out, 3 * WIDTH), d)
            _scatter(slots, slot, states, member, column, count, span)
            _scatter(at(slots, slot + n * WIDTH), slot, outputs, member, column, count, span)
            for i in range(0, n * WIDTH, WIDTH):
                write(at(slots, i), read(at(slots, number * slot + i), REGISTER_BYTES))
        _scatter(slots, 0, end, member, column, count, (0, 1, 1))
    flush_subnormals(scratch, was_flushing)


@kernel
def propagate_variance(
    table: Any,
    g: Any,
    filtered: Any,
    cross: Any,
    end: Any,
    smoothed: Any,
    start: Any,
    of_noise: Any,
    of_outputs: Any,
    side: int,
    scratch: Any,
    first: int,
    stop: int,
) -> None:
    """Fill `smoothed`, or if its matrices are empty, add to the sums. An empty `g` is absent."""
    was_flushing = flush_subnormals(scratch, True)
    n, order, m, s, size = end.shape[2], table.shape[2], of_noise.shape[1], side, side * side
    later, now = numbers(scratch, 0), numbers(scratch, size)
    rows_t, right = numbers(scratch, 2 * size), numbers(scratch, 3 * size)
    reach, work, own = (
        numbers(scratch, 4 * size),
        numbers(scratch, 5 * size),
        numbers(scratch, 6 * size),
    )
    shared = table.shape[1] - 1
    for member in range(first, stop):
        _load(later, s, 1, end, member, 0)
        t, is_steady = smoothed.shape[1] - 1, False
        while t >= 0:
            _load(rows_t, 1, s, table, member, t)
            _product(right, right, SET, later, s, 1, rows_t, (n, n, order), s)
            for i in range(n * s, order * s, WIDTH):
                write(at(right, i), read(at(rows_t, i), REGISTER_BYTES))
            _product(now, now, SET, rows_t, 1, s, right, (order, order, order), s)
            is_steady = t > shared and _is_steady(now, later, n, s)
            count = t - shared + 1 if is_steady else 1
            if smoothed.shape[2]:
                _load(reach, s, 1, cross, member, t)
                _load(own, s, 1, filtered, member, t)
                _product(work, work, SET, later, s, 1, reach, (n, n, n), s)
                _product(own, own, SUBTRACT, reach, 1, s, work, (n, n, n), s)
                _symmetrize(own, n, s)
                _save(at(smoothed, member, t - count + 1, 0, 0), n, own, n, n, s)
                if is_steady:
                    repeat_last(smoothed, member, shared + 1, t + 1)
            else:
                if g.shape[2]:
                    _load(reach, s, 1, g, member, t)
                    _product(work, work, SET, later, s, 1, reach, (n, n, m), s)
                    _product(own, own, SET, reach, 1, s, work, (m, n, m), s)
                term = own if g.shape[2] else later
                for i in range(m):
                    for j in range(m):
                        of_noise[member, i, j] += count * term[i * s + j]
                for i in range(order - n):
                    for j in range(order - n):
                        of_outputs[member, i, j] += count * now[(n + i) * s + n + j]
            later, now, t = now, later, t - count
        _save(at(start, member, 0, 0), n, later, n, n, s)
    flush_subnormals(scratch, was_flushing)

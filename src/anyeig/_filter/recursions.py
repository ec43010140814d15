"""The three recursions behind the filter, the smoother and the likelihood. Each is a primitive.

A step of the filter is linear in the predicted state x and the output y. Its *table* T gives

    (x[t+1], e[t]) = (x[t], y[t]) T[t]

for rows, where e is the innovation, whitened. The smoother is the transpose of that, run backwards:

    (λ[t], u[t]) = (λ[t+1], e[t]) T[t]ᵀ

Here u is P⁻¹ Y, and the smoothed disturbances are w[t] = −Q Gᵀ λ[t+1] and v[t] = R u[t].

Matrices have time as their third axis from the end. A table may end early, and its last row then
holds for the later steps. *Columns* are several series that share one table: (..., k, steps, i).
"""

import functools
from typing import Any, NamedTuple

from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.matrix import diagonal, hermitian_part, identity, select
from anyeig._filter.algebra import (
    concat,
    during,
    gram,
    gramian,
    inner,
    left_divide,
    outer,
    sandwich,
    transposed,
    zeros,
)
from anyeig._filter.scan import affine_scan, backwards, covariance_scan, product, scan

# Outputs whose innovations are this close to perfectly correlated leave two or three digits.
DEGENERATE = 1e-13
# A filter has forgotten its start once the square of what is left of it is below this.
FORGOTTEN = 1e-20
# The scan's reference has this share of the noise that n steps leave, and this much of `spread`.
REACHED, LEAST = 1e-4, 1e-13


class Gains(NamedTuple):
    """What the filter knows without the outputs' values.

    The smoothed state is x[t] + (λ[t+1], e[t]) `cross`[t]; the filtered one has no term in λ.
    """

    table: Array
    log_det: Array  # the sum over the innovations' covariances; NaN if one is singular
    following: Array  # the covariance of the predicted state after the last step
    filtered: Array  # this covariance and `cross` are None unless `with_states`
    cross: Array


def filter_gains(
    backend: Backend,
    a: Array,
    c: Array,
    g: Array | None,
    q: Array,
    r: Array,
    observed: Array | None,
    start: Array,
    spread: Array,
    *,
    n_steps: int,
    with_states: bool,
) -> Gains:
    """Run Riccati's recursion from the covariance `start`.

    `observed` (..., steps, p) is boolean. `spread` (..., n) is a natural variance for each state.
    """
    xp = backend.xp
    model = a, c, hermitian_part(xp, sandwich(xp, g, q)), hermitian_part(xp, r), observed
    reference, unit, maps = _riccati_maps(backend, model, spread)
    count = n_steps
    if all(x.shape[-3] == 1 and backend.is_readable(x) for x in maps):
        count = min(n_steps, _double(backend, tuple(map(backend.detach, maps)), n_steps)[1] + 1)
    start = start[..., None, :, :]
    first = (start - during(reference, slice(1))) / unit
    join, apply = functools.partial(_join, backend), functools.partial(_apply, backend)
    excess = scan(xp, maps, count - 1, first, join, apply)
    predicted = concat(xp, [start, (reference + excess * unit)[..., 1:, :, :]], axis=-3)
    table, log_det, following, filtered, cross = _update(backend, model, predicted)
    total = xp.sum(log_det, axis=-1) + (n_steps - count) * log_det[..., -1]
    states = (filtered, cross) if with_states else (None, None)
    return Gains(table, total, following[..., -1, :, :], *states)


def steady_gain(backend: Backend, a: Array, c: Array, q: Array, r: Array, spread: Array) -> Array:
    """Return the limit of K in x ← x + K (y − C x), for matrices with a time axis of length 1."""
    xp, n, model = backend.xp, a.shape[-1], (a, c, q, r, None)
    reference, unit, maps = _riccati_maps(backend, model, spread)
    # Only a filter with a pole on the unit circle has not forgotten its start by then.
    (_, _, excess), _ = _double(backend, maps, 2**33)
    gains = _update(backend, model, reference + excess * unit)
    return transposed(xp, gains.table[..., 0, n:, n:] @ gains.cross[..., 0, n:, :])


def propagate(
    backend: Backend,
    table: Array,
    inputs: Array,
    drive: Array | None,
    start: Array,
    *,
    reverse: bool = False,
    with_states: bool = True,
) -> Arrays:
    """Run (next state − drive, output) = (state, input) T over columns, from `start` (..., k, n).

    Return the state that enters each step, the outputs, and the state that leaves the last. With
    `reverse`, time runs backwards and T is transposed.
    """
    xp, n = backend.xp, start.shape[-1]
    table = transposed(xp, table) if reverse else table
    inputs, drive = (x if x is None else xp.moveaxis(x, -3, -2) for x in (inputs, drive))
    state, parts = start[..., None, :, :], []
    for span, rows in _runs(table, inputs.shape[-3], reverse):
        loads = product(xp, inputs[..., span, :, :], rows[..., n:, :])
        entering, outputs = loads[..., :0], loads[..., n:]
        if n:
            term = loads[..., :n] if drive is None else loads[..., :n] + drive[..., span, :, :]
            recurrence = xp, rows[..., :n, :n], term, span.stop - span.start, state
            states = backwards(affine_scan, *recurrence) if reverse else affine_scan(*recurrence)
            entering = states[..., 1:, :, :] if reverse else states[..., :-1, :, :]
            state = states[..., :1, :, :] if reverse else states[..., -1:, :, :]
            outputs = outputs + product(xp, entering, rows[..., :n, n:])
        parts.append((entering, outputs))
    entering, outputs = (
        xp.moveaxis(concat(xp, list(x[::-1] if reverse else x), axis=-3), -3, -2)
        for x in zip(*parts, strict=True)
    )
    return entering if with_states else None, outputs, state[..., 0, :, :]


def propagate_variance(
    backend: Backend,
    table: Array,
    g: Array | None,
    filtered: Array | None,
    cross: Array | None,
    end: Array,
    *,
    n_steps: int,
) -> Arrays:
    """Run the variance of λ backwards from `end`, and return it at the first step, with more.

    Given `filtered` and `cross`, that is the covariance of each smoothed state. Otherwise it is
    the sums over the steps of var(Gᵀ λ[t+1]) and of var(u[t]).
    """
    xp, n = backend.xp, end.shape[-1]
    variance = end[..., None, :, :]
    smoothed: list[Array] = []
    of_noise = of_outputs = 0.0
    for span, rows in _runs(table, n_steps, reverse=True):
        own, count = rows[..., n:] @ transposed(xp, rows[..., n:]), span.stop - span.start
        g_here, memory, length = during(g, span), backend.detach(rows[..., :n, :n]), count
        if rows.shape[-3] == 1 and (g is None or g.shape[-3] == 1) and backend.is_readable(memory):
            length = min(count, _lifetime(xp, memory, count))
        variances = backwards(
            covariance_scan, xp, rows[..., :n, :n], own[..., :n, :n], length, variance
        )
        variance, later = variances[..., :1, :, :], variances[..., 1:, :, :]
        # The variance is steady on the `count − length` steps before these.
        if filtered is None or cross is None:
            of_w = sandwich(xp, None if g is None else transposed(xp, g_here), later)
            of_u = sandwich(xp, rows[..., n:, :n], later) + own[..., n:, n:]
            of_noise = of_noise + xp.sum(of_w, axis=-3) + (count - length) * of_w[..., 0, :, :]
            of_outputs = of_outputs + xp.sum(of_u, axis=-3) + (count - length) * of_u[..., 0, :, :]
        else:
            same = slice(span.start, span.start + rows.shape[-3])
            reach = transposed(xp, cross[..., same, :n, :])
            last = filtered[..., same, :, :] - sandwich(xp, reach, later)
            smoothed.insert(0, xp.flip(in_full(xp, xp.flip(last, axis=-3), count), axis=-3))
    if smoothed:
        return variance[..., 0, :, :], hermitian_part(xp, concat(xp, smoothed, axis=-3))
    return variance[..., 0, :, :], of_noise, of_outputs


def times(backend: Backend, columns: Array, table: Array | None) -> Array:
    """Multiply each step of the columns by its row of a table. None stands for the identity."""
    if table is None or table.shape[-3] == 1:
        return columns if table is None else columns @ table
    no_state = zeros(backend.xp, table, columns.shape[-3], 0)
    return backend.accelerate(propagate, table, columns, None, no_state, with_states=False)[1]


def in_full(xp: Any, table: Array, n_steps: int) -> Array:
    """Give a table a row for each step."""
    *batch, length, rows, columns = table.shape
    if length == n_steps:
        return table
    rest = xp.broadcast_to(table[..., -1:, :, :], (*batch, n_steps - length, rows, columns))
    return xp.concat([table, rest], axis=-3)


def _runs(table: Array, n_steps: int, reverse: bool) -> list[tuple[slice, Array]]:
    """Split the steps into those with rows of their own, and those that share the last."""
    last = table.shape[-3] - 1
    if last in (0, n_steps - 1):
        return [(slice(0, n_steps), table)]
    runs = [
        (slice(0, last), table[..., :last, :, :]),
        (slice(last, n_steps), table[..., last:, :, :]),
    ]
    return runs[::-1] if reverse else runs


def _lifetime(xp: Any, memory: Array, most: int) -> int:
    """Return after how many steps the powers of a matrix are negligible beside their own past."""
    size, length = xp.abs(memory), 1
    while length < most and xp.any(memory**2 > FORGOTTEN * size**2):
        memory, length = memory @ memory, 2 * length
        size = xp.maximum(size, xp.abs(memory))
    return length + 1


def _update(backend: Backend, model: Arrays, predicted: Array) -> Gains:
    """Take each step from its own predicted covariance. Every field keeps the time axis."""
    xp, (a, c, q, r, observed) = backend.xp, model
    kept = identity(xp, r)
    if observed is not None:
        seen = xp.astype(observed, r.dtype)
        kept, c, r = kept * seen[..., None], c * seen[..., None], r * outer(seen)
    reach = c @ predicted
    innovation = reach @ transposed(xp, c) + r + (identity(xp, r) - kept)
    lower = backend.cholesky(innovation)
    pivots = diagonal(xp, lower) ** 2
    pivots = select(xp, pivots > DEGENERATE * diagonal(xp, innovation), pivots, xp.nan)
    whiten = kept @ backend.invert_upper(transposed(xp, lower))
    update = gram(xp, whiten, reach)
    gain = whiten @ update
    # The second term is zero but for the rounding of the first, which it takes out of C P Cᵀ.
    filtered = predicted - gram(xp, update)
    filtered = hermitian_part(xp, filtered + gram(xp, gain, r @ gain - c @ filtered))
    carried = a @ filtered
    following = hermitian_part(xp, carried @ transposed(xp, a)) + q
    of_outputs = concat(xp, [gain @ transposed(xp, a), whiten], axis=-1)
    of_state = concat(xp, [transposed(xp, a), zeros(xp, a, *c.shape[:-3:-1])], axis=-1)
    table = concat(xp, [of_state - gram(xp, c, of_outputs), of_outputs], axis=-2)
    cross = concat(xp, [-carried, update], axis=-2)
    return Gains(table, xp.sum(xp.log(pivots), axis=-1), following, filtered, cross)


def _riccati_maps(backend: Backend, model: Arrays, spread: Array) -> tuple[Array, Array, Arrays]:
    """Write each step as X ← L (I + X J)⁻¹ X Lᵀ + D, and return a reference, a unit and (L, J, D).

    X is the predicted covariance less the reference, over the unit. Around zero, J would need the
    inverse of R, and an explosive state without noise would overflow in a long run of steps.
    """
    xp, n = backend.xp, spread.shape[-1]
    a, q = backend.detach(model[0]), backend.detach(model[2])
    least = identity(xp, q) * (LEAST * spread[..., None, None, :])
    after = q + REACHED * gramian(xp, a, q, n) + least
    before = after
    if after.shape[-3] > 1:
        before = xp.concat([after[..., :1, :, :], after[..., :-1, :, :]], axis=-3)
    gains = _update(backend, model, before)
    scale = xp.sqrt(spread)[..., None, :]
    rows = gains.table[..., :n, :] * scale[..., None]
    memory, seen = transposed(xp, rows[..., :n]) / scale[..., None], rows[..., n:]
    maps = memory, seen @ transposed(xp, seen), (gains.following - after) / outer(scale)
    return before, outer(scale), maps


def _apply(backend: Backend, step: Arrays, x: Array) -> Array:
    xp, (memory, information, added) = backend.xp, step
    filtered = left_divide(backend, identity(xp, x) + x @ information, x)
    return hermitian_part(xp, sandwich(xp, memory, filtered)) + added


def _join(backend: Backend, early: Arrays, late: Arrays) -> Arrays:
    xp, n = backend.xp, early[0].shape[-1]
    pivot = identity(xp, early[2]) + early[2] @ late[1]
    both = left_divide(backend, pivot, concat(xp, [early[0], early[2]], axis=-1))
    return (
        late[0] @ both[..., :n],
        hermitian_part(xp, gram(xp, early[0], late[1] @ both[..., :n])) + early[1],
        hermitian_part(xp, sandwich(xp, late[0], both[..., n:])) + late[2],
    )


def _double(backend: Backend, step: Arrays, most: int) -> tuple[Arrays, int]:
    """Join a step to itself until it forgets its start. Return that map, and its length."""
    xp, length = backend.xp, 1
    while length < most and xp.any(inner(xp, step[0], step[0]) > FORGOTTEN):
        step, length = _join(backend, step, step), 2 * length
    return step, length

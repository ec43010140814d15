"""Run a recurrence in O(N) work and O(log N) array calls. Time is the third axis from the end."""

from collections.abc import Callable
from typing import Any

from anyeig._base.backend import Array, Arrays
from anyeig._filter.algebra import concat, during, sandwich


def scan(
    xp: Any,
    maps: Arrays,
    count: int,
    first: Array,
    join: Callable[[Arrays, Arrays], Arrays],
    apply: Callable[[Arrays, Array], Array],
) -> Array:
    """Return the state before each of `count` maps, and after the last.

    `first` has a time axis of length 1, and so may any part of the maps that does not vary.
    """
    if count == 0:
        return first
    pairs, half = count // 2, (count + 1) // 2

    def every_other(start: int, number: int) -> Arrays:
        return tuple(during(x, slice(start, start + 2 * number - 1, 2)) for x in maps)

    joined = join(every_other(0, pairs), every_other(1, pairs)) if pairs else maps
    evens = scan(xp, joined, pairs, first, join, apply)
    odds = apply(every_other(0, half), evens[..., :half, :, :])
    both = concat(xp, [evens[..., :half, :, :], odds], axis=-2)
    both = xp.reshape(both, (*both.shape[:-3], 2 * half, *odds.shape[-2:]))
    return both if count % 2 else concat(xp, [both, evens[..., half:, :, :]], axis=-3)


def product(xp: Any, x: Array, factor: Array) -> Array:
    """Return x `factor`. One large product is far faster than one for each step."""
    *batch, count, rows, columns = x.shape
    if factor.shape[-3] > 1 or count == 1:
        return x @ factor
    whole = xp.reshape(x, (*batch, count * rows, columns)) @ factor[..., 0, :, :]
    return xp.reshape(whole, (*whole.shape[:-2], count, rows, factor.shape[-1]))


def affine_scan(xp: Any, factor: Array, term: Array, count: int, first: Array) -> Array:
    """Scan X ← X `factor` + `term`."""

    def apply(step: Arrays, x: Array) -> Array:
        return product(xp, x, step[0]) + step[1]

    def join(early: Arrays, late: Arrays) -> Arrays:
        return early[0] @ late[0], apply(late, early[1])

    return scan(xp, (factor, term), count, first, join, apply)


def covariance_scan(xp: Any, factor: Array, term: Array, count: int, first: Array) -> Array:
    """Scan X ← `factor` X `factor`ᵀ + `term`."""

    def apply(step: Arrays, x: Array) -> Array:
        return sandwich(xp, step[0], x) + step[1]

    def join(early: Arrays, late: Arrays) -> Arrays:
        return late[0] @ early[0], apply(late, early[1])

    return scan(xp, (factor, term), count, first, join, apply)


def backwards(run: Callable[..., Array], xp: Any, factor: Array, term: Array, *rest: Any) -> Array:
    """Run one of the two scans above from the last step. Its first state then comes last."""
    return xp.flip(run(xp, xp.flip(factor, axis=-3), xp.flip(term, axis=-3), *rest), axis=-3)

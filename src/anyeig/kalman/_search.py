"""Look for the highest of the likelihood's local maxima."""

import math
from collections.abc import Iterator
from typing import Any

from anyeig._base.backend import Array, device
from anyeig._base.matrix import select
from anyeig.kalman._blocks import apply, eye, in_blocks
from anyeig.kalman._maximize import Climb, choose, maximize
from anyeig.kalman._objective import Objective, Point
from anyeig.kalman._parameters import Parameters
from anyeig.kalman._whittle import Spectrum

# In a corner, one variance is this much larger than the others.
DOMINANCE = 1e4
# In the quiet start, Q is this share of R. A model that lacks a season often has a maximum there.
QUIET = 1e-9
# A climb from all starts takes up to this many more steps once it is within the tolerance.
POLISH_STEPS = 3
# Starts climb together until their steps' matrices hold this many numbers. That bounds the memory.
BLOCK_ELEMENTS = 2_000_000
# The stand-in only has to tell the maxima apart.
RACE_TOLERANCE, RACE_STEPS = 1e-2, 40
# Two of its maxima are one if their squared distance, in standard errors, is below this.
SAME = 0.5


def starts(space: Parameters, guess: Array, most: int) -> Array:
    """Stack `guess`, a multiple of the identity, with its corners and the quiet start.

    If Q or R has more than `most` variances, several dominate in each of its corners.
    """
    xp, m, p = space.xp, space.n_noises, space.order - space.n_noises
    owners = [i % most for i in range(m)] + [most + i % most for i in range(p)]
    corners = [[DOMINANCE if i == corner else 1.0 for i in owners] for corner in sorted({*owners})]
    rows = [[1.0] * (m + p), *corners, [QUIET] * m + [1.0] * p]
    factors = xp.asarray(rows, dtype=guess.dtype, device=device(guess))
    factors = factors @ eye(xp, guess, space.order, space.count)
    return xp.reshape(factors, (len(rows), *[1] * (guess.ndim - 1), space.count)) * guess


def climb_all(objective: Objective, starts: Array, tol: float, max_iterations: int) -> Climb:
    """Climb the likelihood from all `starts`, and keep the highest maximum."""
    series, xp = objective.series, objective.space.xp
    each = math.prod(starts.shape[1:-1]) * series.n_steps * (series.n + series.p) ** 2
    climbs: list[Climb] = []
    for block in in_blocks(starts, each, BLOCK_ELEMENTS):
        first = objective.at(block)
        climb = maximize(objective, objective.at, first, tol, max_iterations, POLISH_STEPS)
        points = [Point(*fields) for fields in zip(*map(xp.unstack, climb.point), strict=True)]
        climbs += map(Climb, points, xp.unstack(climb.remaining))
    return _highest(xp, climbs, tol)


def race(
    objective: Objective,
    spectrum: Spectrum,
    starts: Array,
    refill: bool,
    tol: float,
    max_iterations: int,
) -> Climb:
    """Climb the stand-in from all `starts`, and the likelihood from each maximum that it has.

    What fills long gaps can hide a maximum. With `refill`, there is a second race, in which the
    winner of the first fills them.
    """
    space, xp = objective.space, objective.space.xp
    climbs: list[Climb] = []
    for _ in range(1 + refill):
        if climbs:
            winner = _highest(xp, climbs, tol).point.parameters
            spectrum = Spectrum(objective.series, space, objective.smoother(winner))
        found = [climb.point.parameters[None, ...] for climb in climbs]
        first = spectrum.at(xp.concat([*found, starts]))
        ends = maximize(objective, spectrum.at, first, RACE_TOLERANCE, RACE_STEPS).point
        for parameters in _distinct(xp, ends, len(found)):
            point = objective.at(spectrum.unfilled(parameters))
            if not xp.all(is_sound := xp.isfinite(point.value)):
                point = choose(xp, is_sound, point, objective.at(starts[0, ...]))
            climbs.append(maximize(objective, objective.at, point, tol, max_iterations))
    return _highest(xp, climbs, tol)


def _distinct(xp: Any, ends: Point, n_known: int) -> Iterator[Array]:
    """Yield each maximum once, except those of the first `n_known` ends. There is at least one."""

    def differs(parameters: Array) -> Array:
        move = apply(ends.axes, parameters - ends.parameters)
        return xp.sum(move * apply(ends.information, move), axis=-1) > SAME

    left = xp.isfinite(ends.value)
    for i in range(n_known):
        left = left & differs(ends.parameters[i, ...])
    for n_found in range(n_known, ends.value.shape[0]):
        if n_found and not xp.any(left):
            return
        best = xp.argmax(select(xp, left, ends.value, -xp.inf), axis=0, keepdims=True)
        best = xp.broadcast_to(best[..., None], (1, *ends.parameters.shape[1:]))
        leader = xp.take_along_axis(ends.parameters, best, axis=0)[0, ...]
        left = left & differs(leader)
        yield leader


def _highest(xp: Any, climbs: list[Climb], tol: float) -> Climb:
    best, remaining = climbs[0]
    for other, other_remaining in climbs[1:]:
        better = other.value > best.value + 10 * tol
        rescues = ~(remaining <= tol) & (other_remaining <= tol) & (other.value > best.value - tol)
        best = choose(xp, better | rescues, other, best)
        remaining = xp.where(better | rescues, other_remaining, remaining)
    return Climb(best, remaining)

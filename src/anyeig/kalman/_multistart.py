"""Look for the highest of the likelihood's local maxima, by climbing from several starts."""

import math
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

from anyeig._base.backend import Array, device
from anyeig._base.matrix import select
from anyeig._filter.algebra import eye, gram, in_parts
from anyeig.kalman._climb import Climb, Stopping, choose, distance, maximize
from anyeig.kalman._objective import Objective, Point
from anyeig.kalman._parameters import Parameters
from anyeig.kalman._series import Series
from anyeig.kalman._smoothing import Smoother
from anyeig.kalman._whittle import Whittle, window

Multistart: TypeAlias = Literal[None, True, False]

# Up to this many steps, every start climbs the likelihood itself, and not its stand-in.
SHORT_SERIES = 1000
# With more parameters than this, Q and R get few corners each: a corner costs as much as a fit.
FEW_PARAMETERS, FEW_CORNERS = 30, 4
# The stand-in needs this share of each output. On 700 series, it hid a maximum at 20% and 44%.
SPARSE = 0.6
# A series is patchy if an output has less than this share, or less than half of some window.
PATCHY, WINDOW = 0.8, 24
# In a corner, one variance is this much larger than the others.
DOMINANCE = 1e4
# In the quiet start, Q is this share of R. A model that lacks a season often has a maximum there.
QUIET = 1e-9
# A climb from all starts takes up to this many more steps once it is within the tolerance.
POLISH_STEPS = 3
# Starts climb together until their information matrices hold this many numbers.
MOST_TOGETHER = 200_000
# The stand-in only has to tell the maxima apart.
RACE = Stopping(tol=1e-2, max_iterations=40)
# Two of its maxima are one if their squared distance, in standard errors, is below this.
SAME = 0.5


def highest_maximum(
    objective: Objective, guess: Array, smoother: Smoother, multistart: Multistart, stop: Stopping
) -> tuple[Climb, Array]:
    """Return the highest climb, and the information at the guess, a multiple of the identity."""
    series, space, xp = objective.series, objective.space, objective.series.xp
    most = space.order if multistart or space.count <= FEW_PARAMETERS else FEW_CORNERS
    points = guess[None, ...] if multistart is False else _starts(space, guess, most)
    is_plain = not (
        series.model.varying or objective.pool or {None, "scalar"} & {*space.structures}
    )
    is_exact = multistart or series.n_steps <= SHORT_SERIES or _has_less(series, SPARSE)
    whittle = Whittle(objective, smoother) if is_plain and not is_exact else None
    smoother.forget()
    is_patchy = whittle is not None and _is_patchy(series)
    # Gaps can leave a parameter undetermined, which the stand-in does not know.
    if whittle is None or is_patchy:
        first = objective.at(guess)
        information = gram(xp, first.axes, first.information @ first.axes)
    else:
        information = whittle.information()
    if whittle is None:
        return climb_all(objective, points, stop), information
    refill = is_patchy and multistart is None
    return _race(objective, whittle, points, refill, stop), information


def _starts(space: Parameters, guess: Array, most: int) -> Array:
    """Stack `guess`, a multiple of the identity, with its corners and the quiet start.

    If Q or R has more than `most` variances, several dominate in each of its corners.
    """
    xp, m, p = space.xp, space.n_noises, space.order - space.n_noises
    owners = [i % most for i in range(m)] + [most + i % most for i in range(p)]
    corners = [[1.0 if i == top else 1 / DOMINANCE for i in owners] for top in sorted({*owners})]
    rows = [[1.0] * (m + p), *corners, [QUIET] * m + [1.0] * p]
    rows = [row for i, row in enumerate(rows) if row not in rows[:i]]
    factors = xp.asarray(rows, dtype=guess.dtype, device=device(guess))
    factors = factors @ eye(xp, guess, space.order, space.count)
    return xp.reshape(factors, (len(rows), *[1] * (guess.ndim - 1), space.count)) * guess


def climb_all(objective: Objective, starts: Array, stop: Stopping) -> Climb:
    """Climb the likelihood from all `starts`, and keep the highest maximum."""
    xp, stop = objective.space.xp, stop._replace(polish=POLISH_STEPS)
    climbs: list[Climb] = []
    for part in _teams(starts):
        climb = maximize(objective, objective.at, objective.at(part), stop)
        points = [Point(*fields) for fields in zip(*map(xp.unstack, climb.point), strict=True)]
        climbs += map(Climb, points, xp.unstack(climb.remaining))
    return _highest(xp, climbs, stop.tol)


def _race(
    objective: Objective, whittle: Whittle, starts: Array, refill: bool, stop: Stopping
) -> Climb:
    """Climb the stand-in from all `starts`, and the likelihood from each maximum that it has.

    What fills long gaps can hide a maximum. With `refill`, there is a second race, in which the
    winner of the first fills them.
    """
    xp = objective.space.xp
    climbs: list[Climb] = []
    for turn in range(1 + refill):
        if turn:
            winner = _highest(xp, climbs, stop.tol).point.parameters
            whittle = Whittle(objective, objective.smoother(winner))
        for part in _teams(starts):
            found = [climb.point.parameters[None, ...] for climb in climbs]
            ends = maximize(
                objective, whittle.at, whittle.at(xp.concat([*found, part])), RACE
            ).point
            for parameters in _distinct(xp, ends, len(found)):
                point = objective.at(whittle.unfilled(parameters))
                if not xp.all(is_sound := xp.isfinite(point.value)):
                    point = choose(xp, is_sound, point, objective.at(starts[0, ...]))
                climbs.append(maximize(objective, objective.at, point, stop))
    return _highest(xp, climbs, stop.tol)


def _teams(starts: Array) -> list[Array]:
    return in_parts(starts, math.prod(starts.shape[1:]) * starts.shape[-1], MOST_TOGETHER)


def _distinct(xp: Any, ends: Point, n_known: int) -> Iterator[Array]:
    """Yield each maximum once, except those of the first `n_known` ends. There is at least one."""
    left = xp.isfinite(ends.value)
    for i in range(n_known):
        left = left & (distance(xp, ends, ends.parameters[i, ...]) > SAME)
    for n_found in range(n_known, ends.value.shape[0]):
        if n_found and not xp.any(left):
            return
        best = xp.argmax(select(xp, left, ends.value, -xp.inf), axis=0, keepdims=True)
        best = xp.broadcast_to(best[..., None], (1, *ends.parameters.shape[1:]))
        leader = xp.take_along_axis(ends.parameters, best, axis=0)[0, ...]
        left = left & (distance(xp, ends, leader) > SAME)
        yield leader


def _highest(xp: Any, climbs: list[Climb], tol: float) -> Climb:
    best, remaining = climbs[0]
    for other, other_remaining in climbs[1:]:
        better = other.value > best.value + 10 * tol
        rescues = ~(remaining <= tol) & (other_remaining <= tol) & (other.value > best.value - tol)
        best = choose(xp, better | rescues, other, best)
        remaining = xp.where(better | rescues, other_remaining, remaining)
    return Climb(best, remaining)


def _is_patchy(series: Series) -> bool:
    """Tell whether gaps are many or long, so that what fills them shapes the stand-in."""
    if series.observed is None:
        return False
    xp = series.xp
    seen = xp.cumulative_sum(
        xp.astype(series.observed[..., : window(series), :], xp.int32), axis=-2
    )
    has_hole = xp.any(seen[..., WINDOW:, :] - seen[..., :-WINDOW, :] < WINDOW // 2)
    return bool(has_hole) or _has_less(series, PATCHY)


def _has_less(series: Series, share: float) -> bool:
    """Tell whether some output has less than this share of the steps that the stand-in reads."""
    if series.observed is None:
        return False
    xp, count = series.xp, window(series)
    return bool(
        xp.any(xp.count_nonzero(series.observed[..., :count, :], axis=-2) < int(share * count))
    )

"""Chebyshev-filtered subspace iteration (Zhou, Saad, Tiago and Chelikowsky 2006).

Nearly all of its work is products, with a handful of Rayleigh-Ritz steps in between. That wins
wherever a product costs less than orthogonalising against a Krylov basis.
"""

import math
from collections.abc import Iterator
from typing import Any

from anyeig._backend import Array
from anyeig._matrix import indices, select
from anyeig._partial.goal import Goal, Ritz
from anyeig._partial.pencil import Pencil
from anyeig._partial.polynomial import Band, Filter, Polynomials
from anyeig._partial.spectrum import Spectrum, survey
from anyeig._partial.subspace import rayleigh_ritz

_SINGLE_EPS = 2.0**-23
# The constants below minimise products plus Rayleigh-Ritz steps on grids, graphs and dense random
# matrices of 2e3 to 1e5 rows. The optimum is flat in each.
_FIRST_GAIN = 1e4  # of the lowest eigenvector, in the filter on random columns
_FIRST_DEGREE = 64
_DEGREE_GROWTH = 4  # early Ritz values misjudge the gap
_OVERSHOOT = 3.0  # one more round costs more than a longer filter
_MAX_SWAMPING = 1e4  # of a column by lower eigenvectors, which Rayleigh-Ritz must undo
# A filter's relative error is about eps over the relative gap. Below this, use double precision.
_LEAST_SINGLE_GAP = 1e-5


def chebyshev_steps(pencil: Pencil, goal: Goal, start: Array, image: Array | None) -> Iterator[Ritz]:
    """Yield ever better Ritz pairs. With `image` = A start, the start is taken to be random."""
    xp, polynomials = pencil.xp, Polynomials(pencil)
    steps = {} if pencil.matvecs_left > 100 else {"steps": 4}
    spectrum = survey(pencil.backend, pencil.a, pencil.draw(1), **steps)
    pencil.raise_norm(spectrum.norm)
    margin = max(spectrum.margin(pencil.eps), 100 * pencil.eps * pencil.norm_a)
    high, low, degree = spectrum.nodes[-1] + margin, None, _FIRST_DEGREE // _DEGREE_GROWTH
    if image is not None:
        start, degree = _filter_random(polynomials, spectrum, high, start, image)
    ritz, shrink = rayleigh_ritz(pencil, goal, start), 0.0

    while True:
        yield ritz
        last = float(ritz.values[min(goal.watched, start.shape[1]) - 1])
        top, top_residual = float(ritz.values[-1]), float(ritz.residual_norms[-1])
        # If the block ends inside a cluster, its top value is no place for the band to begin.
        room = top_residual / 2 if low is None else shrink * (low - last)
        low = max(top, last + max(room, pencil.eps * pencil.norm_a))
        high = max(high, low + margin, top + top_residual)
        band = Band(low, high)

        n_locked = int(xp.argmax(xp.astype(ritz.excess > 1, xp.int8)))
        chosen = _choose(pencil, goal, ritz, band, n_locked, _DEGREE_GROWTH * degree)
        degree = max(degree, chosen.degree)
        locked, active = ritz.vectors[:, :n_locked], ritz.vectors[:, n_locked:]
        shifts, residuals = ritz.values[n_locked:], ritz.residuals[:, n_locked:]
        x = active + polynomials.change(chosen, shifts, residuals, locked if n_locked else None)
        before = ritz
        ritz = rayleigh_ritz(pencil, goal, xp.concat([locked, x], axis=1) if n_locked else x)
        shrink = _shrinkage(xp, goal, chosen, before, ritz)


def _filter_random(
    polynomials: Polynomials, spectrum: Spectrum, high: float, x: Array, ax: Array
) -> tuple[Array, int]:
    """Filter random columns, whose Ritz values would say nothing, by the surveyed density."""
    pencil, xp, (n, m) = polynomials.pencil, polynomials.pencil.xp, x.shape
    lowest = spectrum.nodes[0]
    low = min(spectrum.quantile(2 * m / n), (lowest + high) / 2)
    band = Band(max(low, lowest + 1e-3 * (high - lowest)), high)
    shifts = xp.full_like(xp.real(x[0, :]), lowest)
    degree = math.log(_FIRST_GAIN) / float(band.rates(xp, shifts)[0])
    degree = _whole(min(degree, _FIRST_DEGREE, pencil.matvecs_left / m - 1))
    is_wide = band.low - lowest > _LEAST_SINGLE_GAP * pencil.norm_a
    chosen = Filter(band, degree, is_wide and not pencil.terms.operators, degree)
    return x + polynomials.change(chosen, shifts, ax - lowest * x), degree


def _choose(pencil: Pencil, goal: Goal, ritz: Ritz, band: Band, n_locked: int, cap: int) -> Filter:
    """Return the longest filter that is both needed and safe."""
    xp, m = pencil.xp, ritz.values.shape[0]
    watched = slice(n_locked, min(goal.watched, m))
    depths = band.low - ritz.values
    gap = float(xp.min(depths[watched])) / pencil.norm_a
    in_single = gap > _LEAST_SINGLE_GAP and not pencil.terms.operators
    eps = _SINGLE_EPS if in_single else pencil.eps
    rates = band.rates(xp, ritz.values) + 1e-12

    needed = float(xp.max(xp.log(2 * _OVERSHOOT * ritz.excess[watched] + 1) / rates[watched]))
    useful = math.log(max(gap / eps, 100)) / float(xp.min(rates[watched]))
    # Column j holds a lower eigenvector i to about the error of Ritz vector i.
    errors = xp.clip(ritz.residual_norms / (xp.abs(depths) + eps * pencil.norm_a), eps, 1.0)
    true_rates = band.rates(xp, ritz.values - errors * ritz.residual_norms) + 1e-12
    safe = float(xp.min((xp.log(_MAX_SWAMPING / errors) / true_rates)[n_locked:]))
    limit = min(useful, safe, cap)
    # Equal rounds, so that none is left with a sliver.
    degree = needed if needed <= limit else limit
    degree = _whole(min(degree, pencil.matvecs_left / m - 1))
    segment = float(xp.min((-xp.log(errors) / rates)[:n_locked])) if n_locked else degree
    return Filter(band, degree, in_single, _whole(segment))


def _shrinkage(xp: Any, goal: Goal, used: Filter, before: Ritz, after: Ritz) -> float:
    """Return the factor by which the band may approach the wanted values.

    A filter that delivered its promised gain met no eigenvalue below its band, which can stay.
    """
    watched = indices(xp, before.values) < goal.watched
    worst = int(xp.argmax(select(xp, watched, after.excess)))
    promised = used.degree * float(used.band.rates(xp, before.values)[worst])
    gain = float(before.residual_norms[worst] / after.residual_norms[worst])
    delivered = math.log(2 * gain) / promised if gain > 1 and promised > 0 else 0.0
    return min(max(delivered**2, 0.02), 0.7)


def _whole(degree: float) -> int:
    return max(1, math.ceil(degree))

"""Chebyshev-filtered subspace iteration (Zhou, Saad, Tiago and Chelikowsky 2006).

Nearly all of its work is products, with a handful of Rayleigh-Ritz steps in between. That wins
wherever a product costs less than orthogonalising against a Krylov basis.
"""

import math
from collections.abc import Iterator
from typing import Any

from anyeig._base.backend import Array
from anyeig._base.matrix import indices, select
from anyeig._krylov.goal import Goal, Ritz
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.subspace import full_basis, rayleigh_ritz
from anyeig._partial.polynomial import LEAST_SINGLE_GAP, Band, Filter, Polynomials
from anyeig._partial.spectrum import STEPS, survey

_SINGLE_EPS = 2.0**-23
# The next six were chosen by counting products and rounds on grids, graphs and dense random
# matrices of 2e3 to 1e5 rows.
_FIRST_GAIN = 1e4  # of the lowest eigenvector, in the filter on random columns
_FIRST_DEGREE = 64
_FIRST_SHRINKAGE = 0.25
_DEGREE_GROWTH = 4  # at most, from round to round: early Ritz values misjudge the gap
_OVERSHOOT = 3.0  # one more round costs more than a longer filter
_MAX_SWAMPING = 1e4  # of a column by lower eigenvectors, which Rayleigh-Ritz must undo
# Past the surveyed end of the spectrum, relative to the band. It costs 1.5% more products.
_MARGIN = 0.03
# A block that stalls inside a cluster doubles, up to this factor and this many entries (1 GB).
_MAX_WIDENING, _MAX_ENTRIES = 8, 2**27


def chebyshev_steps(pencil: Pencil, goal: Goal, m: int, warm: Array | None) -> Iterator[Ritz]:
    """Yield ever better Ritz pairs, m or more of them."""
    xp, polynomials, n = pencil.xp, Polynomials(pencil), pencil.n
    steps = STEPS if pencil.matvecs_left > STEPS + 4 * m else 4
    spectrum = survey(pencil, pencil.a, steps)
    pencil.raise_norm(spectrum.norm)
    widest = min(n, _MAX_WIDENING * m, _MAX_ENTRIES // n)
    ceiling, band, degree = spectrum.ceiling, None, _FIRST_DEGREE // _DEGREE_GROWTH
    if warm is not None:
        x = full_basis(pencil, warm, m)
    else:
        lowest = spectrum.nodes[0]
        low = min(spectrum.quantile(2 * m / n), (lowest + ceiling) / 2)
        band = _band(pencil, max(low, lowest + 1e-3 * (ceiling - lowest)), ceiling)
        x, degree = _filter_random(polynomials, band, lowest, m, _FIRST_DEGREE)
    ritz, shrinkage = rayleigh_ritz(pencil, goal, x), _FIRST_SHRINKAGE

    while True:
        yield ritz
        m = ritz.values.shape[0]
        last = float(ritz.values[min(goal.watched, m) - 1])
        top, top_residual = float(ritz.values[-1]), float(ritz.residual_norms[-1])
        is_stuck = band is not None and shrinkage < 0.1 and top_residual < (band.low - top) / 100
        if band is not None and is_stuck and 2 * m <= widest and pencil.matvecs_left > 8 * m:
            # The residuals show a cluster that is too tight to split, so take in all of it.
            x, _ = _filter_random(polynomials, band, top, m, degree)
            ritz = rayleigh_ritz(pencil, goal, xp.concat([ritz.vectors, x], axis=1))
            shrinkage = 1.0
            continue

        # If the block ends among copies of one value, its top is no place for the band to begin.
        room = top_residual / 2 if band is None else shrinkage * (band.low - last)
        ceiling = max(ceiling, top + top_residual)
        band = _band(pencil, max(top, last + room), ceiling)
        n_locked = int(xp.argmax(xp.astype(ritz.excess > 1, xp.int8)))
        chosen = _choose(pencil, goal, ritz, band, n_locked, _DEGREE_GROWTH * degree)
        degree = max(degree, chosen.degree)
        before, ritz = (
            ritz,
            rayleigh_ritz(pencil, goal, _filtered(polynomials, chosen, ritz, n_locked)),
        )
        shrinkage = _shrinkage(xp, goal, chosen, before, ritz)


def _band(pencil: Pencil, low: float, ceiling: float) -> Band:
    rounding = pencil.eps * pencil.norm_a
    low, ceiling = low + 4 * rounding, max(low, ceiling)
    return Band(low, ceiling + _MARGIN * (ceiling - low) + 128 * rounding)


def _filter_random(
    polynomials: Polynomials, band: Band, lowest: float, m: int, cap: int
) -> tuple[Array, int]:
    """Filter random columns, whose own Ritz values would say nothing. Also return the degree."""
    pencil, xp = polynomials.pencil, polynomials.pencil.xp
    x = pencil.draw(m)
    residuals = pencil.a(x) - lowest * x
    shifts = xp.full_like(xp.real(x[0, :]), lowest)
    degree = math.log(_FIRST_GAIN) / float(band.rates(xp, shifts)[0])
    degree = _affordable(pencil, min(degree, cap), m)
    chosen = Filter(band, degree, _suits_single(pencil, band.low - lowest), degree)
    return x + polynomials.change(chosen, shifts, residuals), degree


def _filtered(polynomials: Polynomials, chosen: Filter, ritz: Ritz, n_locked: int) -> Array:
    """Filter the Ritz vectors after the first few, which have converged."""
    if n_locked == 0:
        return ritz.vectors + polynomials.change(chosen, ritz.values, ritz.residuals)
    locked, active = ritz.vectors[:, :n_locked], ritz.vectors[:, n_locked:]
    change = polynomials.change(
        chosen, ritz.values[n_locked:], ritz.residuals[:, n_locked:], locked
    )
    return polynomials.pencil.xp.concat([locked, active + change], axis=1)


def _choose(pencil: Pencil, goal: Goal, ritz: Ritz, band: Band, n_locked: int, cap: int) -> Filter:
    """Return the longest filter that is both needed and safe."""
    xp, m = pencil.xp, ritz.values.shape[0]
    watched = slice(n_locked, min(goal.watched, m))
    depths = band.low - ritz.values
    gap = float(xp.min(depths[watched]))
    in_single = _suits_single(pencil, gap)
    eps = _SINGLE_EPS if in_single else pencil.eps
    rates = band.rates(xp, ritz.values) + pencil.eps

    needed = float(xp.max(xp.log(2 * _OVERSHOOT * ritz.excess[watched] + 1) / rates[watched]))
    useful = math.log(max(gap / pencil.norm_a / eps, 100)) / float(xp.min(rates[watched]))
    # Other columns hold an eigenvector to about the error of its Ritz vector.
    errors = xp.clip(ritz.residual_norms / (xp.abs(depths) + eps * pencil.norm_a), eps, 1.0)
    true_rates = band.rates(xp, ritz.values - errors * ritz.residual_norms) + pencil.eps
    safe = float(xp.min((xp.log(_MAX_SWAMPING / errors) / true_rates)[n_locked:]))
    degree = _affordable(pencil, min(needed, useful, safe, cap), m)
    segment = float(xp.min((-xp.log(errors) / rates)[:n_locked])) if n_locked else degree
    return Filter(band, degree, in_single, max(1, int(segment)))


def _suits_single(pencil: Pencil, gap: float) -> bool:
    return gap > LEAST_SINGLE_GAP * pencil.norm_a and not pencil.terms.operators


def _affordable(pencil: Pencil, degree: float, m: int) -> int:
    """Round a degree up, but leave products for the Rayleigh-Ritz step."""
    return max(1, int(min(math.ceil(degree), pencil.matvecs_left / m - 1)))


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

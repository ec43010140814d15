"""Chebyshev-filtered subspace iteration (Zhou, Saad, Tiago and Chelikowsky 2006).

Nearly all of its work is products, with a handful of Rayleigh-Ritz steps in between. That wins
wherever a product costs less than orthogonalising against a Krylov basis.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from anyeig._base.backend import Array, device
from anyeig._base.matrix import adjoint, diagonal, indices, is_complex, real, select
from anyeig._krylov.bases import is_accurate, small_eigh, whitening
from anyeig._krylov.columns import project_out
from anyeig._krylov.operators import Recurrence
from anyeig._krylov.terms import Terms
from anyeig._partial.pencil import SURVEY_STEPS, Goal, Pencil, Ritz

# A filter's relative error is about eps over the relative gap. Below this, use double precision.
LEAST_SINGLE_GAP = 1e-5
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


class Band(NamedTuple):
    """The part of the spectrum that the filter damps."""

    low: float
    high: float

    @property
    def radius(self) -> float:
        return (self.high - self.low) / 2

    def rates(self, xp: Any, values: Array) -> Array:
        """Return ρ, where T_d(t(value)) = cosh(d·ρ); zero inside the band."""
        depth = (self.low - values) / (2 * self.radius)
        return 2 * xp.asinh(xp.sqrt(select(xp, depth > 0, depth)))


class Filter(NamedTuple):
    band: Band
    degree: int
    in_single: bool
    segment: int  # steps after which locked vectors must be projected out again


class Polynomials:
    """Applies Chebyshev polynomials of one matrix to approximate eigenvectors.

    With t(A) = (centre − A)/radius, column x with shift θ becomes T_d(t(A)) x / T_d(t(θ)). The
    recurrence runs on the change z of x, driven by the residual (A − θ) x. Rounding errors are then
    relative to z, so single precision serves a double precision solve at half the memory traffic.
    """

    def __init__(self, pencil: Pencil) -> None:
        self.pencil = pencil

    @functools.cached_property
    def _single(self) -> Terms:
        xp, terms = self.pencil.xp, self.pencil.terms
        dtype = xp.complex64 if is_complex(xp, terms.like) else xp.float32
        return terms.map(lambda x: xp.astype(x, dtype))

    def change(
        self, chosen: Filter, shifts: Array, residuals: Array, locked: Array | None = None
    ) -> Array:
        """Return what the filter adds to columns, from their residuals for the shifts."""
        pencil, xp, band = self.pencil, self.pencil.xp, chosen.band
        terms = self._single if chosen.in_single and pencil.eps < 1e-10 else pencil.terms
        dtype, real_dtype = terms.like.dtype, real(xp, terms.like).dtype
        gains, dampings = _coefficients(xp, band, shifts, chosen.degree)
        # The recurrence multiplies by A itself, so the sign moves into its constants.
        gains = xp.astype(pencil.signed(gains), real_dtype)
        dampings = xp.astype(dampings, real_dtype)
        source = pencil.signed(xp.astype(residuals, dtype, copy=False))
        centre = pencil.sign * (band.low + band.radius)
        locked = None if locked is None else xp.astype(locked, dtype)

        z = previous = xp.zeros_like(source)
        for first in range(0, chosen.degree, chosen.segment):
            if first and locked is not None:
                z, previous = project_out(xp, z, locked), project_out(xp, previous, locked)
            steps = slice(first, min(first + chosen.segment, chosen.degree))
            recurrence = Recurrence(source, centre, gains[steps, :], dampings[steps, :])
            z, previous = recurrence.run(terms.product, z, previous)
        pencil.n_matvecs += chosen.degree * residuals.shape[1]
        return xp.astype(z, residuals.dtype, copy=False)


def _coefficients(xp: Any, band: Band, shifts: Array, degree: int) -> tuple[Array, Array]:
    """Return the gains and dampings, from the ratios σⱼ = Tⱼ/Tⱼ₊₁ at each shift."""
    rates = band.rates(xp, shifts)
    steps = xp.arange(degree + 1, dtype=shifts.dtype, device=device(shifts))[:, None]
    tails = 1 + xp.exp(-2 * steps * rates)
    ratios = xp.exp(-rates) * tails[:-1, :] / tails[1:, :]
    gains = xp.concat([ratios[:1, :], 2 * ratios[1:, :]], axis=0) / -band.radius
    dampings = xp.concat([0 * ratios[:1, :], ratios[1:, :] * ratios[:-1, :]], axis=0)
    return gains, dampings


def chebyshev_steps(pencil: Pencil, goal: Goal, m: int, warm: Array | None) -> Iterator[Ritz]:
    """Yield ever better Ritz pairs, m or more of them."""
    xp, polynomials, n = pencil.xp, Polynomials(pencil), pencil.n
    steps = SURVEY_STEPS if pencil.matvecs_left > SURVEY_STEPS + 4 * m else 4
    spectrum = pencil.survey(pencil.a, steps)
    pencil.raise_norm(spectrum.norm)
    widest = min(n, _MAX_WIDENING * m, _MAX_ENTRIES // n)
    ceiling, band, degree = spectrum.ceiling, None, _FIRST_DEGREE // _DEGREE_GROWTH
    if warm is not None:
        x = pencil.full_basis(warm, m)
    else:
        lowest = spectrum.nodes[0]
        low = min(spectrum.quantile(2 * m / n), (lowest + ceiling) / 2)
        band = _band(pencil, max(low, lowest + 1e-3 * (ceiling - lowest)), ceiling)
        x, degree = _filter_random(polynomials, band, lowest, m, _FIRST_DEGREE)
    ritz, shrinkage = _rayleigh_ritz(pencil, goal, x), _FIRST_SHRINKAGE

    while True:
        yield ritz
        m = ritz.values.shape[0]
        last = float(ritz.values[min(goal.watched, m) - 1])
        top, top_residual = float(ritz.values[-1]), float(ritz.residual_norms[-1])
        is_stuck = band is not None and shrinkage < 0.1 and top_residual < (band.low - top) / 100
        if band is not None and is_stuck and 2 * m <= widest and pencil.matvecs_left > 8 * m:
            # The residuals show a cluster that is too tight to split, so take in all of it.
            x, _ = _filter_random(polynomials, band, top, m, degree)
            ritz = _rayleigh_ritz(pencil, goal, xp.concat([ritz.vectors, x], axis=1))
            shrinkage = 1.0
            continue

        # If the block ends among copies of one value, its top is no place for the band to begin.
        room = top_residual / 2 if band is None else shrinkage * (band.low - last)
        ceiling = max(ceiling, top + top_residual)
        band = _band(pencil, max(top, last + room), ceiling)
        n_locked = int(xp.argmax(xp.astype(ritz.excess > 1, xp.int8)))
        chosen = _choose(pencil, goal, ritz, band, n_locked, _DEGREE_GROWTH * degree)
        degree = max(degree, chosen.degree)
        before = ritz
        ritz = _rayleigh_ritz(pencil, goal, _filtered(polynomials, chosen, ritz, n_locked))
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


def _rayleigh_ritz(pencil: Pencil, goal: Goal, x: Array) -> Ritz:
    """Return the Ritz pairs of a standard problem in the span of any m columns."""
    backend, xp, m = pencil.backend, pencil.xp, x.shape[1]
    gram = adjoint(xp, x) @ x
    transform, least = whitening(backend, gram, xp.sqrt(diagonal(xp, gram)), pencil.eps)
    if transform.shape[1] < m or not is_accurate(least, pencil.eps):
        x, transform = pencil.full_basis(x @ transform, m), None
    ax = pencil.a(x)
    projected = adjoint(xp, x) @ ax
    if transform is None:
        values, rotation = small_eigh(backend, projected)
    else:
        # Well-conditioned columns are orthonormalised and rotated by one product.
        values, rotation = small_eigh(backend, adjoint(xp, transform) @ projected @ transform)
        rotation = transform @ rotation
    x = x @ rotation
    return goal.measure(pencil, values, x, ax @ rotation - x * values)

"""Apply a Chebyshev polynomial of the matrix to approximate eigenvectors.

With t(A) = (centre − A)/radius, column x with shift θ becomes T_d(t(A)) x / T_d(t(θ)). The
recurrence runs on the change z of x, driven by the residual (A − θ) x. Rounding errors are then
relative to z, so single precision serves a double precision solve at half the memory traffic.
"""

import functools
from typing import Any, NamedTuple

from anyeig._base.backend import Array, device
from anyeig._base.matrix import is_complex, real, select
from anyeig._krylov.columns import project_out
from anyeig._krylov.operators import Recurrence
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.terms import Terms

# A filter's relative error is about eps over the relative gap. Below this, use double precision.
LEAST_SINGLE_GAP = 1e-5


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
    """Applies filters of one matrix."""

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
        gains, dampings = (
            xp.astype(pencil.signed(gains), real_dtype),
            xp.astype(dampings, real_dtype),
        )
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

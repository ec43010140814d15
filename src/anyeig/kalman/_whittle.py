"""A stand-in for the likelihood whose cost does not grow with N: Whittle's, with its ends.

Bend time into a circle, and let the state jump by a free δ where the ends meet. That is the model
with a diffuse start, and given δ its frequencies are independent. At each, the rows L that
annihilate [A − z; C] remove the state from the disturbances (G w, v). What is left has the
covariance S = L Ω Lᴴ, which is finite at a pole.

The approximations are those of `periodogram` and `_fill_gaps`, and that every start is diffuse.
"""

import math

from anyeig._base.backend import Array
from anyeig._base.matrix import adjoint, diagonal, identity, select
from anyeig.kalman._blocks import concat, eye, in_blocks, outer
from anyeig.kalman._objective import Point
from anyeig.kalman._parameters import Parameters
from anyeig.kalman._periodogram import periodogram
from anyeig.kalman._series import Series
from anyeig.kalman._smoother import Smoother

# The frequencies lie this far, times 1/N, off the unit circle, where a season has its poles.
OFFSET = 0.1
# S and the information on δ get this share of their size, which lifts them above rounding.
FLOOR = 1e-12
# The information on a jump that no output sees.
LEAST_INFORMATION = 1e-3
# Starts are evaluated together until an array holds this many numbers. That bounds the memory.
BLOCK_ELEMENTS = 500_000


class Spectrum:
    """The stand-in for a series. The noise of `smoother` matters only for what fills the gaps."""

    def __init__(self, series: Series, space: Parameters, smoother: Smoother) -> None:
        self._space, self._n_steps = space, series.n_steps
        xp, n, p = series.xp, series.n, series.p
        disturbances, self._added = _fill_gaps(series, smoother)
        z, self._count, mean, scatter = periodogram(xp, disturbances, series.a)
        dynamics = xp.astype(series.dynamics, z.dtype)[..., None, :, :]
        pencil = dynamics - (1 + OFFSET / series.n_steps) * z * eye(xp, z, n + p, n)
        rows = adjoint(xp, xp.linalg.qr(pencil, mode="complete")[0][..., n:])
        shaping = xp.astype(series.shaping, z.dtype)[..., None, :, :]
        self._response = concat(xp, [rows[..., :n] @ shaping, rows[..., n:]], axis=-1)
        self._jump, self._mean = rows[..., :n], rows @ mean
        self._scatter = rows @ scatter @ adjoint(xp, rows)

    def at(self, starts: Array) -> Point:
        """Evaluate parameters stacked along the first axis like `Objective.at`, less a constant."""
        each = math.prod(self._mean.shape[:-2]) * self._space.order**2
        blocks = in_blocks(starts, each, BLOCK_ELEMENTS)
        return Point(*map(self._space.xp.concat, zip(*map(self._at, blocks), strict=True)))

    def information(self) -> Array:
        """Return the expected information where Q and R are the identity."""
        xp, response = self._space.xp, self._response
        precision = adjoint(xp, response) @ xp.linalg.solve(
            response @ adjoint(xp, response), response
        )
        return self._space.trace_form(self._count * precision, precision)

    def unfilled(self, parameters: Array) -> Array:
        """Take from R the noise that the filling of the gaps has added."""
        space, xp = self._space, self._space.xp
        matrix = space.matrix(parameters)
        added = self._added @ eye(xp, matrix, self._added.shape[-1], space.order, k=space.n_noises)
        variances = diagonal(xp, matrix)
        kept = select(xp, added[..., 0, :] < variances, 1 - added[..., 0, :] / variances)
        return space.vector(matrix * outer(xp.sqrt(kept)))

    def _at(self, parameters: Array) -> Point:
        space, xp, count, jump = self._space, self._space.xp, self._count, self._jump
        variances, vectors = space.eigh(parameters)
        variances = xp.abs(variances)[..., None, :]
        response = self._response @ xp.astype(vectors, jump.dtype)[..., None, :, :]
        spectrum = (response * variances[..., None, :]) @ adjoint(xp, response)
        size = diagonal(xp, spectrum) + xp.mean(variances, axis=-1, keepdims=True) / self._n_steps
        spectrum = (
            spectrum + identity(xp, spectrum) * select(xp, size > 0, FLOOR * size, 1.0)[..., None]
        )
        precision = xp.linalg.inv(spectrum)

        pull = count * adjoint(xp, precision @ jump)
        known = self._total(pull @ jump)
        ridge = FLOOR * diagonal(xp, known) + LEAST_INFORMATION
        known = known + identity(xp, known) * ridge[..., None]
        doubt = xp.astype(xp.linalg.inv(known), jump.dtype)[..., None, :, :]
        delta = doubt @ xp.astype(self._total(pull @ self._mean), jump.dtype)[..., None, :, :]
        rest = self._mean - jump @ delta
        scatter = self._scatter + count * rest * adjoint(xp, rest)

        weights, link = precision @ response, pull @ response
        response_precision = adjoint(xp, response) @ weights
        seen = adjoint(xp, weights) @ scatter @ weights
        expected = self._total(
            count * response_precision - adjoint(xp, link) @ doubt @ link / count
        )
        freedom = xp.sum(diagonal(xp, expected) * variances[..., 0, :], axis=-1)
        scale = xp.sum(self._total(precision * scatter.mT), axis=(-2, -1)) / freedom
        log_det = 2 * xp.sum(count[..., 0, 0] * xp.linalg.slogdet(spectrum)[1], axis=-1)
        value = -(log_det + xp.linalg.slogdet(known)[1] + freedom * xp.log(scale)) / 2
        scale = scale[..., None, None]
        score = space.vector((self._total(seen) / scale - expected) / (2 * scale))
        information = space.trace_form(seen, response_precision) / scale**3
        axes = space.principal_axes(vectors)
        return Point(parameters * scale[..., 0], value, axes, score, information)

    def _total(self, x: Array) -> Array:
        """Sum over the nodes and their conjugates."""
        return 2 * self._space.xp.real(self._space.xp.sum(x, axis=-3))


def _fill_gaps(series: Series, smoother: Smoother) -> tuple[Array, Array]:
    """Return the disturbances of a series without gaps, and the variance added to each output.

    Smoothed values alone would pass for process noise. So the error with which the others predict
    an observed value is weighted by 1/share. Scattered gaps then only add white noise.
    """
    xp, n, disturbances = series.xp, series.n, smoother.disturbances()
    if series.observed is None:
        return disturbances, xp.zeros_like(series.counts)[..., None, :]
    observed = series.sharing.expand(series.observed[..., None])[..., 0]
    # A long gap says nothing about the values far from it.
    pairs = xp.sum(observed * xp.roll(observed, 1, axis=-2), axis=-2)
    share = xp.maximum(pairs / series.counts, series.counts / series.n_steps)
    errors, odds = smoother.prediction_errors(), (1 / share - 1)[..., None, :]
    variance = (
        xp.sum(errors**2, axis=-2, keepdims=True) * odds / (share * series.n_steps)[..., None, :]
    )
    return disturbances + (errors * odds) @ eye(xp, errors, series.p, n + series.p, k=n), variance

"""Solve a series under one noise in O(N): its states, likelihood, derivatives and steady gain."""

import math

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import diagonal, epsilon, from_basis, identity, may_hold, select, to_basis
from anyeig.kalman._algebra import (
    block_diagonal,
    flatten,
    gramian,
    has_spread,
    in_parts,
    inner,
    pad,
)
from anyeig.kalman._chain import Alike, Chain, Group
from anyeig.kalman._series import Noise, Series, TimeSteps

# Directions are solved together until their sources hold this many numbers. That bounds the
# memory; on three fits of 10⁴ steps, CPU time was within 15% from 2e4 to 1e6.
MOST_SOURCES = 50_000
# Outputs whose noises are this close to perfectly correlated leave two or three digits.
DEGENERATE = 1e-13
# Π is at least this share of R: well above rounding, and too small to cause any.
LEAST_SHIFT = 1e-13
# Sensors are precise if R is below this share of the outputs' noise in some direction. On 12
# systems with more outputs than noises, the error for each value was up to 5e-5 at 1e-8, and up
# to 4 at 1e-10.
PRECISE = 1e-5
# The most that rounding may change the log-likelihood by, for each observed value.
ACCURACY = 1e-5
# This multiple of the noise is rounded differently, and pivoted alike.
NUDGE = 0.99

# States are nearly dependent if their correlation matrix has an eigenvalue below this.
DEPENDENT = 1e-4

# 8¹¹ steps. Only a filter with a pole on the unit circle has not forgotten its start by then.
GROUP_SIZE, MAX_JOINS = 8, 11


class Smoother:
    """A series smoothed under one noise model, which should be `normalized`.

    Attributes
    ----------
    log_det, squares : ln det P and Yᵀ P⁻¹ Y, in standard units. NaN if P is singular.
    """

    def __init__(self, series: Series, noise: Noise) -> None:
        self._series, self.noise = series, noise
        backend, xp, n = series.backend, series.xp, series.n
        shift = _state_shift(series, noise)
        self._frame = frame = _state_frame(backend, shift)
        # Without some noise of its own, an unstable state would overflow in a long segment.
        trace = xp.sum(diagonal(xp, backend.detach(noise.step))[..., n:], axis=-1)
        shift = shift + identity(xp, shift) * (LEAST_SHIFT * trace[..., None, None])
        self._steps = steps = TimeSteps(
            backend, series.dynamics, noise.step, shift, series.sharing, series.observed, frame
        )
        start = to_basis(xp, block_diagonal(xp, frame, frame), series.prior(noise.start - shift))
        self._chain = Chain(series.grouping, steps.forms, start)
        self.log_det = self._chain.log_det + steps.log_det

        self._unknowns, self._adjoints, self._first = self._solve(
            series.sources, series.start_source
        )
        self._products = Noise(self._adjoints.mT @ self._adjoints, self._first.mT @ self._first)
        # As a sum of squared disturbances, this has no cancellation.
        self.squares = self._along(noise, self._products)

    def states(self) -> Array:
        """Return a path that is close to the smoothed states."""
        return self._unknowns[..., : self._series.n] @ self._frame.mT

    def disturbances(self) -> Array:
        """Return the smoothed (G w, v) of each step."""
        return self._adjoints @ self.noise.step

    def prediction_errors(self) -> Array:
        """Return about how far each observed output is from what all the others predict."""
        series, xp, n = self._series, self._series.xp, self._series.n
        total = self._steps.adjoint_variance(self._chain.inverse_blocks())
        variance = diagonal(xp, total)[..., n:] / series.counts
        return self._adjoints[..., n:] / select(xp, variance > 0, variance, 1.0)[..., None, :]

    def score_terms(self, directions: Noise) -> tuple[Array, Array]:
        """Return Yᵀ P⁻¹ Ṗ P⁻¹ Y and tr(P⁻¹ Ṗ). The score is half their difference."""
        step = self._steps.adjoint_variance(self._chain.inverse_blocks())
        variances = Noise(step, from_basis(self._series.xp, self._frame, self._chain.start_block))
        return self._along(directions, self._products), self._along(directions, variances)

    def information(self, directions: Noise, columns: Noise) -> Array:
        """Return ½ Yᵀ P⁻¹ Ṗᵢ P⁻¹ Ṗⱼ P⁻¹ Y, with `directions` i and `columns` j stacked first.

        This is the average of the observed and the expected information (the AI matrix of
        REML). It is semidefinite, and a row costs one solve with the factors at hand.
        """
        xp = self._series.xp
        each = math.prod(self._adjoints.shape)
        step_products, start_products = [], []
        parts = [in_parts(x, each, MOST_SOURCES) for x in directions]
        for step, start in zip(*parts, strict=True):
            _, adjoints, first = self._solve(self._adjoints @ step, self._first @ start)
            step_products.append(self._adjoints.mT @ adjoints)
            start_products.append(self._first.mT @ first)
        by_steps, by_start = (
            xp.moveaxis(flatten(xp, xp.concat(products)), 0, -2)
            @ xp.moveaxis(flatten(xp, direction), 0, -1)
            for products, direction in zip((step_products, start_products), columns, strict=True)
        )
        return (by_steps + by_start) / 2

    def _solve(self, sources: Array, start_source: Array) -> tuple[Array, Array, Array]:
        """Return the chain's unknowns, each step's adjoint, and that of the first state."""
        unknowns, first = self._chain.solve(self._steps.loads(sources), start_source @ self._frame)
        return unknowns, self._steps.adjoints(unknowns, sources), first @ self._frame.mT

    def _along(self, noise: Noise, moments: Noise) -> Array:
        xp = self._series.xp
        return inner(xp, noise.step, moments.step) + inner(xp, noise.start, moments.start)


def normalized(series: Series, noise: Noise) -> tuple[Noise, Array]:
    """Return the noise divided by its size, and that. Pivoting needs it near the ties of one."""
    xp = series.xp
    size = xp.mean(diagonal(xp, series.backend.detach(noise.step)), axis=-1)
    size = select(xp, size > 0, size, 1.0)
    return Noise(*(x / size[..., None, None] for x in noise)), size


def _state_shift(series: Series, noise: Noise) -> Array:
    """Return Π, the noise that n steps leave in the state: by then it has reached the outputs."""
    n = series.n
    shift = gramian(series.xp, series.a, noise.step[..., :n, :n], n)
    return series.backend.detach(shift)


def _state_frame(backend: Backend, covariance: Array) -> Array:
    """Return orthogonal axes along which the states are far from dependent.

    Elimination is indifferent to a variance that is tiny along an axis, but loses the square of
    the condition number to one that is not. The given axes stay if they can, since the growth of
    a trend usually follows them.
    """
    xp = backend.xp
    unit = identity(xp, covariance)
    if covariance.shape[-1] == 1:
        return unit
    dependent = ~has_spread(backend, covariance, DEPENDENT, -1e-300)  # a zero variance passes
    if not may_hold(backend, dependent):
        return unit
    dependent = dependent & xp.all(xp.isfinite(covariance), axis=(-2, -1))
    dependent = dependent[..., None, None]
    axes = backend.eigh(xp.where(dependent, covariance, unit), vectors=True)[1]
    return xp.where(dependent, axes, unit)


def steady_gain(series: Series, noise: Noise) -> Array:
    """Return P Cᵀ (C P Cᵀ + R)⁻¹ in standard units, P being the error of the predicted state.

    That is the limit of ever longer segments.
    """
    xp, n = series.xp, series.n
    eps = epsilon(xp, noise.step)
    noise, _ = normalized(series, noise)
    # An unstable state that no noise reaches would get no gain, and the filter would diverge.
    trace = identity(xp, series.a) * (eps * diagonal(xp, noise.step)[..., None, :n] + eps**2)
    noise = Noise(noise.step + pad(xp, trace, 0, series.p), noise.start)
    shift = _state_shift(series, noise)
    frame, one = _state_frame(series.backend, shift), Alike(xp, shift, 1)
    form = TimeSteps(series.backend, series.dynamics, noise.step, shift, one, None, frame).forms
    group = Group(series.backend, form, n, GROUP_SIZE)
    for _ in range(MAX_JOINS):
        memory = form[..., n:, :n]
        if xp.all(inner(xp, memory, memory) < eps):
            break
        form = group.eliminate(group.assemble(form)).form[..., None, :, :]
    cross = series.c @ (from_basis(xp, frame, form[..., 0, n:, n:]) + shift)
    gain = xp.linalg.solve(cross @ series.c.mT + noise.step[..., n:, n:], cross).mT
    return select(xp, ~series.untracked[..., None], gain, xp.nan)


def is_degenerate(
    series: Series, noise: Noise, share: Array | float = DEGENERATE, floor: Array | float = 0.0
) -> Array:
    """Tell where a combination of the outputs has less than a `share` of their noise + `floor`."""
    return ~has_spread(series.backend, _output_noise(series, noise), share, floor)


def is_swamped(series: Series, noise: Noise, smoother: Smoother | None = None) -> Array:
    """Tell where rounding spoils the likelihood of this noise. `smoother` saves one pass.

    Precise sensors can cause that, by far more than any condition number at hand predicts. So
    the series is smoothed again, with a multiple of the noise: only the rounding is new.
    """
    backend, xp, n = series.backend, series.xp, series.n
    least = PRECISE * diagonal(xp, _output_noise(series, noise))
    in_doubt = ~has_spread(backend, noise.step[..., n:, n:], 0.0, least)
    if not may_hold(backend, in_doubt):
        return in_doubt
    noise, size = normalized(series, noise)
    first = smoother or Smoother(series, noise)
    second = Smoother(series, Noise(*(NUDGE * x for x in noise)))
    change = second.log_det - series.freedom * math.log(NUDGE) - first.log_det
    change = change + (NUDGE * second.squares - first.squares) / size
    # Data that the model cannot explain make the log-likelihood huge, and its error with it.
    extent = series.n_observed + xp.abs(first.squares) / size
    return in_doubt & ~(xp.abs(change) <= ACCURACY * extent)


def _output_noise(series: Series, noise: Noise) -> Array:
    n = series.n
    return series.c @ _state_shift(series, noise) @ series.c.mT + noise.step[..., n:, n:]


def gaussian_log_density(count: Array, log_det: Array, squares: Array) -> Array:
    return -(count * math.log(2 * math.pi) + log_det + squares) / 2

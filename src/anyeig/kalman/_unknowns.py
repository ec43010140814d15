"""What no finite variance describes: a diffuse or very wide first state, and an intercept.

The filter starts from a modest covariance, and each unknown δ adds a column to it: how the states
and the innovations respond to that unknown. The innovations are then a linear regression on δ.
This is the augmented filter of P. de Jong (1991).
"""

from typing import Any, NamedTuple

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import diagonal, hermitian_part, identity, may_hold, select
from anyeig._filter.algebra import (
    concat,
    eye,
    gram,
    has_spread,
    left_divide,
    null_projector,
    outer,
    pad,
    reciprocal,
    sandwich,
    transposed,
    zeros,
)
from anyeig.kalman._series import UNSEEN, Noise, Series

# A given variance is an unknown's if it is this many times the natural one.
WIDE = 100.0
# Beyond this condition number, the normal equations are solved again for their residuals.
ILL_CONDITIONED, PASSES = 1e4, 3


class Prior(NamedTuple):
    """The first state is mean + δ `columns` + noise of this covariance.

    δ has the precision diag(`metric`) / κ. Here κ is 1, or where `is_flat` grows without bound.
    """

    covariance: Array
    columns: Array  # None if there are no unknowns of the state
    metric: Array
    is_flat: Array


class Inference(NamedTuple):
    """What some information tells of δ, in the limit. Each matrix is k × k."""

    doubt: Array  # the finite part of its covariance
    unseen: Array  # rows that span the directions of infinite variance; None if there are none
    log_det: Array  # what δ adds to ln det P, less ln κ for each direction in `used`
    used: Array  # how many directions of a flat δ are determined


def prior_of(series: Series, noise: Noise, spread: Array) -> Prior:
    xp, given = series.xp, series.model.covariance
    if given is not None:
        return _given_prior(series.backend, hermitian_part(xp, given), spread)
    if series.is_diffuse is None:
        return Prior(noise.start, None, None, None)
    natural = select(
        xp, series.is_diffuse[..., None, None], identity(xp, spread) * spread[..., None]
    )
    # The prior is κ I in the caller's units of the state.
    return Prior(noise.start + natural, xp.sqrt(natural), spread, xp.ones_like(series.is_diffuse))


def _given_prior(backend: Backend, given: Array, spread: Array) -> Prior:
    """Leave to the unknowns what a covariance has beyond the natural size, if that is much."""
    xp, fixed = backend.xp, backend.detach(given)
    variances = diagonal(xp, fixed)
    is_wide = xp.any(variances > WIDE * spread, axis=-1)
    if not may_hold(backend, is_wide):
        return Prior(given, None, None, None)
    scale = xp.sqrt(reciprocal(xp, variances))
    values, vectors = backend.eigh(fixed * outer(scale), vectors=True)
    roots = (
        transposed(xp, vectors / scale[..., None])
        * xp.sqrt(select(xp, values > 0, values))[..., None]
    )
    sizes = xp.sum(roots**2 / spread[..., None, :], axis=-1)
    sizes = select(xp, sizes > WIDE, sizes, 1.0)
    roots = roots / xp.sqrt(sizes)[..., None]
    # The excess is a constant, so derivatives pass through what is left.
    covariance = gram(xp, roots) + (given - fixed)
    columns = select(xp, sizes[..., None] > 1, roots)
    return Prior(covariance, columns, reciprocal(xp, sizes - 1), xp.zeros_like(is_wide))


def infer(
    backend: Backend, information: Array, metric: Array, is_flat: Array, size: Array = None
) -> Inference:
    """Invert the information, which includes a prior that is not flat.

    What is rounding error is judged against the diagonal `size`, by default its own.
    """
    xp, unit = backend.xp, identity(backend.xp, information)
    size = diagonal(xp, information) if size is None else size
    scale = (backend.detach(size) + UNSEEN) ** -0.5
    scaled = information * outer(scale)
    log_det = -xp.sum(xp.log(scale**2) + xp.log(metric), axis=-1)
    flat, count = xp.astype(is_flat, scaled.dtype), scaled.shape[-1]
    if not may_hold(backend, ~has_spread(backend, scaled, 0.0, UNSEEN)):
        log_det = log_det + xp.linalg.slogdet(scaled)[1]
        return Inference(xp.linalg.inv(scaled) * outer(scale), None, log_det, flat * count)

    is_sound = xp.all(xp.isfinite(scaled), axis=(-2, -1))[..., None, None]
    null = null_projector(backend, xp.where(is_sound, backend.detach(scaled), unit), UNSEEN)
    inverse = left_divide(backend, scaled + null, unit)
    # Unlike the projector, these columns follow the null space as the information changes.
    basis = scale[..., None] * (inverse @ null)
    weighted = metric[..., None] * basis
    volume, rank = gram(xp, basis, weighted), xp.round(xp.sum(diagonal(xp, null), axis=-1))
    # Give the other directions a volume of the same order, whatever the units.
    own = backend.detach(diagonal(xp, volume))
    parts = diagonal(xp, null)
    is_mixed = (parts > UNSEEN) & (parts < 1 - UNSEEN)
    order = xp.max(select(xp, is_mixed, own), axis=-1)
    order = select(xp, order > 0, order, 1.0)
    volume = volume + order[..., None, None] * (unit - null)
    left_open = basis @ left_divide(backend, volume, transposed(xp, basis))
    doubt = sandwich(xp, unit - left_open * metric[..., None, :], inverse * outer(scale))
    log_det = log_det + xp.linalg.slogdet(scaled + null)[1] + xp.linalg.slogdet(volume)[1]
    return Inference(
        doubt + (1 - flat[..., None, None]) * left_open,
        flat[..., None, None] * null * (scale[..., None, :] / scale[..., None]),
        log_det - (count - rank) * xp.log(order),
        flat * (count - rank),
    )


class Regression:
    """Least squares for δ, brought up to date stretch by stretch.

    The first `n_states` unknowns belong to the state. The rest are an intercept, which has no
    prior: it is a parameter, and stays zero as far as a diffuse state can take its place.

    Attributes
    ----------
    estimate : of δ, as a row.
    pull : half the gradient of the sum of squares there.
    solver : a generalised inverse of `information`.
    inference : on the state's unknowns, with the intercept held fixed; None if there are none.
        If `is_restricted`, it is on all, and the intercept has a flat prior.
    """

    def __init__(
        self, series: Series, prior: Prior, n_intercepts: int, is_restricted: bool
    ) -> None:
        self._backend, self.prior, xp = series.backend, prior, series.xp
        self._is_restricted = is_restricted
        self._state_is_proper = series.model.covariance is not None
        self.n_states = 0 if prior.columns is None else prior.columns.shape[-2]
        count, like = self.n_states + n_intercepts, prior.covariance
        self.information = self.solver = zeros(xp, like, count, count)
        self.estimate = self.pull = zeros(xp, like, 1, count)
        self.inference: Any = None
        if self.n_states:
            precision = select(xp, ~prior.is_flat[..., None], prior.metric)
            self.information = pad(xp, identity(xp, like) * precision[..., None], 0, n_intercepts)

    def add(self, columns: Array, errors: Array) -> tuple[Array, Array]:
        """Take in rows of innovations. Return the change of δ, and that of the sum of squares."""
        xp, before = self._backend.xp, self.information
        self.information = before + columns @ transposed(xp, columns)
        self._solve()
        condition = diagonal(xp, self.information) * diagonal(xp, self.solver)
        shift, residuals = xp.zeros_like(self.estimate), errors
        for _ in range(PASSES if may_hold(self._backend, condition > ILL_CONDITIONED) else 1):
            pull = self.pull + shift @ before + residuals @ transposed(xp, columns)
            change = -pull @ self.solver
            # A difference of sums of squares would cancel where the series is far from zero.
            shift, residuals = shift + change, residuals + change @ columns
        earlier = xp.sum(shift * (2 * self.pull + shift @ before), axis=(-2, -1))
        self.estimate, self.pull = self.estimate + shift, pull + change @ self.information
        return shift, earlier + xp.sum(residuals**2, axis=(-2, -1))

    def _solve(self) -> None:
        backend, xp, k = self._backend, self._backend.xp, self.n_states
        whole, count = self.information, self.information.shape[-1]
        self.inference = infer(backend, whole[..., :k, :k], *self.prior[2:]) if k else None
        if count == k:
            self.solver = self.inference.doubt
            return
        both, self.intercept_information = _with_the_rest(backend, whole, self.inference)
        if k and self._state_is_proper:
            # Here the state stays at its prior, as far as the intercept can take its place.
            turned, p = xp.flip(whole, axis=(-2, -1)), count - k
            other, _ = _with_the_rest(backend, turned, infer_flat(backend, turned[..., :p, :p]))
            both = both._replace(doubt=xp.flip(other.doubt, axis=(-2, -1)))
        self.solver = both.doubt
        if self._is_restricted:
            self.inference = both


def infer_flat(backend: Backend, information: Array, size: Array = None) -> Inference:
    ones = backend.xp.ones_like(information[..., 0])
    return infer(backend, information, ones, ones[..., 0] > 0, size)


def _with_the_rest(
    backend: Backend, whole: Array, first: Inference | None
) -> tuple[Inference, Array]:
    """Extend an inference on the first unknowns to all. Also return the information on the rest."""
    if first is None:
        return infer_flat(backend, whole), whole
    xp, k, count = backend.xp, first.doubt.shape[-1], whole.shape[-1]
    lift = concat(xp, [-whole[..., k:, :k] @ first.doubt, eye(xp, whole, count - k)], axis=-1)
    information = sandwich(xp, lift, whole)
    rest = infer_flat(backend, information, diagonal(xp, whole)[..., k:])
    doubt = pad(xp, first.doubt, 0, count - k) + sandwich(xp, transposed(xp, lift), rest.doubt)
    return Inference(doubt, None, first.log_det + rest.log_det, first.used + rest.used), information

"""The log-likelihood as a function of the free parameters of Q and R, and their uncertainty."""

import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import diagonal, hermitian_part, identity, select
from anyeig._filter.algebra import (
    block_diagonal,
    eye,
    flatten,
    gram,
    matvec,
    null_projector,
    outer,
    reciprocal,
    sandwich,
    zeros,
)
from anyeig.kalman._filtering import Filter, gaussian_log_density
from anyeig.kalman._parameters import Parameters
from anyeig.kalman._series import Noise, Series, mean_over_time, typical
from anyeig.kalman._smoothing import Moments, Smoother

# This share of its diagonal lifts the information above its rounding errors.
RIDGE = 1e-11
# A unit of noise that adds less than this to the variance of the outputs adds only rounding.
HIDDEN = 1e-13
# Beside a known Q or R, all parameters may vanish. They count as no smaller than this.
LEAST_SIZE = 1e-4
LONG_HORIZON = 256  # steps, within which noise that is not hidden reaches the outputs

# An eigenvalue of the equilibrated information below this is rounding error.
FLAT = 1e-11
# A parameter takes part in a flat direction if it has this share of the squared length.
INVOLVED = 1e-8


class Point(NamedTuple):
    """Parameters, and the log-likelihood around them. Derivatives are along the rows of `axes`.

    Near a singular Q the information spans more than double precision can hold, unless the
    axes follow Q's eigenvectors.
    """

    parameters: Array
    value: Array
    axes: Array
    score: Array
    information: Array


class Objective:
    """Evaluates a batch of series, each at its own parameters or, if pooled, all at the same.

    Attributes
    ----------
    batch : the shape of the parameters' batch, which is all ones if they are pooled.
    units : for w and for v, the amplitudes in which the parameters are measured.
    is_homogeneous : whether all of P scales with the parameters.
    is_restricted : whether the intercepts are integrated out, and not maximised over.
    """

    def __init__(self, series: Series, space: Parameters, pool: bool, intercept: bool) -> None:
        self.series, self.space, self.pool, self.intercept = series, space, pool, intercept
        xp, model = series.xp, series.model
        self.batch = (1,) * len(model.batch) if pool else model.batch
        self.evaluations, self.n_observed = 0, self.total(series.n_observed)
        self.is_homogeneous = all(x is None for x in (model.q, model.r, model.covariance))
        self.is_restricted = intercept and pool and math.prod(model.batch) > 1
        units = _noise_unit(series), series.output_unit
        self.units = [self._shared(*x) for x in zip(units, space.structures, strict=True)]

        shape = space.count, *[1] * len(model.batch), space.order, space.order
        q, r = self.blocks(xp.reshape(space.basis, shape))
        basis = series.noise(q[..., None, :, :], r[..., None, :, :])._replace(q=q, r=r)
        self._rows = [xp.moveaxis(flatten(xp, x), 0, -2) for x in basis]
        self._orders = [x.shape[-1] for x in basis]
        self._known = None
        if model.q is not None or model.r is not None:
            given = (model.q, q.shape[-1]), (model.r, series.p)
            known = (zeros(xp, q, 1, i, i) if x is None else x for x, i in given)
            self._known = series.noise(*known)
        self._hidden = self._hidden_parameters()

    def total(self, x: Array, core: int = 0) -> Array:
        """Add up over the series that share their parameters. `core` axes follow the batch."""
        batch, xp = self.series.model.batch, self.series.xp
        if not self.pool or not batch:
            return x
        ndim = max(x.ndim, len(batch) + core)
        front, back = x.shape[: ndim - core - len(batch)], x.shape[x.ndim - core :]
        axes = tuple(range(len(front), ndim - core))
        return xp.sum(xp.broadcast_to(x, (*front, *batch, *back)), axis=axes, keepdims=True)

    def blocks(self, matrix: Array) -> list[Array]:
        """Return Q and R in the caller's units, from the space's matrix. A known one is zero."""
        xp, found = self.series.xp, []
        for x, unit, structure in zip(
            self.space.split(matrix), self.units, self.space.structures, strict=True
        ):
            if structure is None:
                x = xp.zeros_like(matrix[..., :1, :1])
            elif structure == "scalar":
                x = select(xp, identity(xp, unit) == 1, x)
            found.append(x * outer(unit))
        return found

    def noise(self, parameters: Array) -> Noise:
        q, r, start, outputs = (x[..., 0, :, :] for x in self._directions(parameters[..., None, :]))
        model, known = self.series.model, self._known
        if known is not None:
            start, outputs = start + known.start, outputs + known.outputs
        q, r = (
            x[..., None, :, :] if given is None else given
            for x, given in ((q, model.q), (r, model.r))
        )
        return Noise(q, r, start, outputs)

    def smoother(self, parameters: Array, **options: Any) -> Smoother:
        options |= {"intercept": self.intercept, "is_restricted": self.is_restricted}
        return Smoother(self.series, self.noise(parameters), **options).run()

    def at(self, parameters: Array) -> Point:
        """Evaluate at `parameters` or, if P is homogeneous, at their best multiple."""
        self.evaluations += 1
        xp, space = self.series.xp, self.space
        axes = space.principal_axes(space.eigh(parameters)[1])
        smoother = self.smoother(parameters, n_columns=space.count)
        directions = Moments(*self._directions(axes)[:3])

        def along(moments: Moments) -> Array:
            pairs = zip(directions, moments, strict=True)
            return self.total(sum(matvec(flatten(xp, x), flatten(xp, y)) for x, y in pairs), 1)

        seen, expected = map(along, smoother.score_terms())
        information = self.total(smoother.information(directions), 2)
        value, scale = self.value(smoother)
        scale = scale[..., None]
        score = (seen / scale - expected) / (2 * scale)
        information = hermitian_part(xp, information) / scale[..., None] ** 3
        is_finite = xp.all(xp.isfinite(information + score[..., None]), axis=(-2, -1))
        value = select(xp, is_finite, value, xp.nan)
        return Point(parameters * scale, value, axes, score, information)

    def value(self, sweep: Filter) -> tuple[Array, Array]:
        """Return the log-likelihood at the best multiple of a run's noise, and that multiple."""
        xp = self.series.xp
        log_det, squares, freedom = map(self.total, (sweep.log_det, sweep.squares, sweep.freedom))
        scale = squares / freedom if self.is_homogeneous else xp.ones_like(squares)
        log_det = log_det + freedom * xp.log(scale)
        return gaussian_log_density(self.n_observed, log_det, squares / scale), scale

    def curvature(self, point: Point) -> Array:
        """Return the information, made definite: it is singular in an unidentifiable model."""
        xp = self.series.xp
        own = xp.abs(diagonal(xp, point.information))
        least = 0.0 if self.is_homogeneous else LEAST_SIZE**2
        # Nothing else bounds noise that no output sees, and the cone's barrier would inflate it.
        stiffness = 100 / (xp.sum(point.parameters**2, axis=-1, keepdims=True) + least)
        anchor = stiffness[..., None] * sandwich(xp, point.axes, self._hidden)
        ridge = identity(xp, own) * (RIDGE * (own + stiffness))[..., None, :]
        return point.information + anchor + ridge

    def _directions(self, rows: Array) -> list[Array]:
        """Return the fields of `Noise` for parameter vectors (..., count, k), with no time axis."""
        xp, products = self.series.xp, [rows @ x for x in self._rows]
        return [
            xp.reshape(x, (*x.shape[:-1], order, order))
            for x, order in zip(products, self._orders, strict=True)
        ]

    def _shared(self, unit: Array, structure: str | None) -> Array:
        """Give one unit to the noises that share a parameter."""
        xp = self.series.xp
        if not self.pool and structure != "scalar":
            return unit
        logs = self.total(xp.log(unit), 1) / self.total(xp.ones_like(unit), 1)
        if structure == "scalar":
            logs = xp.mean(logs, axis=-1, keepdims=True) + xp.zeros_like(logs)
        return xp.exp(logs)

    def _hidden_parameters(self) -> Array:
        """Return the projector on the parameters that belong to noise which reaches no output."""
        series, space, xp = self.series, self.space, self.series.xp
        if not space.n_noises:
            return zeros(xp, space.basis, space.count, space.count)
        # Slow poles that lie close together take many steps to be told apart.
        late = series.effects(min(series.n_steps, LONG_HORIZON))
        late = (
            late
            * reciprocal(xp, xp.sum(diagonal(xp, late) * series.state_unit**2, axis=-1))[
                ..., None, None
            ]
        )
        effects = series.early_effects + select(xp, xp.isfinite(late), late)
        if series.model.g is not None:
            of_states = effects[..., None, :, :]
            effects = mean_over_time(xp, series.model.g, lambda g: gram(xp, g, of_states @ g))
        effects = self.total(effects * outer(self.units[0]), 2)
        if space.structures[0] == "scalar":
            effects = xp.sum(diagonal(xp, effects), axis=-1)[..., None, None]
        if space.order > space.n_noises:
            effects = block_diagonal(xp, effects, eye(xp, effects, space.order - space.n_noises))
        seen = space.function(space.vector(effects), lambda x: xp.astype(x > HIDDEN, x.dtype))
        return identity(xp, seen) - space.congruence(space.matrix(seen), space.matrix(seen))


def _noise_unit(series: Series) -> Array:
    """Return how much of each process noise moves some state by its unit."""
    xp, g = series.xp, series.model.g
    if g is None:
        return series.state_unit
    usual, mean = xp.max(xp.abs(typical(series.backend, g)), axis=-3), mean_over_time(xp, g, xp.abs)
    sizes = xp.where(usual > 0, usual, mean) / series.state_unit[..., None]
    return reciprocal(xp, xp.max(sizes, axis=-2))


def undetermined(objective: Objective, information: Array) -> Array:
    """Tell which parameters can change, along with others, without changing the likelihood.

    P is linear in the parameters, so these directions are the same everywhere. They are best
    read from the `information` at a point far from singular.
    """
    xp = objective.series.xp
    own = diagonal(xp, information)
    unit = (own + 1e-3 * xp.max(own, axis=-1, keepdims=True)) ** -0.5
    flat = null_projector(objective.series.backend, information * outer(unit), FLAT)
    return diagonal(xp, flat) > INVOLVED


def standard_errors(objective: Objective, optimum: Point, undetermined: Array) -> Array:
    """Return the standard error of each entry of diag(Q, R): infinite if it is undetermined."""
    xp, space = objective.series.xp, objective.space
    information = objective.curvature(optimum)
    unit = diagonal(xp, information) ** -0.5
    axes = unit[..., None] * optimum.axes
    scaled = information * outer(unit)
    errors = xp.sqrt(xp.abs(xp.sum(axes * xp.linalg.solve(scaled, axes), axis=-2)))
    known = space.matrix(xp.astype(undetermined, errors.dtype)) == 0
    return select(xp, known, space.matrix(errors), xp.inf)

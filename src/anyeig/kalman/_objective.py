"""The log-likelihood of a series as a function of the free parameters of Q and R."""

from typing import NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import diagonal, hermitian_part, identity, indices, select
from anyeig.kalman._blocks import apply, block_diagonal, eye, flatten
from anyeig.kalman._parameters import Parameters
from anyeig.kalman._series import Noise, Series
from anyeig.kalman._smoother import Smoother, gaussian_log_density, normalized

# This share of its diagonal lifts the information above its rounding errors.
RIDGE = 1e-11
# A unit of noise that adds less than this to the variance of the outputs adds only rounding.
HIDDEN = 1e-13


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
    """Evaluates a batch of series, each at its own parameters."""

    def __init__(self, series: Series, space: Parameters, batch_rank: int) -> None:
        self.series, self.space = series, space
        self.evaluations = 0
        xp = series.xp
        basis = xp.reshape(space.basis, (space.count, *[1] * batch_rank, space.order, space.order))
        noises = series.noise(*space.split(basis))
        self._noise_rows = [xp.moveaxis(flatten(xp, x), 0, -2) for x in noises]
        self._hidden = _hidden_parameters(series, space)

    def noise(self, rows: Array) -> Noise:
        """Return the noise of parameter vectors (..., count, k), with `count` as first axis."""
        xp, n = self.series.xp, self.series.n
        step, start = (xp.moveaxis(rows @ x, -2, 0) for x in self._noise_rows)
        order = n + self.series.p
        return Noise(
            xp.reshape(step, (*step.shape[:-1], order, order)),
            xp.reshape(start, (*start.shape[:-1], n, n)),
        )

    def smoother(self, parameters: Array) -> Smoother:
        """Smooth the series under these parameters, `normalized`, and take no derivatives."""
        step, start = self.noise(parameters[..., None, :])
        return Smoother(self.series, normalized(self.series, Noise(step[0, ...], start[0, ...]))[0])

    def at(self, parameters: Array) -> Point:
        """Evaluate at the best multiple of `parameters`, which has a closed form."""
        self.evaluations += 1
        series, xp = self.series, self.series.xp
        axes = self.space.principal_axes(self.space.eigh(parameters)[1])
        step, start = self.noise(xp.concat([parameters[..., None, :], axes], axis=-2))
        noise, size = normalized(series, Noise(step[0, ...], start[0, ...]))
        smoother = Smoother(series, noise)
        directions = Noise(step[1:, ...], start[1:, ...])
        scale = smoother.squares / series.freedom
        log_det = smoother.log_det + series.freedom * xp.log(scale) + series.log_jacobian
        value = gaussian_log_density(series.n_observed, log_det, series.freedom)
        seen, expected = smoother.score_terms(directions)
        score = xp.moveaxis((seen / scale - expected) / (2 * scale), 0, -1)
        local = apply(axes, parameters) / size[..., None]
        information = self._information(smoother, axes, directions, local, xp.moveaxis(seen, 0, -1))
        information = information / scale[..., None, None] ** 3
        value = select(
            xp, xp.all(xp.isfinite(information + score[..., None]), axis=(-2, -1)), value, xp.nan
        )
        return Point(parameters * (scale / size)[..., None], value, axes, score, information)

    def _information(
        self, smoother: Smoother, axes: Array, directions: Noise, local: Array, seen: Array
    ) -> Array:
        """Return the average information, with no solve for the axis that explains most of Y.

        P is linear in the parameters `local`, so the information times them is `seen` / 2.
        """
        xp, unit = self.series.xp, identity(self.series.xp, local)
        largest = xp.argmax(local * seen, axis=-1, keepdims=True)
        rest = indices(xp, local)[:-1]
        rest = xp.where(rest < largest, rest, rest + 1)
        others = xp.astype(rest[..., None] == indices(xp, local), local.dtype)
        rows = others.mT @ smoother.information(self.noise(others @ axes), directions)
        left_out = unit - others.mT @ others
        information = rows + left_out @ rows.mT
        own = (seen / 2 - apply(information, local)) / select(xp, local != 0, local, 1.0)
        return hermitian_part(xp, information + left_out * own[..., None])

    def curvature(self, point: Point) -> Array:
        """Return the information, made definite: it is singular in an unidentifiable model."""
        xp = self.series.xp
        own = xp.abs(diagonal(xp, point.information))
        # Nothing else bounds noise that no output sees, and the cone's barrier would inflate it.
        stiffness = 100 / xp.sum(point.parameters**2, axis=-1, keepdims=True)
        anchor = stiffness[..., None] * (point.axes @ self._hidden @ point.axes.mT)
        ridge = identity(xp, own) * (RIDGE * (own + stiffness))[..., None, :]
        return point.information + anchor + ridge


def _hidden_parameters(series: Series, space: Parameters) -> Array:
    """Return the projector on the parameters that belong to noise which reaches no output."""
    xp, effects = series.xp, series.noise_effects()
    effects = block_diagonal(xp, effects, eye(xp, effects, series.p))
    seen = space.function(space.vector(effects), lambda x: xp.astype(x > HIDDEN, x.dtype))
    return identity(xp, seen) - space.congruence(space.matrix(seen), space.matrix(seen))

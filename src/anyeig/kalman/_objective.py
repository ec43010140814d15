"""The log-likelihood as a function of the free parameters of Q and R, and their uncertainty."""

import math
from collections.abc import Callable
from typing import NamedTuple

from anyeig._base.backend import Array, Backend, device
from anyeig._base.errors import check_room
from anyeig._base.matrix import diagonal, hermitian_part, identity, indices, recompose, select
from anyeig.kalman._algebra import block_diagonal, eye, flatten, matvec, null_projector, outer
from anyeig.kalman._series import Noise, Series
from anyeig.kalman._smoother import Smoother, gaussian_log_density, normalized

# A fit holds at least this many float64 arrays as large as the basis.
BASIS_COPIES = 4

# This share of its diagonal lifts the information above its rounding errors.
RIDGE = 1e-11
# A unit of noise that adds less than this to the variance of the outputs adds only rounding.
HIDDEN = 1e-13

# An eigenvalue of the equilibrated information below this is rounding error.
FLAT = 1e-11
# A parameter takes part in a flat direction if it has this share of the squared length.
INVOLVED = 1e-8


class Parameters:
    """An orthonormal basis of the matrices diag(Q, R) that a structure allows.

    Q is m × m and R is p × p. The diagonal entries come first.
    """

    def __init__(self, backend: Backend, like: Array, m: int, p: int, *, full: bool) -> None:
        self.backend, self.xp, self.n_noises = backend, backend.xp, m
        self.order = order = m + p
        entries = [(i, i) for i in range(order)]
        if full:
            blocks = (range(m), range(m, order))
            entries += [(i, j) for block in blocks for i in block for j in block if j < i]
        self.count = len(entries)
        self.is_diagonal = self.count == order
        check_room(
            backend,
            like,
            8 * BASIS_COPIES * self.count * order**2,
            f"fitting {self.count:,} parameters",
            'Fit fewer, with structure="diagonal" or g.',
        )
        rows = [[0.0] * order**2 for _ in entries]
        for row, (i, j) in zip(rows, entries, strict=True):
            row[i * order + j] = row[j * order + i] = 1.0 if i == j else math.sqrt(0.5)
        self._rows = self.xp.asarray(rows, dtype=like.dtype, device=device(like))
        self.basis = self.xp.reshape(self._rows, (self.count, order, order))
        self.identity = self.vector(identity(self.xp, self.basis))

    def matrix(self, vector: Array) -> Array:
        return self.xp.reshape(vector @ self._rows, (*vector.shape[:-1], self.order, self.order))

    def vector(self, matrix: Array) -> Array:
        return flatten(self.xp, matrix) @ self._rows.mT

    def split(self, matrix: Array) -> tuple[Array, Array]:
        """Return the blocks Q and R."""
        m = self.n_noises
        return matrix[..., :m, :m], matrix[..., m:, m:]

    def congruence(self, left: Array, right: Array) -> Array:
        """Return the matrix of the map X ↦ left X right, whose row i is the image of basis i."""
        return self.vector(left[..., None, :, :] @ self.basis @ right[..., None, :, :])

    def eigh(self, vector: Array) -> tuple[Array, Array]:
        """Return the eigenpairs of Q, then those of R."""
        xp = self.xp
        if self.is_diagonal:
            return vector, identity(xp, vector) + xp.zeros_like(vector)[..., None]
        pairs = [self.backend.eigh(x, vectors=True) for x in self.split(self.matrix(vector))]
        values, vectors = zip(*pairs, strict=True)
        return xp.concat(values, axis=-1), block_diagonal(xp, *vectors)

    def principal_axes(self, vectors: Array) -> Array:
        """Return the rotation of the basis whose first `order` rows are those eigenspaces."""
        return vectors if self.is_diagonal else self.congruence(vectors, vectors.mT)

    def trace_form(self, left: Array, right: Array) -> Array:
        """Return Re tr(left Eᵢ right Eⱼ) for the basis E, summed over the third axis from last."""
        xp, order = self.xp, self.order
        if self.is_diagonal:
            return xp.real(xp.sum(left * right.mT, axis=-3))
        products = xp.real(flatten(xp, left).mT @ flatten(xp, right.mT))
        batch = products.shape[:-2]
        products = xp.moveaxis(xp.reshape(products, (*batch, *[order] * 4)), -3, -2)
        return self._rows @ xp.reshape(products, (*batch, order**2, order**2)) @ self._rows.mT

    def function(self, vector: Array, f: Callable[[Array], Array]) -> Array:
        """Apply `f` to the eigenvalues."""
        if self.is_diagonal:
            return f(vector)
        values, vectors = self.backend.eigh(self.matrix(vector), vectors=True)
        return self.vector(recompose(self.xp, vectors, f(values)))

    def product(self, x: Array, y: Array) -> Array:
        """Return (X Y + Y X) / 2."""
        if self.is_diagonal:
            return x * y
        return self.vector(self.matrix(x) @ self.matrix(y))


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
        noise, _ = normalized(self.series, Noise(step[0, ...], start[0, ...]))
        return Smoother(self.series, noise)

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
        local = matvec(axes, parameters) / size[..., None]
        information = self._information(smoother, axes, directions, local, xp.moveaxis(seen, 0, -1))
        information = information / scale[..., None, None] ** 3
        is_finite = xp.all(xp.isfinite(information + score[..., None]), axis=(-2, -1))
        value = select(xp, is_finite, value, xp.nan)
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
        own = (seen / 2 - matvec(information, local)) / select(xp, local != 0, local, 1.0)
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

"""A stand-in for the likelihood whose cost does not grow with N: Whittle's, with its ends.

Bend time into a circle, and let the state jump by a free δ where the ends meet. That is the model
with a diffuse start, and given δ its frequencies ω = (2k + 1) π / N are independent. At each, the
rows L that annihilate [A − z; C] remove the state from the disturbances (G w, v). What is left has
the covariance S = L Ω Lᴴ, which is finite at a pole.

There are three approximations: every start is diffuse, gaps are filled, and a smooth weight on the
frequencies is linear between a few dozen *nodes*, so that a sum needs only the moments around each.
"""

import itertools
import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array, device
from anyeig._base.matrix import adjoint, diagonal, identity, select
from anyeig._filter.algebra import concat, eye, in_parts, outer, sandwich, transposed
from anyeig.kalman._objective import Objective, Point
from anyeig.kalman._series import Series
from anyeig.kalman._smoothing import Smoother

# The frequencies lie this far, times 1/N, off the unit circle, where a season has its poles.
OFFSET = 0.1
# S and the information on δ get this share of their size, which lifts them above rounding.
FLOOR = 1e-12
# The information on a jump that no output sees.
LEAST_INFORMATION = 1e-3
# Starts are evaluated together until an array holds this many numbers. That bounds the memory.
MOST_AT_NODES = 150_000
# The stand-in reads this many states and outputs of a series, or this many steps.
MOST_IN_WINDOW, SHORTEST_WINDOW = 400_000, 4000

# From one node to the next, det(z − A) changes by about this share.
NODE_SPACING = 0.3
# A large model gets fewer nodes, down to this many, so that one start fits in `MOST_AT_NODES`.
FEWEST_NODES = 32
# Rounding hides how that determinant changes below this share of its largest value.
NEGLIGIBLE = 1e-12


class Whittle:
    """The stand-in for a series. The noise of `smoother` matters only for what fills the gaps."""

    def __init__(self, objective: Objective, smoother: Smoother) -> None:
        series, self._space = objective.series, objective.space
        xp, n, p, model = series.xp, series.n, series.p, series.model
        self._n_steps = window(series)
        unit = concat(xp, [x[..., None] for x in (series.state_unit, series.output_unit)], axis=-2)
        disturbances, self._added = _fill_gaps(series, smoother, transposed(xp, unit))
        smoother.forget()
        dynamics = concat(xp, [series.a, model.c], axis=-2)[..., 0, :, :]
        dynamics = dynamics * series.state_unit[..., None, :] / unit
        z, self._count, mean, scatter = _periodogram(xp, disturbances, dynamics[..., :n, :])
        dynamics = xp.astype(dynamics, z.dtype)[..., None, :, :]
        pencil = dynamics - (1 + OFFSET / self._n_steps) * z * eye(xp, z, n + p, n)
        rows = adjoint(xp, xp.linalg.qr(pencil, mode="complete")[0][..., n:])
        shaping = identity(xp, series.a) if model.g is None else model.g[..., 0, :, :]
        shaping = shaping * objective.units[0][..., None, :] / unit[..., :n, :]
        shaping = xp.astype(shaping, z.dtype)[..., None, :, :]
        self._response = concat(xp, [rows[..., :n] @ shaping, rows[..., n:]], axis=-1)
        self._jump, self._mean = rows[..., :n], rows @ mean
        self._scatter = rows @ scatter @ adjoint(xp, rows)

    def at(self, starts: Array) -> Point:
        """Evaluate parameters stacked along the first axis like `Objective.at`, less a constant."""
        each = math.prod(self._mean.shape[:-2]) * self._space.order**2
        parts = in_parts(starts, each, MOST_AT_NODES)
        return Point(*map(self._space.xp.concat, zip(*map(self._at, parts), strict=True)))

    def information(self) -> Array:
        """Return the expected information where Q and R are the identity."""
        xp, response = self._space.xp, self._response
        transpose = adjoint(xp, response)
        precision = transpose @ xp.linalg.solve(response @ transpose, response)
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
        floor = select(xp, size > 0, FLOOR * size, 1.0)
        spectrum = spectrum + identity(xp, spectrum) * floor[..., None]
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
        lost_to_jump = adjoint(xp, link) @ doubt @ link / count
        expected = self._total(count * response_precision - lost_to_jump)
        freedom = xp.sum(diagonal(xp, expected) * variances[..., 0, :], axis=-1)
        scale = xp.sum(self._total(precision * transposed(xp, scatter)), axis=(-2, -1)) / freedom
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


def window(series: Series) -> int:
    """Return how many of the first steps the stand-in reads."""
    return min(series.n_steps, max(SHORTEST_WINDOW, MOST_IN_WINDOW // (series.n + series.p)))


def _fill_gaps(series: Series, smoother: Smoother, unit: Array) -> tuple[Array, Array]:
    """Return the disturbances (G w, v) without gaps, and the variance added to each output.

    Smoothed values alone would pass for process noise. So the error with which the others predict
    an observed value is weighted by 1/share. Scattered gaps then only add white noise.
    """
    xp, n, count, noise = series.xp, series.n, window(series), smoother.noise
    parts = [own for stretch, own, _ in smoother.backwards() if stretch.span.start < count][::-1]
    costates, adjoints = (concat(xp, [x[i] for x in parts], -2)[..., :count, :] for i in (0, 1))
    w = (costates @ sandwich(xp, series.model.g, -noise.q))[..., 0, :, :] / unit[..., :n]
    v = (adjoints @ noise.r)[..., 0, :, :] / unit[..., n:]
    if series.observed is None:
        return concat(xp, [w, v], axis=-1), xp.zeros_like(unit[..., n:])
    observed = series.observed[..., :count, :]
    # A long gap says nothing about the values far from it.
    pairs, counts = (
        xp.astype(xp.count_nonzero(x, axis=-2, keepdims=True), v.dtype)
        for x in (observed & xp.roll(observed, 1, axis=-2), observed)
    )
    share = xp.maximum(pairs / counts, counts / count)
    variances = diagonal(xp, smoother.score_terms()[1].r) / series.counts
    errors = adjoints[..., 0, :, :] / (
        select(xp, variances > 0, variances, 1.0)[..., None, :] * unit[..., n:]
    )
    odds, squares = 1 / share - 1, xp.sum(errors**2, axis=-2, keepdims=True)
    return concat(xp, [w, v + errors * odds], axis=-1), squares * odds / (share * count)


class Periodogram(NamedTuple):
    """The transforms s around each node z = e^(iω). Each field has shape (..., nodes, i, j).

    They are divided by z, which makes that of a pulse in the last step a constant.
    """

    z: Array
    count: Array  # how many frequencies belong to the node
    mean: Array
    scatter: Array  # the sum of (s − mean) (s − mean)ᴴ


def _periodogram(xp: Any, values: Array, a: Array) -> Periodogram:
    """Summarise `values` (..., N, k), most finely near the poles of `a`."""
    n_steps = values.shape[-2]
    places = xp.arange(n_steps // 2, dtype=values.dtype, device=device(values))[:, None]
    z = _turn(xp, (places + 0.5) / n_steps)
    rows = xp.fft.rfft(values, n=2 * n_steps, axis=-2)[..., 1:n_steps:2, :]
    rows = concat(xp, [xp.ones_like(z), rows * (xp.conj(z) / math.sqrt(n_steps))], axis=-1)

    nodes = _nodes(xp, a, z, max(FEWEST_NODES, MOST_AT_NODES // values.shape[-1] ** 2))
    # A frequency is shared between the node at or below it and the next one.
    bounds = xp.astype(xp.concat([nodes, nodes[-1:] + 1]), places.dtype)
    index = xp.searchsorted(bounds, places[:, 0], side="right")
    below, above = (xp.take(bounds, i)[:, None] for i in (index - 1, index))
    rising = (places - below) / (above - below)
    columns = transposed(xp, xp.concat([rows * (1 - rising), rows * rising], axis=-1))
    rows, width = xp.conj(rows), rows.shape[-1]
    runs = [slice(*ends) for ends in itertools.pairwise(map(int, xp.unstack(bounds)))]
    sums = xp.stack([columns[..., run] @ rows[..., run, :] for run in runs], axis=-3)
    moments = sums[..., :width, :] + xp.roll(sums[..., width:, :], 1, axis=-3)
    count, total = moments[..., :1, :1], moments[..., 1:, :1]
    scatter = moments[..., 1:, 1:] - total @ adjoint(xp, total) / count
    return Periodogram(xp.take(z, nodes, axis=0)[..., None], xp.real(count), total / count, scatter)


def _nodes(xp: Any, a: Array, z: Array, most: int) -> Array:
    """Return which of the frequencies z (count, 1) are nodes. A batch shares them."""
    det = xp.zeros_like(z)
    for coefficient in xp.unstack(_characteristic_polynomial(xp, a), axis=-1):
        det = det * z + coefficient
    size = xp.abs(det)
    size = size + NEGLIGIBLE * xp.max(size, axis=0)
    change = xp.abs(det[1:, :] - det[:-1, :]) / size[1:, :]
    # Whatever A is, take it to have a pole at 1: data tend to have one.
    least = 1 / xp.cumulative_sum(xp.ones_like(xp.real(z[1:, :])), axis=0) + math.pi / z.shape[0]
    change = xp.max(xp.concat([change, least], axis=-1), axis=-1) / NODE_SPACING
    change = select(xp, change < 1, change, 1.0)
    length = xp.cumulative_sum(change, include_initial=True)
    length = xp.floor(length * min(1.0, most / float(length[-1])))
    inside = xp.nonzero(length[1:-1] > length[:-2])[0] + 1
    ends = xp.asarray([0, z.shape[0] - 1], dtype=inside.dtype, device=device(z))
    return xp.concat([ends[:1], inside, ends[1:]])


def _characteristic_polynomial(xp: Any, a: Array) -> Array:
    """Return a row of coefficients for each A, highest first, from values on the unit circle."""
    count = a.shape[-1] + 1
    roots = _turn(xp, xp.arange(count, dtype=a.dtype, device=device(a))[:, None, None] / count)
    values = xp.linalg.det(identity(xp, a) - a[..., None, :, :] / roots)
    return xp.reshape(xp.real(xp.fft.ifft(values)), (math.prod(a.shape[:-2]), count))


def _turn(xp: Any, turns: Array) -> Array:
    return xp.exp(2j * math.pi * xp.astype(turns, xp.complex128))

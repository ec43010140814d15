"""A series as the filter reads it: stretch by stretch, with its gaps, its start and its scales."""

import copy
import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array, Backend, device
from anyeig._base.matrix import diagonal, epsilon, hermitian_part, may_hold, select
from anyeig._filter.algebra import (
    during,
    gram,
    gramian,
    has_spread,
    inner,
    null_projector,
    outer,
    reciprocal,
    sandwich,
    stability,
    transposed,
)
from anyeig._filter.recursions import times
from anyeig.kalman._model import StateSpace

# A direction of the state is unseen if the outputs hold less than this share of the information
# on its parts. That leaves a few thousand rounding errors of room where the share is exactly zero.
UNSEEN = 1e-12
# Nothing is unseen if the observability Gramian, whose diagonal is one, is this far from singular.
PLAINLY_OBSERVABLE = 1e-6
SAMPLES = 8  # steps that stand for a matrix that varies, where only a scale is needed
MOST_READ = 200_000  # entries of a long array at a time


class Noise(NamedTuple):
    """Q and R, and what is linear in them."""

    q: Array
    r: Array
    start: Array  # the covariance that Q has left in the first state; zero if that is not its start
    outputs: Array  # the typical covariance that n steps of noise give to the outputs


class Steps(NamedTuple):
    """Some consecutive steps. `y` and `drive` are single columns, and `y` is zero where missing."""

    a: Array
    c: Array
    g: Array
    observed: Array
    y: Array
    drive: Array


class Series:
    """All that the filter needs apart from Q and R.

    Attributes
    ----------
    observed : where y is not NaN; None if nowhere. It has no batch axes if all series agree.
    counts, n_observed : how many values each output has, and their sum.
    output_unit : the size of each output's noise: by the model if it has Q and R, or else by y.
    state_unit : how much of each state moves the outputs by about that, within n steps.
    early_effects : the `effects` of those steps.
    is_diffuse : where the first state has a flat prior; None if nowhere.
    untracked : which states share in an explosive one that no output sees; None if none do.
    """

    def __init__(self, model: StateSpace, pool: bool = False) -> None:
        self.model, self.backend, self.xp = model, model.backend, model.backend.xp
        backend, xp = self.backend, self.xp
        self.n_steps, (self.p, self.n) = model.n_steps, model.c.shape[-2:]
        self.a, self.untracked = model.a, None
        self._typical = [typical(backend, x) for x in (model.a, model.c, model.g)]
        self.is_stationary, self.is_diffuse, self._n_terms = _start(model)
        if model.y is None:
            return

        self.observed = _observed(backend, model.y)
        if model.q is None or model.r is None:
            self.output_unit = _step_size(xp, model.y, pool)
        else:
            variances = diagonal(xp, self._output_noise(model.q, model.r))
            self.output_unit = reciprocal(xp, variances) ** -0.5
        self.counts = xp.full_like(self.output_unit, self.n_steps)
        if self.observed is not None:
            counts = xp.count_nonzero(self.observed, axis=-2)
            self.counts = xp.zeros_like(self.counts) + xp.astype(counts, xp.float64)
        self.n_observed = xp.sum(self.counts, axis=-1)
        self.early_effects = self.effects(min(self.n, self.n_steps))
        self.state_unit = xp.sqrt(reciprocal(xp, diagonal(xp, self.early_effects)))
        if self.is_diffuse is not None and "a" not in model.varying and self.n > 1:
            self._calm_hidden_states()

    def with_model(self, **changes: Any) -> "Series":
        """Return this series with other data or another start, but the same gaps and scales."""
        changed = copy.copy(self)
        changed.model = self.model._replace(**changes)
        return changed

    def steps(self, span: slice) -> Steps:
        model, xp = self.model, self.xp
        y, drive = model.y[..., None, span, :], None
        if model.inputs is not None:
            inputs = model.inputs[..., None, span, :]
            direct, drive = (
                x if x is None else times(self.backend, inputs, transposed(xp, during(x, span)))
                for x in (model.d, model.b)
            )
            y = y if direct is None else y - direct
        observed = None if self.observed is None else self.observed[..., span, :]
        if observed is not None:
            y = select(xp, observed[..., None, :, :], y)
        a, c, g = (during(x, span) for x in (self.a, model.c, model.g))
        return Steps(a, c, g, observed, y, drive)

    def noise(self, q: Array, r: Array) -> Noise:
        """Complete Q and R, which have a time axis."""
        xp, first = self.xp, slice(1)
        start = sandwich(xp, during(self.model.g, first), during(q, first))[..., 0, :, :]
        if self.is_stationary is None:
            start = xp.zeros_like(start)
        else:
            is_stationary = self.is_stationary[..., None, None]
            a = select(xp, is_stationary, self.a[..., 0, :, :])
            start = select(
                xp, is_stationary, gramian(xp, a, hermitian_part(xp, start), self._n_terms)
            )
        return Noise(q, r, start, self._output_noise(q, r))

    def spread(self, noise: Noise) -> Array:
        """Return a natural variance for each state: one that matches the outputs' noise."""
        xp = self.xp
        size = xp.mean(diagonal(xp, noise.outputs) / self.output_unit**2, axis=-1, keepdims=True)
        return self.state_unit**2 * select(xp, size > 0, self.backend.detach(size), 1.0)

    def largest(self) -> Array:
        """Return the largest size of each output."""
        xp, y = self.xp, self.model.y
        parts = (transposed(xp, y[..., span, :]) for span in _spans_of(y))
        sizes = [xp.max(xp.abs(select(xp, x == x, x)), axis=-1) for x in parts]
        return xp.max(xp.stack(sizes), axis=0)

    def effects(self, horizon: int) -> Array:
        """Return the Gram matrix of what each state does to the outputs within so many steps."""
        xp, c = self.xp, self.backend.detach(self.model.c)
        own = mean_over_time(xp, c, lambda x: gram(xp, x / self.output_unit[..., None, :, None]))
        a = self._typical[0] if self.untracked is None else self.backend.detach(self.a)
        return xp.mean(gramian(xp, transposed(xp, a), own[..., None, :, :], horizon), axis=-3)

    def _output_noise(self, q: Array, r: Array) -> Array:
        xp, (a, c, g) = self.xp, self._typical
        q, r = (typical(self.backend, x) for x in (q, r))
        reached = gramian(xp, a, sandwich(xp, g, q), self.n)
        return xp.mean(sandwich(xp, c, reached) + r, axis=-3)

    def _calm_hidden_states(self) -> None:
        """Stop unobservable states that would grow until their rounding errors swamp the others."""
        xp, backend, unit = self.xp, self.backend, self.state_unit
        observability = self.early_effects * outer(unit)
        if not may_hold(backend, ~has_spread(backend, observability, 0.0, PLAINLY_OBSERVABLE)):
            return
        ratios = unit[..., None, :] / unit[..., None]
        a = backend.detach(self.a)[..., 0, :, :] * ratios
        unseen = null_projector(backend, observability, UNSEEN)
        own = unseen @ a @ unseen
        c = self._typical[1] * (unit[..., None, :] / self.output_unit[..., None])[..., None, :, :]
        into_states, into_outputs = a @ unseen - own, c @ unseen[..., None, :, :]
        leak = inner(xp, into_states, into_states) + xp.sum(into_outputs**2, axis=(-3, -2, -1))
        is_slow, _ = stability(backend, own * (1 - 1 / (1 + self.n_steps)), epsilon(xp, a))
        explodes = self.is_diffuse & ~is_slow & (leak < UNSEEN**2)
        if may_hold(backend, explodes):
            self.untracked = explodes[..., None] & (diagonal(xp, unseen) > UNSEEN)
            self.a = self.a - select(xp, explodes[..., None, None], own / ratios)[..., None, :, :]


def mean_over_time(xp: Any, x: Array, function: Any) -> Array:
    """Average a function of matrices over their time axis, with little memory."""
    sums = (xp.sum(function(x[..., span, :, :]), axis=-3) for span in _spans_of(x, -3, x.shape[-1]))
    return sum(sums) / x.shape[-3]


def _spans_of(x: Array, axis: int = -2, growth: int = 1) -> list[slice]:
    count = x.shape[axis]
    length = max(16, MOST_READ * count // max(1, math.prod(x.shape) * growth))
    return [slice(i, min(i + length, count)) for i in range(0, count, length)]


def typical(backend: Backend, x: Array | None) -> Array:
    """Stand in for matrices that vary by two: a step of median size, and a mean no larger.

    The first is not moved by one very long interval, and the second misses no rare entry.
    """
    if x is None or x.shape[-3] == 1:
        return x if x is None else backend.detach(x)
    xp, x = backend.xp, backend.detach(x)
    samples = x[..., :: max(1, x.shape[-3] // SAMPLES), :, :]
    middle = xp.argsort(inner(xp, samples, samples), axis=-1)[..., samples.shape[-3] // 2]
    is_middle = xp.arange(samples.shape[-3], device=device(x)) == middle[..., None]
    usual = xp.sum(select(xp, is_middle[..., None, None], samples), axis=-3, keepdims=True)
    mean = xp.mean(x, axis=-3, keepdims=True)
    own, other = (xp.max(xp.abs(z), axis=(-2, -1), keepdims=True) for z in (usual, mean))
    share = select(xp, (own > 0) & (own < other), own / other, 1.0)
    return xp.concat([usual, share * mean], axis=-3)


def _start(model: StateSpace) -> tuple[Array, Array, int]:
    """Tell where Q has made the first state, where that is diffuse, and how many steps made it."""
    backend, xp = model.backend, model.backend.xp
    everywhere = xp.ones_like(model.a[..., 0, 0, 0], dtype=xp.bool)
    if model.covariance is not None:
        return None, None, 0
    if model.burn_in is not None:
        return everywhere, None, model.burn_in
    if "a" in model.varying:
        return None, everywhere, 0
    stable, n_terms = stability(backend, model.a[..., 0, :, :], model.eps)
    if not backend.is_readable(stable):
        return stable, ~stable, n_terms
    return stable if xp.any(stable) else None, None if xp.all(stable) else ~stable, n_terms


def _observed(backend: Backend, y: Array) -> Array:
    xp, observed = backend.xp, y == y
    if not backend.is_readable(observed):
        return observed
    if xp.all(observed):
        return None
    first = observed[(*[0] * (y.ndim - 2), ...)]
    return first if y.ndim == 2 or xp.all(observed == first) else observed


def _step_size(xp: Any, y: Array, pool: bool) -> Array:
    """Return the mean size of each output's steps, or failing that of its values."""
    spans = _spans_of(y)

    def mean_size(parts: Any) -> Array:
        total = number = xp.zeros_like(y[..., :1, :])
        for part in parts:
            sizes = xp.abs(select(xp, part == part, part))
            ones = xp.ones_like(part[..., :, 0])[..., None, :]  # faster than a strided sum
            total, number = total + ones @ sizes, number + ones @ xp.sign(sizes)
        if pool:
            total, number = (xp.sum(x, axis=tuple(range(y.ndim - 2))) for x in (total, number))
        return (total * reciprocal(xp, number))[..., 0, :]

    step = mean_size(
        y[..., s.start + 1 : s.stop, :] - y[..., s.start : s.stop - 1, :] for s in spans
    )
    if xp.all(step > 0):
        return step
    value = mean_size(y[..., span, :] for span in spans)
    return xp.where(step > 0, step, select(xp, value > 0, value, 1.0))

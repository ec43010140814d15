"""Filtered and smoothed states."""

import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias

from anyeig._base.backend import Array, Arrays, ArrayT, Nested
from anyeig._base.errors import check_room
from anyeig._base.matrix import diagonal, hermitian_part, identity, may_hold, select
from anyeig._filter.algebra import (
    concat,
    during,
    gram,
    left_divide,
    outer,
    reciprocal,
    sandwich,
    transposed,
    zeros,
)
from anyeig._filter.recursions import in_full, propagate_variance, times
from anyeig._filter.scan import backwards, covariance_scan
from anyeig.kalman._filtering import NUDGE, Columns, Filter, Stretch
from anyeig.kalman._likelihood import checked_log_likelihood
from anyeig.kalman._model import StateSpace, with_model
from anyeig.kalman._series import UNSEEN, Series
from anyeig.kalman._smoothing import MOST_KEPT, Smoother
from anyeig.kalman._unknowns import Inference, infer

# A smoothed variance is the filtered one less a correction. Below this share, too little is left.
CANCELLED = 1e-5
FEWEST_TOGETHER = 2  # series in a group, so that threads have some to share
# The most that rounding may change a variance by: of itself, and of its natural size.
RELATIVE_ERROR, ABSOLUTE_ERROR = 1e-4, 1e-9
# Of a variance, this share is rounding error.
ROUNDING = 1e-14
# The correction errs by less than this share of the filtered variance, times the precision of the
# innovations, unless that variance has grown to this many times its natural size.
AGREEMENT, GAP = 1e-10, 1e3

Collector: TypeAlias = Callable[[Any], list[tuple[Array, Array]]]


class States(NamedTuple, Generic[ArrayT]):
    """The result of `filter_states` and `smooth_states`.

    Attributes
    ----------
    mean : array, shape (..., N, n)
    covariance : array, shape (..., N, n, n)
        Infinite where a diffuse start leaves a state undetermined. Its mean then says nothing.
    log_likelihood : array, shape (...)
    """

    mean: ArrayT
    covariance: ArrayT
    log_likelihood: ArrayT


def filter_states(
    y: ArrayT | Nested,
    a: Any,
    c: Any,
    q: Any,
    r: Any,
    *,
    initial: Any = None,
    burn_in: int | None = None,
    g: Any = None,
    inputs: Any = None,
    b: Any = None,
    d: Any = None,
) -> States[ArrayT]:
    """Return the distribution of each state x[t], given the outputs up to and including y[t].

    The arguments and the errors are those of `log_likelihood`. For a forecast, end `y` with rows
    of NaN. The results are differentiable in every array argument.

    Examples
    --------
    >>> from anyeig import kalman
    >>> states = kalman.filter_states([1.0, 4.0, float("nan")], 1.0, 1.0, 1.0, 1.0)
    >>> states.mean[:, 0].round(3), states.covariance[:, 0, 0].round(3)
    (array([1., 3., 3.]), array([1.   , 0.667, 1.667]))
    """
    model = {"y": y, "a": a, "c": c, "q": q, "r": r, "g": g, "inputs": inputs, "b": b, "d": d}
    return _states(_filtered, Filter, initial=initial, burn_in=burn_in, **model)


def smooth_states(
    y: ArrayT | Nested,
    a: Any,
    c: Any,
    q: Any,
    r: Any,
    *,
    initial: Any = None,
    burn_in: int | None = None,
    g: Any = None,
    inputs: Any = None,
    b: Any = None,
    d: Any = None,
) -> States[ArrayT]:
    """Return the distribution of each state x[t], given all the outputs.

    The arguments and the errors are those of `log_likelihood`. The results are differentiable in
    every array argument.

    Examples
    --------
    >>> from anyeig import kalman
    >>> kalman.smooth_states([1.0, float("nan"), 5.0], 1.0, 1.0, 1.0, 1.0).mean[:, 0].round(3)
    array([2., 3., 4.])
    """
    model = {"y": y, "a": a, "c": c, "q": q, "r": r, "g": g, "inputs": inputs, "b": b, "d": d}
    return _states(_smoothed, Smoother, initial=initial, burn_in=burn_in, **model)


def _states(collect: Collector, kind: type[Filter], **named: Any) -> States:
    def compute(model: StateSpace) -> States:
        xp, n = model.backend.xp, model.a.shape[-1]
        shape = (*model.batch, model.n_steps, n, n)
        request = f"keeping state covariances of shape {shape}"
        remedy = "Pass the batch in parts, or fewer steps."
        check_room(model.backend, model.a, 8 * math.prod(shape), request, remedy)
        parts = [sweep(series) for series in _in_groups(Series(model))]
        mean, covariance, value = (
            x[0] if len(x) == 1 else xp.concat(x) for x in zip(*parts, strict=True)
        )
        mean, covariance = (xp.astype(x, model.dtype, copy=False) for x in (mean, covariance))
        return States(mean, covariance, checked_log_likelihood(model, value))

    def sweep(series: Series, collect: Collector = collect, kind: type[Filter] = kind) -> Arrays:
        model, xp = series.model, series.xp
        run = kind(series, series.noise(model.q, model.r), with_states=True)
        means, covariances = map(list, zip(*collect(run), strict=True))
        value = run.log_likelihood()
        if run.has_grown:
            again = (x for _, x in collect(run.nudged(kind, with_states=True)))
            value = select(xp, ~_differ(run, covariances, list(again)), value, xp.nan)
            if kind is not Filter:  # what rests on a spoilt filter may be spoilt alike in both
                value = select(xp, xp.isfinite(sweep(series, _filtered, Filter)[2]), value, xp.nan)
        if series.untracked is not None:
            lost = series.untracked[..., None, :, None] & (identity(xp, model.a) == 1)
            covariances = [select(xp, ~lost, x, xp.inf) for x in covariances]

        def joined(parts: list[Array], core: int) -> Array:
            if len(parts) == 1 and parts[0].shape[:-core] == model.batch:
                return parts[0]
            parts = [xp.broadcast_to(x, (*model.batch, *x.shape[-core:])) for x in parts]
            return xp.concat(parts, axis=-core)

        return joined(means, 2), joined(covariances, 3), value

    return with_model(compute, "yacqr", "acgbdqr", **named)[1]


def _differ(sweep: Filter, covariances: list[Array], nudged: list[Array]) -> Array:
    """Tell where rounding has decided a variance, as it can just after a very long gap."""
    xp = sweep.series.xp
    own, other = (concat(xp, [diagonal(xp, x) for x in xs], -2) for xs in (covariances, nudged))
    bound = RELATIVE_ERROR * xp.abs(own) + ABSOLUTE_ERROR * sweep.spread[..., None, :]
    return xp.any(xp.isfinite(own + other) & (xp.abs(other / NUDGE - own) > bound), axis=(-2, -1))


def _in_groups(series: Series) -> list[Series]:
    """Split a batch whose series share no gains, so that those of a group can all be kept."""
    model, observed = series.model, series.observed
    if (
        not model.batch
        or observed is None
        or observed.ndim == 2
        or not series.backend.is_on_host(observed)
    ):
        return [series]
    each = 4 * math.prod(model.batch[1:]) * series.n_steps * (series.n + series.p) ** 2
    count, together = model.batch[0], max(FEWEST_TOGETHER, MOST_KEPT // max(1, each))
    if count <= together:
        return [series]
    return [
        Series(model.part(slice(i, min(i + together, count)))) for i in range(0, count, together)
    ]


def _filtered(sweep: Filter) -> list[tuple[Array, Array]]:
    backend, xp, n = sweep.series.backend, sweep.series.xp, sweep.series.n
    parts, regression = [], sweep.regression
    for _, (span, _, gains, own, unknowns) in sweep.stretches():
        update = gains.cross[..., n:, :]
        mean = (own.states + times(backend, own.outputs, update))[..., 0, :, :]
        covariance = _nonnegative(sweep, in_full(xp, gains.filtered, span.stop - span.start))
        if unknowns is not None and regression is not None:
            columns = xp.moveaxis(
                unknowns.states + times(backend, unknowns.outputs, update), -3, -2
            )
            rows = xp.moveaxis(unknowns.outputs, -3, -2)
            information, pull = (
                earlier[..., None, :, :] + xp.cumulative_sum(x @ transposed(xp, rows), axis=-3)
                for earlier, x in (
                    (regression.information, rows),
                    (regression.pull, xp.moveaxis(own.outputs, -3, -2)),
                )
            )
            _, _, metric, is_flat = regression.prior
            inference = infer(backend, information, metric[..., None, :], is_flat[..., None])
            mean = mean - (pull @ inference.doubt @ columns)[..., 0, :]
            covariance = _with_unknowns(sweep, covariance, columns, inference)
        parts.append((mean, covariance))
    return parts


def _smoothed(sweep: Smoother) -> list[tuple[Array, Array]]:
    backend, xp, n = sweep.series.backend, sweep.series.xp, sweep.series.n
    parts: list[tuple[Array, Array]] = []
    later = following = zeros(xp, sweep.spread, n, n)
    for stretch, own, unknowns in sweep.run().backwards():
        gains, count = stretch.gains, stretch.span.stop - stretch.span.start
        arrays = gains.table, None, gains.filtered, gains.cross, later
        later, covariance = backend.accelerate(propagate_variance, *arrays, n_steps=count)
        covariance = _repaired(sweep, stretch, covariance, following)
        following = covariance[..., 0, :, :]
        if unknowns and stretch.unknowns and sweep.regression:
            columns = xp.moveaxis(_path(sweep, stretch, stretch.unknowns, unknowns), -3, -2)
            doubt, unseen, *rest = sweep.regression.inference
            doubt, unseen = (x if x is None else x[..., None, :, :] for x in (doubt, unseen))
            covariance = _with_unknowns(sweep, covariance, columns, Inference(doubt, unseen, *rest))
        parts.insert(0, (_path(sweep, stretch, stretch.own, own)[..., 0, :, :], covariance))
    return parts


def _path(sweep: Smoother, stretch: Stretch, forward: Columns, backward: Columns) -> Array:
    """Return the smoothed states of some columns."""
    backend, n, cross = sweep.series.backend, sweep.series.n, stretch.gains.cross
    filtered = forward.states + times(backend, forward.outputs, cross[..., n:, :])
    return filtered + times(backend, backward.states, cross[..., :n, :])


def _with_unknowns(sweep: Filter, covariance: Array, columns: Array, inference: Inference) -> Array:
    """Add the doubt about the unknowns. `columns` has time before its matrices."""
    xp = sweep.series.xp
    covariance = covariance + hermitian_part(xp, gram(xp, columns, inference.doubt @ columns))
    if inference.unseen is None:
        return covariance
    columns = sweep.series.backend.detach(columns) / xp.sqrt(sweep.spread)[..., None, None, :]
    growth = gram(xp, inference.unseen @ columns)
    own = diagonal(xp, growth)
    is_open = own > UNSEEN + UNSEEN**2 * xp.sum(own, axis=-1, keepdims=True)
    both = is_open[..., None] & is_open[..., None, :] & (growth**2 > UNSEEN * outer(own))
    return xp.where(both, xp.sign(growth) * xp.inf, covariance)


def _repaired(sweep: Smoother, stretch: Stretch, smoothed: Array, following: Array) -> Array:
    """Where the correction cancels, as at the end of a long gap, go back from the next state.

    That is the recursion of Rauch, Tung and Striebel, as a sum of semidefinite terms.
    """
    backend, xp, span = sweep.series.backend, sweep.series.xp, stretch.span
    count = span.stop - span.start
    variances = in_full(xp, diagonal(xp, stretch.gains.filtered)[..., None], count)[..., 0]
    is_lost = diagonal(xp, smoothed) <= CANCELLED * variances
    if not may_hold(backend, is_lost):
        return smoothed
    is_lost = xp.any(is_lost & (variances > ROUNDING * sweep.spread[..., None, :]), axis=-1)
    if may_hold(backend, is_lost):
        a, filtered = stretch.steps.a, in_full(xp, stretch.gains.filtered, count)
        noise = sandwich(xp, stretch.steps.g, during(sweep.noise.q, span))
        predicted, unit = sandwich(xp, a, filtered) + noise, identity(xp, a)
        scale = xp.sqrt(reciprocal(xp, backend.detach(diagonal(xp, predicted))))
        # What the ridge does to the result must show in a nudged pass, as rounding does.
        ridge = ROUNDING * (1 + sweep.is_nudged)
        pivot, right = predicted * outer(scale) + ridge * unit, scale[..., None] * (a @ filtered)
        back = transposed(xp, scale[..., None] * left_divide(backend, pivot, right))
        is_lost = is_lost[..., None, None] & xp.all(back == back, axis=(-2, -1), keepdims=True)
        back = select(xp, is_lost, back)
        own = sandwich(xp, unit - back @ a, filtered) + sandwich(xp, back, noise)
        own = xp.where(is_lost, own, smoothed)
        other = backwards(covariance_scan, xp, back, own, count, following[..., None, :, :])
        other = hermitian_part(xp, other[..., :-1, :, :])
        # Going back can amplify errors too. Outside a gap, it may only mend what rounding can do.
        is_gap = xp.any(variances > GAP * sweep.spread[..., None, :], axis=-1)
        sizes = xp.sqrt(xp.abs(variances) + ROUNDING * sweep.spread[..., None, :])
        whitening = xp.max(diagonal(xp, stretch.gains.table)[..., sweep.series.n :], axis=-2)
        precision = 1 + xp.sum(whitening**2 * diagonal(xp, sweep.noise.outputs), axis=-1)
        bound = AGREEMENT * precision[..., None, None, None] * outer(sizes)
        agrees = xp.all(xp.abs(other - smoothed) <= bound, axis=(-2, -1))
        smoothed = xp.where((is_gap | agrees)[..., None, None], other, smoothed)
    return _nonnegative(sweep, smoothed)


def _nonnegative(sweep: Filter, covariance: Array) -> Array:
    """Raise to zero the variances that rounding left below it, as with an exact sensor."""
    backend, xp = sweep.series.backend, sweep.series.xp
    variances = backend.detach(diagonal(xp, covariance))
    if not may_hold(backend, variances < 0):
        return covariance
    return covariance - identity(xp, covariance) * select(xp, variances < 0, variances)[..., None]

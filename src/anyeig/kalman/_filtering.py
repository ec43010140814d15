"""The forward pass over a series under one noise, in stretches that bound its memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._base.inputs import batch_shape
from anyeig._base.matrix import diagonal, may_hold, select
from anyeig._filter.algebra import concat, during, eye, flatten, gram, has_spread, zeros
from anyeig._filter.recursions import DEGENERATE, Gains, filter_gains, propagate
from anyeig.kalman._series import Noise, Series, Steps
from anyeig.kalman._unknowns import Regression, prior_of

# A stretch holds about this many numbers in all and for one series, or this few steps.
MOST_NUMBERS, MOST_FOR_ONE, FEWEST_STEPS = 1_500_000, 300_000, 16
# The first stretch with unknowns holds about this many numbers for them. The next ones grow.
FIRST_NUMBERS, GROWTH = 6000, 4
# The unknowns end once they add less than this share to the variance of each state. A pass with
# no way back can end them much earlier, by moving that variance into the filter's own.
DECAYED, ABSORBED = 1e-26, 100.0

# Sensors are precise if R is below this share of the outputs' noise in some direction.
PRECISE = 1e-5
# The most that rounding may change the log-likelihood by, for each observed value.
ACCURACY = 1e-5
# After a variance of this many times its natural size, the next update may cancel too much.
GROWN = 1e8
# This multiple of the noise is rounded differently.
NUDGE = 0.99


class Checkpoint(NamedTuple):
    """The filter before some step. `mean` is a row, and holds for this estimate of the unknowns."""

    covariance: Array
    mean: Array
    columns: Array  # None once the unknowns have ended
    estimate: Array


class Columns(NamedTuple):
    """The results of `propagate`."""

    states: Array
    outputs: Array
    end: Array


class Stretch(NamedTuple):
    span: slice
    steps: Steps
    gains: Gains
    own: Columns  # of the series itself
    unknowns: Columns | None  # None once they have ended


class Filter:
    """Filters as `stretches` is read. The attributes then hold for the whole series.

    Attributes
    ----------
    log_det, squares : ln det P and Yᵀ P⁻¹ Y. NaN if P is singular.
    freedom : what a diffuse start leaves of the number of observed values.
    regression : on the unknowns; None if there are none.
    has_grown : with states, whether some variance has grown so far that rounding may matter.
    """

    patience = ABSORBED
    has_grown = is_nudged = _has_run = False

    def __init__(
        self,
        series: Series,
        noise: Noise,
        *,
        intercept: bool = False,
        is_restricted: bool = False,
        with_states: bool = False,
        n_columns: int = 1,
    ) -> None:
        """`n_columns` is how many series the caller will run through each stretch at once."""
        self.series, self.noise, self.spread = series, noise, series.spread(noise)
        self._intercept, self._with_states, self._n_columns = intercept, with_states, n_columns
        xp, n, p = series.xp, series.n, series.p
        prior = prior_of(series, noise, self.spread)
        columns, self.regression = prior.columns, None
        if intercept:
            idle = zeros(xp, noise.r, p, n)  # an intercept does not move the first state
            columns = idle if columns is None else concat(xp, [columns, idle], axis=-2)
        if columns is not None:
            self.regression = Regression(series, prior, p * intercept, is_restricted)
        mean = zeros(xp, noise.r, 1, n) if series.model.mean is None else series.model.mean
        estimate = self.regression and self.regression.estimate
        self._first = Checkpoint(prior.covariance, mean, columns, estimate)

    def run(self) -> Any:
        for _ in self.stretches():
            pass
        return self

    def stretches(self) -> Iterator[tuple[Checkpoint, Stretch]]:
        """Yield each stretch with its start, before the regression takes it in."""
        series, xp, regression = self.series, self.series.xp, self.regression
        self.log_det: Array = 0.0
        self.squares: Array = 0.0
        at, done, (length, longest) = self._first, 0, self._lengths()
        while done < series.n_steps:
            # One more stretch costs more than carrying the unknowns through a short rest.
            is_rest = at.columns is None or series.n_steps - done <= GROWTH * length
            length = longest if is_rest else min(length, longest)
            stretch = self.stretch(slice(done, min(done + length, series.n_steps)), at)
            if self._with_states and series.backend.is_readable(stretch.gains.filtered):
                variances = diagonal(xp, stretch.gains.filtered)
                self.has_grown |= bool(xp.any(variances > GROWN * self.spread[..., None, :]))
            yield at, stretch
            done, length = stretch.span.stop, GROWTH * length
            errors = flatten(xp, stretch.own.outputs)
            at = Checkpoint(stretch.gains.following, stretch.own.end, None, None)
            self.log_det = self.log_det + stretch.gains.log_det
            if regression is None or stretch.unknowns is None:
                self.squares = self.squares + xp.vecdot(errors, errors)[..., 0]
                continue
            shift, squares = regression.add(flatten(xp, stretch.unknowns.outputs), errors)
            self.squares, columns = self.squares + squares, stretch.unknowns.end
            at = Checkpoint(at.covariance, at.mean + shift @ columns, columns, regression.estimate)
            if done < series.n_steps and not self._intercept:
                at = self._without_unknowns(at, regression) or at
        self.freedom, self._has_run = series.n_observed, True
        if regression is not None and regression.inference is not None:
            self.log_det = self.log_det + regression.inference.log_det
            self.freedom = self.freedom - regression.inference.used

    def stretch(self, span: slice, at: Checkpoint) -> Stretch:
        series, backend, xp = self.series, self.series.backend, self.series.xp
        steps, count, states = series.steps(span), span.stop - span.start, self._with_states
        q, r = during(self.noise.q, span), during(self.noise.r, span)
        model = steps.a, steps.c, steps.g, q, r, steps.observed, at.covariance, self.spread
        gains = Gains(*backend.accelerate(filter_gains, *model, n_steps=count, with_states=states))

        def run(inputs: Array, drive: Array | None, start: Array) -> Columns:
            arrays = gains.table, inputs, drive, start
            return Columns(*backend.accelerate(propagate, *arrays, with_states=states))

        y, unknowns = steps.y, None
        if at.columns is not None:
            k, p = at.columns.shape[-2], series.p
            offsets = zeros(xp, y, k, p)
            if self._intercept:
                offsets = -eye(xp, y, k, p, k=p - k) * series.output_unit[..., None, :]
                y = y + (at.estimate @ offsets)[..., None, :]
            offsets = xp.broadcast_to(offsets[..., None, :], (*offsets.shape[:-1], count, p))
            unknowns = run(offsets, None, at.columns)
        return Stretch(span, steps, gains, run(y, steps.drive, at.mean), unknowns)

    def intercept(self) -> Array:
        """Return the intercept after a run; zero if there is none."""
        if self.regression is None or not self._intercept:
            return self.series.xp.zeros_like(self.series.output_unit)
        return self.regression.estimate[..., 0, -self.series.p :] * self.series.output_unit

    def intercept_fit(self) -> tuple[Array, Array]:
        """Return the intercept as a row, and the information on it, in units of `output_unit`."""
        regression: Any = self.regression
        return regression.estimate[..., -self.series.p :], regression.intercept_information

    def log_likelihood(self) -> Array:
        """Return the log-likelihood after a run, or NaN where rounding would decide it."""
        value = gaussian_log_density(self.series.n_observed, self.log_det, self.squares)
        return select(self.series.xp, ~self.is_swamped(), value, self.series.xp.nan)

    def is_swamped(self) -> Array:
        """Tell where rounding spoils the likelihood.

        Precise sensors can cause that, by far more than any condition number at hand predicts.
        So the series is filtered again, with a multiple of the noise: only the rounding is new.
        """
        series, backend, xp = self.series, self.series.backend, self.series.xp
        least = PRECISE * diagonal(xp, self.noise.outputs)
        in_doubt = ~has_spread(backend, xp.mean(self.noise.r, axis=-3), 0.0, least)
        if "r" in series.model.varying:
            lowest = xp.min(diagonal(xp, self.noise.r), axis=-2)
            in_doubt = in_doubt | xp.any(lowest < least, axis=-1)
        elif series.p == 1 and not series.model.varying and series.model.covariance is None:
            in_doubt = least[..., 0] == 0  # noise reaches the one output at every step
        if not may_hold(backend, in_doubt):
            return in_doubt
        if not self._has_run:
            self.run()
        second = self.nudged(Filter, with_states=False).run()
        change = second.log_det - self.freedom * math.log(NUDGE) - self.log_det
        change = change + NUDGE * second.squares - self.squares
        # Data that the model cannot explain make the log-likelihood huge, and its error with it.
        return in_doubt & ~(xp.abs(change) <= ACCURACY * (series.n_observed + self.squares))

    def nudged(self, kind: type["Filter"], *, with_states: bool) -> "Filter":
        """Return a pass whose covariances are `NUDGE` times these, but for their rounding."""
        given = self.series.model.covariance
        series = self.series.with_model(covariance=None if given is None else NUDGE * given)
        noise = Noise(*(NUDGE * x for x in self.noise))
        other = kind(series, noise, intercept=self._intercept, with_states=with_states)
        other.is_nudged = True
        return other

    def _lengths(self) -> tuple[int, int]:
        """Return the length of the first stretch with unknowns, and the greatest of any."""
        series, noise, model = self.series, self.noise, self.series.model
        arrays = model.y, model.a, model.c, noise.q, noise.r, *self._first
        if not all(x is None or series.backend.is_readable(x) for x in arrays):
            return series.n_steps, series.n_steps  # a compiler would unroll the loop
        order, tables = series.n + series.p, math.prod(self.spread.shape[:-1])
        k = 0 if self._first.columns is None else self._first.columns.shape[-2]
        count = max(1, math.prod(batch_shape(y=model.batch, noise=self.spread.shape[:-1])))
        if series.observed is not None and series.observed.ndim > 2:
            tables = count
        rows = tables * (order * (1 + self._with_states) + k) + 2 * count * self._n_columns
        longest = min(MOST_NUMBERS, MOST_FOR_ONE * count) // (order * rows)
        first = FIRST_NUMBERS // (count * order * max(k, 1))
        return max(first, 4 * series.n, FEWEST_STEPS), max(longest, FEWEST_STEPS)

    def _without_unknowns(self, at: Checkpoint, regression: Regression) -> Checkpoint | None:
        """End the unknowns, if what they still add to the states allows that everywhere."""
        xp, (doubt, unseen, *_) = self.series.xp, regression.inference
        added = gram(xp, at.columns, doubt @ at.columns)
        lasts = diagonal(xp, added) > self.patience * diagonal(xp, at.covariance)
        if unseen is not None:
            lasts = lasts | (xp.sum((unseen @ at.columns) ** 2, axis=-2) > DECAYED * self.spread)
        if not self.series.backend.is_readable(lasts) or xp.any(lasts):
            return None
        return Checkpoint(at.covariance + added, at.mean, None, None)


def is_degenerate(
    series: Series, noise: Noise, share: Array | float = DEGENERATE, floor: Array | float = 0.0
) -> Array:
    """Tell where a combination of the outputs has less than a `share` of their noise + `floor`."""
    return ~has_spread(series.backend, noise.outputs, share, floor)


def gaussian_log_density(count: Array, log_det: Array, squares: Array) -> Array:
    return -(count * math.log(2 * math.pi) + log_det + squares) / 2

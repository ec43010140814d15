"""The backward pass: the smoothed disturbances of a series, and the likelihood's derivatives."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._filter.algebra import flatten, gram, transposed, zeros
from anyeig._filter.recursions import propagate, propagate_variance, times
from anyeig.kalman._filtering import DECAYED, Checkpoint, Columns, Filter, Stretch

# Stretches are kept until they hold this many numbers. The others are computed again.
MOST_KEPT = 2_500_000


class Moments(NamedTuple):
    """A matrix for w, one for v, and one for the first state."""

    q: Array
    r: Array
    start: Array


class Smoothed(NamedTuple):
    """A stretch at the final estimate of the unknowns, with (λ[t+1], u[t]) for its columns."""

    stretch: Stretch
    own: Columns
    unknowns: Columns | None


class Smoother(Filter):
    """A filter that can go back. Its memory is that of a few stretches, whatever their number."""

    patience = DECAYED

    def run(self) -> Any:
        self._starts: list[tuple[slice, Checkpoint]] = []
        self._kept: dict[int, Any] = {}
        self._ends: dict[int, tuple[Array, Array]] = {}
        room, order = MOST_KEPT, self.series.n + self.series.p
        for at, stretch in self.stretches():
            # Each column comes to hold its innovations and its two adjoints.
            errors = (x.outputs for x in (stretch.own, stretch.unknowns) if x is not None)
            room -= sum(3 * order * math.prod(x.shape[:-1]) for x in errors)
            room -= sum(math.prod(x.shape) for x in stretch.gains if x is not None)
            if room > 0 or stretch.span.stop == self.series.n_steps:
                self._kept[len(self._starts)] = stretch
            self._starts.append((stretch.span, at))
        return self

    def forget(self) -> None:
        """Free the stretches that were kept."""
        self._kept.clear()

    def backwards(self) -> Iterator[Smoothed]:
        """Yield the stretches from the last to the first."""
        ends = zeros(self.series.xp, self.spread, 1, self.series.n), None
        for index in reversed(range(len(self._starts))):
            self._ends[index] = ends
            smoothed = self._smoothed(index)
            yield smoothed
            ends = smoothed.own.end, smoothed.unknowns and smoothed.unknowns.end

    def score_terms(self) -> tuple[Moments, Moments]:
        """Return the adjoints' squares and their variances.

        Along a change of the noise they are Yᵀ P⁻¹ Ṗ P⁻¹ Y and tr(P⁻¹ Ṗ), and the score is half
        the difference.
        """
        backend, xp, n = self.series.backend, self.series.xp, self.series.n
        later = zeros(xp, self.spread, n, n)
        squares: list[Array] = [0.0, 0.0]
        variances: list[Array] = [0.0, 0.0]
        for stretch, own, unknowns in self.backwards():
            g, count = stretch.steps.g, stretch.span.stop - stretch.span.start
            arrays = stretch.gains.table, g, None, None, later
            later, *sums = backend.accelerate(propagate_variance, *arrays, n_steps=count)
            for i, x in enumerate((times(backend, own.states, g), own.outputs)):
                squares[i] = squares[i] + gram(xp, x)[..., 0, :, :]
                variances[i] = variances[i] + sums[i]
            if unknowns is not None:
                for i, x in enumerate((times(backend, unknowns.states, g), unknowns.outputs)):
                    variances[i] = variances[i] - self._lost_to_unknowns(x)
        if unknowns is not None:
            later = later - self._lost_to_unknowns(unknowns.end[..., None, :])
        self._first_adjoint = own.end
        return Moments(*squares, gram(xp, own.end)), Moments(*variances, later)  # type: ignore[call-arg]

    def information(self, directions: Moments) -> Array:
        """Return ½ Yᵀ P⁻¹ Ṗᵢ P⁻¹ Ṗⱼ P⁻¹ Y after `score_terms`, for directions (..., count, i, i).

        This is the average of the observed and the expected information (the AI matrix of REML).
        Each Ṗᵢ P⁻¹ Y is a series made by the adjoints, and one more column for the filter.
        """
        backend, xp = self.series.backend, self.series.xp
        state = (self._first_adjoint[..., None, :, :] @ directions.start)[..., 0, :]
        products = overlap = 0.0
        for index in range(len(self._starts)):
            stretch, own, _ = self._smoothed(index)
            g = stretch.steps.g
            drive = times(backend, own.states, g) @ directions.q
            drive = times(backend, drive, None if g is None else transposed(xp, g))
            arrays = stretch.gains.table, own.outputs @ directions.r, drive, state
            _, errors, state = backend.accelerate(propagate, *arrays, with_states=False)
            errors = transposed(xp, flatten(xp, errors))
            products = products + gram(xp, errors)
            if stretch.unknowns is not None:
                overlap = overlap + flatten(xp, stretch.unknowns.outputs) @ errors
        if self.regression is not None:
            products = products - gram(xp, overlap, self.regression.solver @ overlap)
        return products / 2

    def _lost_to_unknowns(self, columns: Array) -> Array:
        """Return the sum over the steps of the variance that doubt about δ gives."""
        xp, regression = self.series.xp, self.regression
        if regression is None or regression.inference is None:
            return 0.0
        columns = columns[..., : regression.inference.doubt.shape[-1], :, :]
        weighted = regression.inference.doubt @ flatten(xp, columns)
        weighted = xp.reshape(weighted, (*weighted.shape[:-1], *columns.shape[-2:]))
        return xp.sum(gram(xp, columns, weighted), axis=-3)

    def _smoothed(self, index: int) -> Smoothed:
        backend, xp, (span, at) = self.series.backend, self.series.xp, self._starts[index]
        stretch = self._kept.get(index) or self.stretch(span, at)
        if isinstance(stretch, Smoothed):
            return stretch

        def back(columns: Columns, end: Array | None) -> Columns:
            end = xp.zeros_like(columns.end) if end is None else end
            arrays = stretch.gains.table, columns.outputs, None, end
            return Columns(*backend.accelerate(propagate, *arrays, reverse=True))

        def moved(x: Array | None, columns: Array) -> Array:
            if x is None or self.regression is None:
                return x
            change = (self.regression.estimate - at.estimate) @ flatten(xp, columns)
            return x + xp.reshape(change, (*change.shape[:-1], *x.shape[-2:]))

        ends, unknowns = self._ends[index], stretch.unknowns
        if unknowns is not None:
            states, outputs = map(moved, stretch.own[:2], unknowns[:2])
            stretch = stretch._replace(own=Columns(states, outputs, stretch.own.end))
        smoothed = Smoothed(
            stretch, back(stretch.own, ends[0]), unknowns and back(unknowns, ends[1])
        )
        if index in self._kept:
            self._kept[index] = smoothed
        return smoothed

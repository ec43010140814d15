"""Which pairs are wanted, and when they count as found."""

import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import indices, select
from anyeig._krylov.columns import norms
from anyeig._krylov.pencil import Pencil

# Residuals below this many eps·‖A‖ are not asked for: rounding leaves 2 to 10 of them.
ROUNDING_FLOOR = 32
# An eigenvalue below this many eps·‖A‖ is zero to working precision.
ZERO = 8
# Any other residual must be below this fraction of its eigenvalue, over √n. A random vector holds
# 1/√n of each eigenvector, so a larger residual can hide one that lies that fraction further out.
# tol·‖A‖ alone would accept such pairs wherever ‖A‖ dwarfs the wanted values.
_RESOLUTION = 0.1
# A sentinel is the pair next in line. Once its residual is this fraction of its distance from the
# wanted values, at most that fraction of it can be an eigenvector that was overlooked.
_SENTINEL_FRACTION = 0.01


class Ritz(NamedTuple):
    """Approximate pairs, the most wanted first."""

    values: Array
    vectors: Array
    residuals: Array
    residual_norms: Array
    excess: Array  # each residual norm over what is allowed


class Goal(NamedTuple):
    k: int
    tol: float
    by_magnitude: bool = False
    sentinels: int = 0
    noise: float = 0.0  # of the entries, over ‖A‖: values need resolving only down to this
    is_strict: bool = False  # rounding excuses no residual above 1/ZERO of a value that is not zero

    @property
    def watched(self) -> int:
        return self.k + self.sentinels

    def error(self, pencil: Pencil, ritz: Ritz) -> float:
        """Return a measure that is at most 1 once the goal is met."""
        return float(pencil.xp.max(ritz.excess[: min(self.watched, ritz.excess.shape[0])]))

    def largest_open_residual(self, pencil: Pencil, ritz: Ritz) -> float:
        is_open = (ritz.excess > 1) & (indices(pencil.xp, ritz.values) < self.watched)
        return float(pencil.xp.max(select(pencil.xp, is_open, ritz.residual_norms)))

    def allowance(self, pencil: Pencil, values: Array, found: Array | float = 0.0) -> Array:
        """Return the residual norm allowed to unit vectors with these values.

        Until the norm `found` meets `tol`, a small value may still be on its way to zero.
        """
        xp, rounding = pencil.xp, pencil.eps * pencil.norm_a
        size, limit = xp.abs(values), self.tol * pencil.norm_a
        is_nonzero = (size > ZERO * rounding) & ((size > found) | (found <= limit))
        resolved = resolution(pencil, size + self.noise * pencil.norm_a)
        floor = xp.full_like(size, ROUNDING_FLOOR * rounding)
        floor = xp.minimum(floor, size / ZERO) if self.is_strict else floor
        resolved = xp.maximum(resolved, floor)
        return select(xp, is_nonzero & (resolved < limit), resolved, limit)

    def is_blurred(self, pencil: Pencil, ritz: Ritz) -> bool:
        """Tell whether rounding kept a wanted value that is not zero from being resolved."""
        xp, x = pencil.xp, ritz.vectors[:, : self.k]
        size = xp.abs(ritz.values[: self.k]) * norms(xp, pencil.times_b(x))
        is_nonzero = size > pencil.eps * pencil.norm_a * norms(xp, x)
        return bool(xp.any(is_nonzero & (ritz.residual_norms[: self.k] > resolution(pencil, size))))

    def ranked(self, pencil: Pencil, values: Array, vectors: Array) -> tuple[Array, Array]:
        """Put ascending Ritz pairs in the order wanted, and note what they show of ‖A‖."""
        xp = pencil.xp
        if pencil.b is None:
            pencil.raise_norm(xp.max(xp.abs(values)))
        if not self.by_magnitude:
            return values, vectors
        order = _by_magnitude(xp, values, self.k)
        return xp.take(values, order), xp.take(vectors, order, axis=1)

    def assess(
        self, pencil: Pencil, values: Array, x: Array, ax: Array, bx: Array | None = None
    ) -> Ritz:
        """Measure pairs, given in order with their products, against the goal."""
        return self.measure(pencil, values, x, ax - (x if bx is None else bx) * values, bx)

    def measure(
        self, pencil: Pencil, values: Array, x: Array, residuals: Array, bx: Array | None = None
    ) -> Ritz:
        """Measure pairs, given in order with their residuals, against the goal."""
        xp = pencil.xp
        found = norms(xp, residuals)
        if bx is None:
            stretch, allowed = 1.0, self.allowance(pencil, values, found)
        else:
            length, stretch = norms(xp, x), norms(xp, bx)
            floor = ROUNDING_FLOOR * pencil.eps * pencil.norm_b * xp.abs(values)
            allowed = self.allowance(pencil, values * stretch / length, found / length)
            allowed = length * xp.maximum(allowed, floor)
        if self.sentinels and values.shape[0] > self.k:
            rank = -xp.abs(values) if self.by_magnitude else values
            clear = _SENTINEL_FRACTION * (rank - rank[self.k - 1]) * stretch
            allowed = xp.maximum(allowed, select(xp, indices(xp, values) >= self.k, clear))
        return Ritz(values, x, residuals, found, found / allowed)


def resolution(pencil: Pencil, size: Array) -> Array:
    return _RESOLUTION / math.sqrt(pencil.n) * size


def _by_magnitude(xp: Any, values: Array, k: int) -> Array:
    """Order ascending values: the k largest in magnitude, then the two ends in turn.

    Both ends must stay in the search, because the one that lags may hold the larger values.
    """
    size, place = values.shape[0], indices(xp, values)
    order = xp.argsort(-xp.abs(values), stable=True)
    low = int(xp.count_nonzero(xp.take(values, order[:k]) < 0))
    high = size - (k - low)
    # Among equal values the sort may have picked inner ones, so take the ends themselves.
    ends = xp.concat([place[:low], place[high:]])
    largest = xp.take(ends, xp.argsort(-xp.abs(xp.take(values, ends)), stable=True))
    if high == low:
        return largest
    rest = xp.minimum(2 * (place[low:high] - low), 2 * (high - place[low:high]) - 1)
    return xp.concat([largest, low + xp.argsort(rest)])


class Patience:
    """Notices an iteration whose error has stopped falling."""

    def __init__(self, grace: float) -> None:
        self.grace, self.best, self.work_at_best = grace, math.inf, 0.0

    def is_spent(self, error: float, work: float) -> bool:
        """Tell whether the error has not halved in three times the work before, plus the grace."""
        if error < self.best / 2:
            self.best, self.work_at_best = error, work
        return work > 4 * self.work_at_best + self.grace

"""The weighted mean and scatter of a set of rows, and how two such sets combine."""

import math
from typing import NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import adjoint, conj, diagonal, real
from anyeig._base.random import generator
from anyeig._krylov.levels import ritz_by_levels
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.terms import Terms
from anyeig.online._sketch import ROUTINE, THOROUGH, Effort, compress, sketch_size
from anyeig.online._space import Space

# The whole n × n scatter is kept if n is at most the first of a pair and at most the second times
# the rows of a sketch. Within these limits it is exact, small, and in one-thread profiles faster.
# Pickles depend on them: `combine` needs both sides in the same form.
EXACT_LIMITS = ((512, math.inf), (1024, 24), (math.inf, 10))
# A sketch with less of the weight is a poor start for the next: at a half, on a drifting stream, a
# routine search lost more variance than one SVD a batch.
MIN_OLD_SHARE = 0.55
# An update holds at least the old spread, a term or a stack as large, and the new spread.
_COPIES = 3


class Moments(NamedTuple):
    """With X the centred rows, each times the root of its weight, the scatter is XᴴX."""

    weight: float
    squared_weight: float  # for Bessel's correction
    trace: float  # of the scatter, with nothing truncated
    mean: Array
    spread: Array  # the scatter itself if square, or else a sketch of X

    @property
    def is_exact(self) -> bool:
        return self.spread.shape[0] == self.spread.shape[1]

    @property
    def degrees_of_freedom(self) -> float:
        return self.weight - self.squared_weight / self.weight


def no_rows(space: Space, n: int, k: int) -> Moments:
    size = sketch_size(k)
    is_exact = any(n <= min(order, ratio * size) for order, ratio in EXACT_LIMITS)
    height, request = n if is_exact else size, f"a fit of {k:,} components to {n:,} columns"
    space.check_room(_COPIES * height * n, request, "Ask for fewer components.")
    return Moments(0.0, 0.0, 0.0, space.zeros(n), space.zeros(height, n))


def add_rows(space: Space, old: Moments, rows: Array, k: int, half_life: float | None) -> Moments:
    """Return the moments after more rows, the last of which has weight 1."""
    xp, count = space.xp, rows.shape[0]
    weights = xp.ones(count, dtype=space.dtype, device=space.device)
    if half_life is not None:
        old = _fade(old, 0.5 ** (count / half_life))
        ages = xp.arange(count - 1, -1, -1, device=space.device)
        weights = 0.5 ** (xp.astype(ages, real(xp, weights).dtype) / half_life) * weights
    added, squared = (_total_weight(count, half_life, power) for power in (1, 2))
    weight, mean = old.weight + added, (weights / added) @ rows
    shift, old_share = mean - old.mean, old.weight / weight
    # About this point, the scatter of the rows includes the term for the shift between the means.
    centred = rows - (mean - math.sqrt(old_share) * shift)
    if half_life is not None:
        centred = centred * xp.sqrt(weights)[:, None]
    effort = ROUTINE if old_share > MIN_OLD_SHARE else THOROUGH
    return Moments(
        weight,
        old.squared_weight + squared,
        old.trace + space.squared_norm(centred),
        mean - old_share * shift,
        _spread_with(space, old, centred, k, effort),
    )


def _total_weight(count: int, half_life: float | None, power: int) -> float:
    """Sum a power of the weights of the last rows, as a geometric series."""
    rate = 0.0 if half_life is None else -power * math.log(2) / half_life
    return math.expm1(rate * count) / math.expm1(rate) if rate else float(count)


def combine(space: Space, a: Moments, b: Moments, k: int) -> Moments:
    """Return the moments of the union of two sets of rows (Chan, Golub and LeVeque)."""
    weight, shift = a.weight + b.weight, b.mean - a.mean
    between = math.sqrt(a.weight * b.weight / weight) * shift[None, :]
    if a.is_exact:
        spread = _spread_with(space, a, between, k, THOROUGH) + b.spread
    else:
        spread = _spread_with(space, a, space.xp.concat([b.spread, between]), k, THOROUGH)
    return Moments(
        weight,
        a.squared_weight + b.squared_weight,
        a.trace + b.trace + space.squared_norm(between),
        a.mean + b.weight / weight * shift,
        spread,
    )


def principal_axes(space: Space, moments: Moments, k: int) -> tuple[Array, Array]:
    """Return the k largest eigenvalues of the scatter, and the principal axes in columns."""
    xp = space.xp
    if moments.is_exact:
        values, vectors = space.eigh(moments.spread)
        if space.is_swamped(values, k):
            values, vectors = _graded_pairs(space, moments.spread, vectors)
        return xp.maximum(values[:k], xp.zeros_like(values[:k])), conj(xp, vectors[:, :k])
    columns = xp.matrix_transpose(moments.spread[:k, :])
    vectors, lengths, _ = xp.linalg.svd(columns, full_matrices=False)
    return lengths**2, vectors


def _graded_pairs(space: Space, scatter: Array, vectors: Array) -> tuple[Array, Array]:
    """Solve again for the small variances, which columns in other units may have swamped."""
    terms = Terms(space.backend, scatter.shape[0], space.zeros(), scatter)
    sizes = diagonal(space.xp, scatter)[:, None]
    pencil = Pencil(terms, 1, None, None, generator(0), row_sizes=sizes)
    return space.descending(*ritz_by_levels(pencil, vectors))


def _spread_with(space: Space, old: Moments, centred: Array, k: int, effort: Effort) -> Array:
    if old.is_exact:
        return old.spread + adjoint(space.xp, centred) @ centred
    return compress(space, old.spread, centred, k, effort)


def _fade(old: Moments, factor: float) -> Moments:
    return Moments(
        old.weight * factor,
        old.squared_weight * factor**2,
        old.trace * factor,
        old.mean,
        old.spread * (factor if old.is_exact else math.sqrt(factor)),
    )

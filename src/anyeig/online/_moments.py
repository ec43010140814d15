"""The weighted mean and scatter of a set of rows, whole or sketched, and how two sets combine."""

import contextlib
import math
from typing import NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import adjoint, conj, diagonal, real, select
from anyeig._base.random import generator
from anyeig._krylov.bases import ritz_by_levels
from anyeig._krylov.lanczos import KrylovSpace
from anyeig._krylov.terms import Terms
from anyeig.online._rows import Batch, Dense, Matrix, NeedsEntriesError, centred, mean_row
from anyeig.online._space import Space
from anyeig.online._sparse import Sparse

# The whole n × n scatter is kept if n is at most the first of a pair and at most the second times
# the rows of a sketch. Within these limits it is exact, small, and in one-thread profiles faster.
# Pickles depend on them: `combine` needs both sides in the same form.
EXACT_LIMITS = ((512, math.inf), (1024, 24), (math.inf, 10))
# A sketch with less of the weight is a poor start for the next: at a half, on a drifting stream, a
# routine search lost more variance than one SVD a batch.
MIN_OLD_SHARE = 0.55
# An update holds at least the old spread, a term or a stack as large, and the new spread.
_COPIES = 3
# A sketch has this many rows beyond the k components, or k/4 if that is more. On flat and on
# power-law spectra, these lost less variance than a per-batch SVD of rank k at every size tried.
# On streams with 30 drifting directions, 12 lost more than that SVD in 10 cases of 24, and 20 in 6.
MIN_SPARE_ROWS = 20
# A block of new rows is this many sketches high: the least at which three Krylov steps fit in it.
BLOCK_RATIO = 4
# On narrow rows the fixed cost of a step dominates a profile, so blocks grow within these limits.
NARROW_BLOCK_ROWS = 192
NARROW_BLOCK_ENTRIES = 2**17
# A Krylov basis that fills more of the space than this takes as long as a dense solve.
MAX_FILL = 0.65
# Where the space is this many times the deepest basis, a search that has not converged stands: a
# dense solve would need the square of the order in memory, far more than sparse rows take.
MAX_SOLVE_RATIO = 4
# With fewer entries than this, dense or not, the fixed cost of the sparse steps dominates.
MIN_SPARSE_ENTRIES = 2**16


class Effort(NamedTuple):
    """How hard to search for the leading directions."""

    depths: tuple[int, ...]  # of the Krylov space, at which to test
    tolerance: float  # for the variance that a component may miss, relative to the weakest row's


# While the sketch holds most of the weight, the spare rows gain more than a short search misses.
ROUTINE = Effort((3, 5, 8, 12, 18), 3e-2)
# Otherwise the rival is one exact SVD, which this matched to 1e-9 of the variance of white noise.
THOROUGH = Effort((6, 9, 13, 20, 30), 1e-5)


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
    size = _sketch_size(k)
    is_exact = any(n <= min(order, ratio * size) for order, ratio in EXACT_LIMITS)
    height, request = n if is_exact else size, f"a fit of {k:,} components to {n:,} columns"
    space.check_room(_COPIES * height * n, request, "Ask for fewer components.")
    return Moments(0.0, 0.0, 0.0, space.zeros(n), space.zeros(height, n))


def add_rows(space: Space, old: Moments, rows: Batch, k: int, half_life: float | None) -> Moments:
    """Return the moments after more rows, the last of which has weight 1."""
    if not isinstance(rows, Sparse):
        return _fold(space, old, rows, k, half_life)
    if math.prod(rows.shape) >= MIN_SPARSE_ENTRIES:
        with contextlib.suppress(NeedsEntriesError):
            return _fold(space, old, rows, k, half_life)
    for piece in rows.dense_pieces(rows_per_fold(rows.shape[1], k)):
        old = _fold(space, old, piece, k, half_life)
    return old


def _fold(space: Space, old: Moments, rows: Batch, k: int, half_life: float | None) -> Moments:
    xp, count = space.xp, rows.shape[0]
    weights = xp.ones(count, dtype=space.dtype, device=space.device)
    if half_life is not None:
        old = _fade(old, 0.5 ** (count / half_life))
        ages = xp.arange(count - 1, -1, -1, device=space.device)
        weights = 0.5 ** (xp.astype(ages, real(xp, weights).dtype) / half_life) * weights
    added, squared = (_total_weight(count, half_life, power) for power in (1, 2))
    weight, mean = old.weight + added, mean_row(xp, rows, weights / added)
    shift, old_share = mean - old.mean, old.weight / weight
    # About this point, the scatter of the rows includes the term for the shift between the means.
    centre = mean - math.sqrt(old_share) * shift
    x, lengths = centred(xp, rows, centre, None if half_life is None else xp.sqrt(weights))
    effort = ROUTINE if old_share > MIN_OLD_SHARE else THOROUGH
    return Moments(
        weight,
        old.squared_weight + squared,
        old.trace + space.squared_norm(lengths),
        mean - old_share * shift,
        _spread_with(space, old, x, k, effort),
    )


def _total_weight(count: int, half_life: float | None, power: int) -> float:
    """Sum a power of the weights of the last rows, as a geometric series."""
    rate = 0.0 if half_life is None else -power * math.log(2) / half_life
    return math.expm1(rate * count) / math.expm1(rate) if rate else float(count)


def combine(space: Space, a: Moments, b: Moments, k: int) -> Moments:
    """Return the moments of the union of two sets of rows (Chan, Golub and LeVeque)."""
    weight, shift = a.weight + b.weight, b.mean - a.mean
    between = Dense(space.xp, math.sqrt(a.weight * b.weight / weight) * shift[None, :])
    if a.is_exact:
        spread = _spread_with(space, a, between, k, THOROUGH) + b.spread
    else:
        spread = _spread_with(space, a, between.under(b.spread), k, THOROUGH)
    return Moments(
        weight,
        a.squared_weight + b.squared_weight,
        a.trace + b.trace + space.squared_norm(between.entries),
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
    return space.descending(*ritz_by_levels(space.backend, vectors, sizes, terms.product))


def _spread_with(space: Space, old: Moments, x: Matrix, k: int, effort: Effort) -> Array:
    if old.is_exact:
        return old.spread + x.adjoint().gram()
    return _compress(space, old.spread, x, k, effort)


def _fade(old: Moments, factor: float) -> Moments:
    return Moments(
        old.weight * factor,
        old.squared_weight * factor**2,
        old.trace * factor,
        old.mean,
        old.spread * (factor if old.is_exact else math.sqrt(factor)),
    )


def _sketch_size(k: int) -> int:
    return k + max(MIN_SPARE_ROWS, k // 4)


def rows_per_fold(n: int, k: int) -> int:
    """Return how many rows are worth one call of `_compress`."""
    return max(BLOCK_RATIO * _sketch_size(k), min(NARROW_BLOCK_ROWS, NARROW_BLOCK_ENTRIES // n))


def _compress(space: Space, sketch: Array, rows: Matrix, k: int, effort: Effort) -> Array:
    """Return a sketch of `sketch` and `rows` together: orthogonal rows, the longest first."""
    xp, stack = space.xp, rows.under(sketch)
    if stack.shape[0] > stack.shape[1]:
        old_axes = space.orthonormalize(adjoint(xp, sketch))
        values, axes = _leading_pairs(space, stack.adjoint(), old_axes, k, effort)
        values = select(xp, values > space.limits.smallest_normal, values)  # undo the floor
        return adjoint(xp, axes * xp.sqrt(_shrink(space, values, k)))
    old_rows = xp.eye(stack.shape[0], sketch.shape[0], dtype=space.dtype, device=space.device)
    values, mixtures = _leading_pairs(space, stack, old_rows, k, effort)
    return stack.mixed(mixtures * xp.sqrt(_shrink(space, values, k) / values))


def _shrink(space: Space, values: Array, k: int) -> Array:
    """Take the last value off the weaker half of the spare rows, as Frequent Directions does.

    Plain truncation never admits a direction that arrives a little at a time. Here it wears the
    stale rows down until it fits, and the rows that are reported lose nothing.
    """
    protected = (k + values.shape[0]) // 2
    return space.xp.concat([values[:protected], values[protected:] - values[-1]])


def _leading_pairs(
    space: Space, factor: Matrix, start: Array, k: int, effort: Effort
) -> tuple[Array, Array]:
    """Return as many leading eigenpairs of factor·factorᴴ as `start` has columns; values > 0."""
    xp, (order, size) = space.xp, start.shape
    transposed = factor.adjoint()
    # Forming the Gram matrix takes as many flops as order/(4·size) products through the factor.
    gram = factor.gram() if order <= 4 * size * effort.depths[1] else None

    def multiply(block: Array) -> Array:
        return factor.times(transposed.times(block)) if gram is None else gram @ block

    def leading(values: Array) -> Array:
        return xp.maximum(values[:size], xp.full_like(values[:size], space.limits.smallest_normal))

    vectors = None
    if depths := [depth for depth in effort.depths if depth * size <= MAX_FILL * order]:
        krylov = KrylovSpace(space.backend, multiply, start, generator(0))
        for depth in depths:
            values, coordinates = space.descending(*krylov.grow(depth * size))
            values = leading(values)
            # A Ritz value θ with residual r is short by about r²/θ.
            missed = space.squared_norm(krylov.residuals(coordinates[:, :k]) / xp.sqrt(values[:k]))
            rounding = float(space.limits.eps) * float(values[0])
            is_last = depth == effort.depths[-1] and order > MAX_SOLVE_RATIO * depth * size
            if is_last or missed / k <= effort.tolerance * float(values[-1]) + rounding:
                vectors = krylov.vectors(coordinates[:, :size])
                break
    if vectors is None:
        values, vectors = space.eigh(factor.gram() if gram is None else gram)
    if space.is_swamped(values, k):  # an SVD resolves twice as many decades as a Gram matrix
        lengths, vectors = factor.singular_pairs()
        values = lengths**2
    return leading(values), vectors[:, :size]

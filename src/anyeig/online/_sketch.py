"""Fold new rows into a few that keep the leading principal directions."""

from typing import NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import adjoint
from anyeig._base.random import generator
from anyeig._krylov.krylov import KrylovSpace
from anyeig.online._space import Space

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


class Effort(NamedTuple):
    """How hard to search for the leading directions."""

    depths: tuple[int, ...]  # of the Krylov space, at which to test
    tolerance: float  # for the variance that a component may miss, relative to the weakest row's


# While the sketch holds most of the weight, the spare rows gain more than a short search misses.
ROUTINE = Effort((3, 5, 8, 12, 18), 3e-2)
# Otherwise the rival is one exact SVD, which this matched to 1e-9 of the variance of white noise.
THOROUGH = Effort((6, 9, 13, 20, 30), 1e-5)


def sketch_size(k: int) -> int:
    return k + max(MIN_SPARE_ROWS, k // 4)


def block_size(n: int, k: int) -> int:
    """Return how many rows are worth one call of `compress`."""
    return max(BLOCK_RATIO * sketch_size(k), min(NARROW_BLOCK_ROWS, NARROW_BLOCK_ENTRIES // n))


def compress(space: Space, sketch: Array, rows: Array, k: int, effort: Effort) -> Array:
    """Return a sketch of `sketch` and `rows` together: orthogonal rows, the longest first."""
    xp = space.xp
    stack = xp.concat([sketch, rows])
    if stack.shape[0] > stack.shape[1]:
        old_axes = space.orthonormalize(adjoint(xp, sketch))
        values, axes = _leading_pairs(space, adjoint(xp, stack), old_axes, k, effort)
        return adjoint(xp, axes * xp.sqrt(_shrink(space, values, k)))
    old_rows = xp.eye(stack.shape[0], sketch.shape[0], dtype=space.dtype, device=space.device)
    values, mixtures = _leading_pairs(space, stack, old_rows, k, effort)
    return adjoint(xp, mixtures * xp.sqrt(_shrink(space, values, k) / values)) @ stack


def _shrink(space: Space, values: Array, k: int) -> Array:
    """Take the last value off the weaker half of the spare rows, as Frequent Directions does.

    Plain truncation never admits a direction that arrives a little at a time. Here it wears the
    stale rows down until it fits, and the rows that are reported lose nothing.
    """
    protected = (k + values.shape[0]) // 2
    return space.xp.concat([values[:protected], values[protected:] - values[-1]])


def _leading_pairs(
    space: Space, factor: Array, start: Array, k: int, effort: Effort
) -> tuple[Array, Array]:
    """Return as many leading eigenpairs of factor·factorᴴ as `start` has columns; values > 0."""
    xp, (order, size) = space.xp, start.shape
    transposed = adjoint(xp, factor)
    # Forming the Gram matrix takes as many flops as order/(4·size) products through the factor.
    gram = factor @ transposed if order <= 4 * size * effort.depths[1] else None

    def multiply(block: Array) -> Array:
        return factor @ (transposed @ block) if gram is None else gram @ block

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
            if missed / k <= effort.tolerance * float(values[-1]) + rounding:
                vectors = krylov.vectors(coordinates[:, :size])
                break
    if vectors is None:
        values, vectors = space.eigh(factor @ transposed if gram is None else gram)
    if space.is_swamped(values, k):  # an SVD resolves twice as many decades as a Gram matrix
        vectors, lengths, _ = xp.linalg.svd(factor, full_matrices=False)
        values = lengths**2
    return leading(values), vectors[:, :size]

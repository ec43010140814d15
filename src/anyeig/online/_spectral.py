"""The leading eigenpair and the exponential of a Hermitian matrix, from its products."""

import math
from collections.abc import Iterator

from anyeig._base.backend import Array
from anyeig._base.matrix import adjoint, conj, identity
from anyeig._base.random import Generator
from anyeig._krylov.lanczos import KrylovSpace
from anyeig._krylov.operators import Product
from anyeig.online._space import Space

# Up to this order a dense solve beats Lanczos: a round took 0.8 ms at n = 48, and 1.3 ms at 49.
MAX_DENSE_ORDER = 48
# Lanczos restarts at this depth, which bounds its memory and fits in every larger order.
RESTART_DEPTH = MAX_DENSE_ORDER
# The top of a spectrum may be too crowded to single out a vector. Any mixture then gains the same,
# so the search also ends when a restart adds less than this to the value, relative to the norm.
MIN_PROGRESS = 1e-7
_FIRST_DEPTH = 8
# A round holds at least this many: a basis, and its copy.
LEAST_VECTORS = 2 * _FIRST_DEPTH


def leading_pair(
    space: Space, multiply: Product, start: Array, rng: Generator
) -> tuple[float, Array]:
    """Return the largest eigenvalue and its unit vector, searching from the column `start`."""
    if start.shape[0] <= MAX_DENSE_ORDER:
        values, vectors = space.eigh(multiply(identity(space.xp, start[:, 0])))
        return float(values[0]), vectors[:, :1]
    reached = -math.inf
    while True:
        krylov = KrylovSpace(space.backend, multiply, space.orthonormalize(start), rng)
        for depth in _depths(RESTART_DEPTH):
            values, coordinates = space.descending(*krylov.grow(depth))
            value, top = float(values[0]), coordinates[:, :1]
            norm = max(value, -float(values[-1]))
            if space.norm(krylov.residuals(top)) <= _tolerance(space) * norm:
                return value, krylov.vectors(top)
        start = krylov.vectors(top)
        if not value - reached > MIN_PROGRESS * norm:
            return value, start
        reached = value


def exponential_direction(
    space: Space, multiply: Product, rate: float, start: Array, rng: Generator
) -> Array:
    """Return the unit vector along exp(rate·A)·start."""
    xp, n = space.xp, start.shape[0]

    def direction(values: Array, vectors: Array, overlaps: Array) -> Array:
        # The shift cancels on normalising, and keeps the exponential from overflowing.
        growth = xp.exp(rate * (values - values[0]))
        return space.orthonormalize(vectors @ (growth[:, None] * overlaps))

    if n <= MAX_DENSE_ORDER:
        values, vectors = space.eigh(multiply(identity(space.xp, start[:, 0])))
        return direction(values, vectors, adjoint(xp, vectors) @ start)
    krylov = KrylovSpace(space.backend, multiply, space.orthonormalize(start), rng)
    for depth in _depths(n):
        values, coordinates = space.descending(*krylov.grow(depth))
        x = direction(values, coordinates, conj(xp, coordinates[0, :])[:, None])
        if rate * space.norm(krylov.residuals(x)) <= _tolerance(space):
            break
    return krylov.vectors(x)


def _depths(limit: int) -> Iterator[int]:
    """Yield the depths at which to test: growing by half bounds both the tests and the waste."""
    depth = _FIRST_DEPTH
    while depth < limit:
        yield depth
        depth += depth // 2
    yield limit


def _tolerance(space: Space) -> float:
    """Return the relative residual at which a Rayleigh quotient is exact to rounding."""
    return math.sqrt(float(space.limits.eps))

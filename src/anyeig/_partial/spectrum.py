"""A rough picture of a spectrum, from a few Lanczos steps on one random vector."""

from typing import NamedTuple

from anyeig._krylov.columns import norms
from anyeig._krylov.krylov import KrylovSpace
from anyeig._krylov.operators import Product
from anyeig._krylov.pencil import Pencil

# Enough to bring the last node within about 1% of the end of a spectrum without gaps.
STEPS = 24


class Spectrum(NamedTuple):
    """Gauss quadrature for the density of eigenvalues."""

    nodes: list[float]
    weights: list[float]
    ceiling: float  # the last node plus its residual norm

    @property
    def norm(self) -> float:
        return max(-self.nodes[0], self.nodes[-1])

    def quantile(self, fraction: float) -> float:
        """Return a value with at least about this fraction of the eigenvalues below it."""
        below = 0.0
        for node, weight in zip(self.nodes, self.weights, strict=True):
            if below >= fraction:
                return node
            below += weight
        return self.nodes[-1]


def survey(pencil: Pencil, product: Product, steps: int = STEPS) -> Spectrum:
    """Describe the spectrum of a matrix of the pencil's order and dtype."""
    space = KrylovSpace(pencil.backend, product, pencil.draw(1), pencil.rng)
    nodes, coordinates = space.grow(min(steps, pencil.n))
    weights = pencil.xp.abs(coordinates[0, :]) ** 2
    ceiling = float(nodes[-1] + norms(pencil.xp, space.residuals(coordinates[:, -1:]))[0])
    nodes, weights = ([float(x[i]) for i in range(space.size)] for x in (nodes, weights))
    return Spectrum(nodes, weights, ceiling)

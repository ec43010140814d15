"""A rough picture of a spectrum, from a few Lanczos steps on one random vector."""

import math
from typing import NamedTuple

from array_api_compat import device

from anyeig._backend import Array, Backend
from anyeig._matrix import epsilon, real
from anyeig._partial.columns import dots, norms
from anyeig._partial.storage import Product
from anyeig._partial.subspace import small_eigh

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


def survey(backend: Backend, product: Product, start: Array, steps: int = STEPS) -> Spectrum:
    """Run Lanczos from a unit column. Lost orthogonality only repeats nodes, which is harmless."""
    xp = backend.xp
    x, previous = start, start
    alphas, betas = [], [0.0]
    for _ in range(min(steps, start.shape[0])):
        y = product(x) - betas[-1] * previous
        alphas.append(float(dots(xp, x, y)[0]))
        y = y - alphas[-1] * x
        beta = float(norms(xp, y)[0])
        if not beta > 8 * epsilon(xp, x) * math.hypot(alphas[-1], betas[-1]):
            break
        betas.append(beta)
        x, previous = y / beta, x
    order = range(len(alphas))
    rows = [[alphas[i] if i == j else (abs(i - j) == 1) * betas[max(i, j)] for j in order] for i in order]
    tridiagonal = xp.asarray(rows, dtype=real(xp, x).dtype, device=device(x))
    nodes, vectors = small_eigh(backend, tridiagonal)
    weights = [float(vectors[0, i]) ** 2 for i in order]
    ceiling = float(nodes[-1]) + beta * abs(float(vectors[-1, -1]))
    return Spectrum([float(nodes[i]) for i in order], weights, ceiling)

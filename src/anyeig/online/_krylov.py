"""Block Lanczos with full reorthogonalisation, which all three learners rest on."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anyeig._backend import Array
from anyeig._matrix import adjoint, hermitian_part
from anyeig.online._space import Space

Product = Callable[[Array], Array]


class RitzPairs(NamedTuple):
    """The eigenpairs of a matrix within a subspace, in descending order."""

    values: Array
    coordinates: Array  # in columns, with respect to the basis of the subspace


class KrylovSpace:
    """The span of X, AX, A²X, … for orthonormal columns X and a Hermitian A, grown on request."""

    def __init__(
        self, space: Space, multiply: Product, start: Array, rng: np.random.Generator
    ) -> None:
        self._space, self._multiply, self._rng = space, multiply, rng
        self._width = start.shape[1]
        self.basis = start
        self._images = [multiply(self.basis)]

    def grow(self, depth: int) -> RitzPairs:
        """Extend the basis to `depth` blocks, which must fit in the whole space."""
        xp = self._space.xp
        while len(self._images) < depth:
            block = self._next_block()
            self.basis = xp.concat([self.basis, block], axis=1)
            self._images.append(self._multiply(block))
        projected = adjoint(xp, self.basis) @ xp.concat(self._images, axis=1)
        return RitzPairs(*self._space.eigh(hermitian_part(xp, projected)))

    def residuals(self, coordinates: Array) -> Array:
        """Return the part of A·basis·coordinates outside the space. Only the last block leaves."""
        return self._outside(self._images[-1]) @ coordinates[-self._width :, :]

    def _next_block(self) -> Array:
        # Where the space is already invariant, projection leaves nothing to normalise. Noise well
        # above rounding then supplies a new direction, and one more projection is enough.
        space, image = self._space, self._images[-1]
        entry = space.norm(image) / math.sqrt(image.shape[0]) or 1.0
        noise = float(space.limits.eps) ** (2 / 3) * space.normal(self._rng, *image.shape)
        return self._outside(space.orthonormalize(self._outside(image / entry + noise)))

    def _outside(self, block: Array) -> Array:
        xp = self._space.xp
        return block - self.basis @ adjoint(xp, adjoint(xp, block) @ self.basis)

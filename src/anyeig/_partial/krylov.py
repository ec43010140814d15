"""Block Lanczos with full reorthogonalisation, which the solvers and the learners all rest on."""

import numpy as np

from anyeig._backend import Array, Backend
from anyeig._matrix import epsilon, identity
from anyeig._partial.columns import inner, squared_norm
from anyeig._partial.storage import Product
from anyeig._partial.subspace import bordered, orthonormal_completion, small_eigh


class KrylovSpace:
    """The span of X, AX, A²X, … for orthonormal columns X and a Hermitian A, grown on request."""

    def __init__(
        self, backend: Backend, product: Product, start: Array, rng: np.random.Generator
    ) -> None:
        self._backend, self._product, self._rng = backend, product, rng
        self.width = start.shape[1]
        self._rows = start.mT[:0, :]  # the basis, transposed so that it grows by whole rows
        self._projected = start[:0, :0]
        self._uncoupled = 0  # the leading columns, to which the next image is orthogonal
        self._add(start)

    @property
    def size(self) -> int:
        return self._rows.shape[0]

    def grow(self, size: int) -> tuple[Array, Array]:
        """Add blocks up to `size` columns. Return the Ritz values, ascending, and coordinates."""
        while self.size + self.width <= size:
            self._add(self._next_block())
        return small_eigh(self._backend, self._projected)

    def vectors(self, coordinates: Array) -> Array:
        return self._rows.mT @ coordinates

    def residuals(self, coordinates: Array) -> Array:
        """Return the part of A·`vectors(coordinates)` outside the space."""
        return self._remainder @ coordinates[-self.width :, :]

    def restart(self, values: Array, coordinates: Array) -> None:
        """Keep only these Ritz pairs, and add the next block (Wu and Simon 2000)."""
        block = self._next_block()
        self._rows, self._uncoupled = coordinates.mT @ self._rows, 0
        self._projected = identity(self._backend.xp, coordinates) * values
        self._add(block)

    def _add(self, block: Array) -> None:
        xp, image = self._backend.xp, self._product(block)
        self._rows = xp.concat([self._rows, block.mT], axis=0)
        coupled = self._rows[self._uncoupled :, :].mT
        border = inner(xp, coupled, image)
        self._remainder = image - coupled @ border
        self._projected = bordered(xp, self._projected, border)
        self._uncoupled = self.size - self.width

    def _next_block(self) -> Array:
        backend, xp, basis = self._backend, self._backend.xp, self._rows.mT
        block = xp.linalg.qr(self._remainder)[0]
        drift = inner(xp, basis, block)
        block = block - basis @ drift
        if squared_norm(xp, drift) <= epsilon(xp, block):
            return block
        # Part of the space is invariant, so part of the remainder was rounding error or nothing.
        block = xp.linalg.qr(self._remainder)[0]
        return orthonormal_completion(backend, block, self.width, self._rng, basis)

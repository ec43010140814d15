"""Block Lanczos with full reorthogonalisation, and conjugate gradients for linear systems."""

from typing import Any

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import epsilon, identity, select
from anyeig._base.random import Generator
from anyeig._krylov.bases import bordered, orthonormal_completion, small_eigh
from anyeig._krylov.columns import dots, inner, squared_norm
from anyeig._krylov.operators import Product

# The basis grows by copying, so it is kept in pieces of about this many columns.
_PIECE_COLUMNS = 32


class KrylovSpace:
    """The span of X, AX, A²X, … for orthonormal columns X and a Hermitian A, grown on request."""

    def __init__(self, backend: Backend, product: Product, start: Array, rng: Generator) -> None:
        self._backend, self._product, self._rng = backend, product, rng
        self.width = start.shape[1]
        self._pieces: list[Array] = []  # of the basis, transposed so that they grow by whole rows
        self._projected = start[:0, :0]
        self._coupled = start.T[:0, :]  # the rows to which the next image is not orthogonal
        self._add(start)

    @property
    def size(self) -> int:
        return self._projected.shape[0]

    def grow(self, size: int) -> tuple[Array, Array]:
        """Add blocks up to `size` columns. Return the Ritz values, ascending, and coordinates."""
        while self.size + self.width <= size:
            self._add(self._next_block())
        return small_eigh(self._backend, self._projected)

    def vectors(self, coordinates: Array) -> Array:
        return (coordinates.T @ self._backend.xp.concat(self._pieces)).T

    def residuals(self, coordinates: Array) -> Array:
        """Return the part of A·`vectors(coordinates)` outside the space."""
        return self._remainder @ coordinates[-self.width :, :]

    def restart(self, values: Array, coordinates: Array) -> None:
        """Keep only these Ritz pairs, and add the next block (Wu and Simon 2000)."""
        block = self._next_block()
        self._coupled = self.vectors(coordinates).T
        self._pieces = [self._coupled]
        self._projected = identity(self._backend.xp, coordinates) * values
        self._add(block)

    def _add(self, block: Array) -> None:
        xp, image, pieces = self._backend.xp, self._product(block), self._pieces
        coupled = xp.concat([self._coupled, block.T])
        border = inner(xp, coupled.T, image)
        self._remainder = (image.T - border.T @ coupled).T
        self._projected = bordered(xp, self._projected, border)
        self._coupled = block.T
        has_room = pieces and pieces[-1].shape[0] + self.width <= _PIECE_COLUMNS
        pieces.append(xp.concat([pieces.pop(), block.T]) if has_room else block.T)

    def _next_block(self) -> Array:
        backend, xp = self._backend, self._backend.xp
        block = unprojected = xp.linalg.qr(self._remainder)[0]
        drift = 0.0
        for piece in self._pieces:
            overlap = inner(xp, piece.T, block)
            block, drift = block - piece.T @ overlap, drift + squared_norm(xp, overlap)
        if drift <= epsilon(xp, block):
            return block
        # Part of the space is invariant, so part of the remainder was rounding error or nothing.
        basis = xp.concat(self._pieces).T
        return orthonormal_completion(backend, unprojected, self.width, self._rng, basis)


class ConjugateGradients:
    """Solves a definite system for each column of `rhs`, a step at a time.

    `project` keeps the residuals in a subspace against rounding.
    """

    def __init__(
        self,
        xp: Any,
        product: Product,
        rhs: Array,
        precondition: Product | None = None,
        project: Product = lambda x: x,
    ) -> None:
        self._xp, self._product = xp, product
        self._precondition, self._project = precondition, project
        self.solution = self.heading = xp.zeros_like(rhs)
        self._set_residual(rhs)
        self._energy = xp.ones_like(self._squares)

    def step(self, is_open: Array) -> Array:
        """Advance the open columns along a new `heading` h, and return the curvatures hᴴ A h."""
        xp, z, energy = self._xp, self._residual, self._squares
        if self._precondition is not None:
            z = self._precondition(z)
            energy = dots(xp, self._residual, z)
        self.heading = z + self.heading * self._ratio(energy, self._energy, is_open)
        image = self._product(self.heading)
        curvature = dots(xp, self.heading, image)
        length = self._ratio(energy, curvature, is_open)
        self.solution, self._energy = self.solution + self.heading * length, energy
        self._set_residual(self._residual - image * length)
        return curvature

    def _ratio(self, x: Array, y: Array, is_open: Array) -> Array:
        return x / select(self._xp, is_open & (y != 0), y, self._xp.inf)

    def _set_residual(self, residual: Array) -> None:
        self._residual = self._project(residual)
        self._squares = dots(self._xp, self._residual, self._residual)
        self.residual_norms = self._xp.sqrt(self._squares)

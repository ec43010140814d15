"""Block Lanczos with full reorthogonalisation, which the solvers and the learners all rest on."""

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import epsilon, identity
from anyeig._base.random import Generator
from anyeig._krylov.columns import inner, squared_norm
from anyeig._krylov.operators import Product
from anyeig._krylov.subspace import bordered, orthonormal_completion, small_eigh

# The basis grows by copying, so it is kept in pieces of about this many columns.
_PIECE_COLUMNS = 32


class KrylovSpace:
    """The span of X, AX, A²X, … for orthonormal columns X and a Hermitian A, grown on request."""

    def __init__(self, backend: Backend, product: Product, start: Array, rng: Generator) -> None:
        self._backend, self._product, self._rng = backend, product, rng
        self.width = start.shape[1]
        self._pieces: list[Array] = []  # of the basis, transposed so that they grow by whole rows
        self._projected = start[:0, :0]
        self._coupled = start.mT[:0, :]  # the rows to which the next image is not orthogonal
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
        return (coordinates.mT @ self._backend.xp.concat(self._pieces)).mT

    def residuals(self, coordinates: Array) -> Array:
        """Return the part of A·`vectors(coordinates)` outside the space."""
        return self._remainder @ coordinates[-self.width :, :]

    def restart(self, values: Array, coordinates: Array) -> None:
        """Keep only these Ritz pairs, and add the next block (Wu and Simon 2000)."""
        block = self._next_block()
        self._coupled = self.vectors(coordinates).mT
        self._pieces = [self._coupled]
        self._projected = identity(self._backend.xp, coordinates) * values
        self._add(block)

    def _add(self, block: Array) -> None:
        xp, image, pieces = self._backend.xp, self._product(block), self._pieces
        coupled = xp.concat([self._coupled, block.mT])
        border = inner(xp, coupled.mT, image)
        self._remainder = (image.mT - border.mT @ coupled).mT
        self._projected = bordered(xp, self._projected, border)
        self._coupled = block.mT
        has_room = pieces and pieces[-1].shape[0] + self.width <= _PIECE_COLUMNS
        pieces.append(xp.concat([pieces.pop(), block.mT]) if has_room else block.mT)

    def _next_block(self) -> Array:
        backend, xp = self._backend, self._backend.xp
        block = unprojected = xp.linalg.qr(self._remainder)[0]
        drift = 0.0
        for piece in self._pieces:
            overlap = inner(xp, piece.mT, block)
            block, drift = block - piece.mT @ overlap, drift + squared_norm(xp, overlap)
        if drift <= epsilon(xp, block):
            return block
        # Part of the space is invariant, so part of the remainder was rounding error or nothing.
        basis = xp.concat(self._pieces).mT
        return orthonormal_completion(backend, unprojected, self.width, self._rng, basis)

"""What the core asks of `anyeig_backends.products` about stored matrices."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from anyeig._backend import Array
from anyeig._matrix import conj

Product: TypeAlias = Callable[[Array], Array]


class Coordinates(NamedTuple):
    """A sparse matrix as a list of entries. Entries at the same place add up."""

    rows: Array
    columns: Array
    values: Array
    shape: tuple[int, ...]

    def adjoint(self, xp: Any) -> "Coordinates":
        return Coordinates(self.columns, self.rows, conj(xp, self.values), self.shape)

    def plus(self, xp: Any, other: "Coordinates") -> "Coordinates":
        rows, columns, values = (xp.concat(both) for both in zip(self[:3], other[:3], strict=True))
        return Coordinates(rows, columns, values, self.shape)


class Recurrence(NamedTuple):
    """Steps of z ← gain·((A − centre) z + source) − damping·z_previous, column by column."""

    source: Array  # (n, m)
    centre: float
    gains: Array  # (steps, m)
    dampings: Array  # (steps, m)

    def run(self, product: Product, z: Array, previous: Array) -> tuple[Array, Array]:
        """Return the last two iterates."""
        if isinstance(product, FusedProduct):
            return product.run(self, z, previous)
        for step in range(self.gains.shape[0]):
            following = self.source - self.centre * z
            following += product(z)
            following *= self.gains[step, :]
            following -= self.dampings[step, :] * previous
            z, previous = following, z
        return z, previous


@runtime_checkable
class FusedProduct(Protocol):
    """A product whose kernel also runs a `Recurrence`, in one pass over memory a step."""

    def run(self, recurrence: Recurrence, z: Array, previous: Array) -> tuple[Array, Array]:
        """Return what `Recurrence.run` would."""

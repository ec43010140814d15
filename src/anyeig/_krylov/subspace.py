"""Orthonormal bases, and the Ritz pairs of the spaces that they span."""

from typing import Any, NamedTuple

from anyeig._base.backend import Array, Backend
from anyeig._base.errors import LinAlgError
from anyeig._base.matrix import adjoint, diagonal, epsilon, hermitian_part, pairs
from anyeig._base.random import Generator
from anyeig._krylov.columns import dots, draw, inner, nonzero, zeros
from anyeig._krylov.goal import Goal, Ritz
from anyeig._krylov.operators import Product
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.vetting import fault

# Two passes suffice unless the first met pure rounding noise.
_MAX_PASSES = 4


class Basis(NamedTuple):
    """Columns with their products."""

    x: Array
    ax: Array
    bx: Array | None = None

    def times(self, coefficients: Array) -> "Basis":
        return Basis(*(None if part is None else part @ coefficients for part in self))

    def joined(self, xp: Any, other: "Basis") -> "Basis":
        both = zip(self, other, strict=True)
        return Basis(*(None if x is None else xp.concat([x, y], axis=1) for x, y in both))


def with_products(pencil: Pencil, x: Array) -> Basis:
    return Basis(x, pencil.a(x), None if pencil.b is None else pencil.b(x))


def small_eigh(backend: Backend, projected: Array) -> tuple[Array, Array]:
    """Solve a projected problem."""
    xp = backend.xp
    if not xp.all(xp.isfinite(projected)):
        raise fault("a", "not finite")
    values, vectors = backend.eigh(hermitian_part(xp, projected), vectors=True)
    if not xp.all(xp.isfinite(values)):
        raise LinAlgError("a did not converge. Try float64.", cause="no convergence")
    return values, vectors


def whitening(backend: Backend, gram: Array, lengths: Array, eps: float) -> tuple[Array, float]:
    """Return T with Tᴴ gram T = I, less the directions that rounding has drowned.

    Also return the least eigenvalue kept of the Gram matrix of columns divided by `lengths`:
    eps over it is the orthogonality that T achieves (Stathopoulos and Wu 2002).
    """
    xp = backend.xp
    inverse = 1 / nonzero(xp, lengths)
    values, vectors = small_eigh(backend, gram * xp.multiply(*pairs(inverse)))
    noise = 4 * eps * max(float(values[-1]), 100 * eps)
    first = int(xp.count_nonzero(values <= noise))
    if first == values.shape[0]:
        return vectors[:, :0], 1.0
    if float(values[0]) < -(eps**0.25):
        raise fault("b", "not positive definite")
    return inverse[:, None] * vectors[:, first:] / xp.sqrt(values[first:]), float(values[first])


def orthonormalize(
    backend: Backend,
    x: Array,
    eps: float,
    against: Array | None = None,
    b: Product | None = None,
    b_against: Array | None = None,
) -> Array:
    """Return a B-orthonormal basis for what x adds to the span of `against`; it may be empty."""
    xp = backend.xp
    for _ in range(_MAX_PASSES):
        removed = 0.0
        if against is not None:
            overlap = inner(xp, against if b_against is None else b_against, x)
            x, removed = x - against @ overlap, dots(xp, overlap, overlap)
        gram = adjoint(xp, x) @ (x if b is None else b(x))
        lengths = xp.sqrt(xp.abs(diagonal(xp, gram)) + removed)
        transform, least = whitening(backend, gram, lengths, eps)
        x = x @ transform
        if is_accurate(least, eps):
            break
    return x


def is_accurate(least: float, eps: float) -> bool:
    """Tell whether one `whitening` left columns orthonormal to 1e-13, or else to 8 eps."""
    return eps / least <= max(1e-13, 8 * eps)


def orthonormal_completion(
    backend: Backend,
    x: Array,
    m: int,
    rng: Generator,
    against: Array | None = None,
    b: Product | None = None,
) -> Array:
    """Orthonormalise x, and add random columns up to m. All are orthogonal to `against`."""
    xp, found = backend.xp, x[:, :0]
    for _ in range(_MAX_PASSES + 1):
        known = found if against is None else xp.concat([against, found], axis=1)
        known, b_known = (known, b and b(known)) if known.shape[1] else (None, None)
        added = orthonormalize(backend, x, epsilon(xp, x), known, b, b_known)
        found = xp.concat([found, added], axis=1) if found.shape[1] else added
        if found.shape[1] >= m:
            return found
        x = draw(xp, rng, x.shape[0], m - found.shape[1], x)
    raise fault("b", "not positive definite")


def full_basis(pencil: Pencil, x: Array, m: int) -> Array:
    return orthonormal_completion(pencil.backend, x, m, pencil.rng, b=pencil.b)


def polished(pencil: Pencil, x: Array) -> Array:
    """Restore orthonormality by a Newton step, which leaves each column where it is."""
    return 1.5 * x - x @ (adjoint(pencil.xp, x) @ pencil.times_b(x) / 2)


def bordered(xp: Any, projected: Array, border: Array) -> Array:
    """Extend a Hermitian matrix by new last columns, given without their leading zeros."""
    size, (given, added) = projected.shape[0], border.shape
    border = xp.concat([zeros(xp, size + added - given, added, border), border], axis=0)
    left = xp.concat([projected, adjoint(xp, border[:size, :])], axis=0)
    return xp.concat([left, border], axis=1)


def rayleigh_ritz(pencil: Pencil, goal: Goal, x: Array) -> Ritz:
    """Return the Ritz pairs of a standard problem in the span of any m columns."""
    backend, xp, m = pencil.backend, pencil.xp, x.shape[1]
    gram = adjoint(xp, x) @ x
    transform, least = whitening(backend, gram, xp.sqrt(diagonal(xp, gram)), pencil.eps)
    if transform.shape[1] < m or not is_accurate(least, pencil.eps):
        x, transform = full_basis(pencil, x @ transform, m), None
    basis = with_products(pencil, x)
    projected = adjoint(xp, x) @ basis.ax
    if transform is None:
        values, rotation = small_eigh(backend, projected)
    else:
        # Well-conditioned columns are orthonormalised and rotated by one product.
        values, rotation = small_eigh(backend, adjoint(xp, transform) @ projected @ transform)
        rotation = transform @ rotation
    return goal.assess(pencil, values, *basis.times(rotation))

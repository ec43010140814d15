"""The log-likelihood by its definition, from a factorisation of the whole of P."""

from collections.abc import Callable

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import diagonal, epsilon, identity, select, to_basis
from anyeig._dense.eigh import eigh
from anyeig.kalman._blocks import apply, flatten, outer
from anyeig.kalman._covariance import forced_response, stacked_covariance
from anyeig.kalman._model import Model
from anyeig.kalman._smoother import gaussian_log_density

# The error of Yᵀ P⁻¹ Y is about this times the condition number of P.
FPL_TOLERANCE = 1e-13


def dense_log_likelihood(model: Model, burn_in: int | None, method: str) -> Array:
    """Return the log-likelihood, or NaN where P is singular."""
    backend, xp = model.backend, model.backend.xp
    covariance = stacked_covariance(model, model.y.shape[-2], burn_in)
    y = flatten(xp, model.y if model.drive is None else model.y - forced_response(model))
    observed = (
        xp.ones_like(y, dtype=xp.bool) if model.observed is None else flatten(xp, model.observed)
    )

    # Unlike P, the correlation matrix has eigenvalues that do not depend on the outputs' units.
    variances = select(xp, observed, backend.detach(diagonal(xp, covariance)), 1.0)
    weights = select(xp, observed, variances**-0.5)
    correlation = covariance * outer(weights)
    finite = xp.all(xp.isfinite(correlation), axis=(-2, -1))[..., None]
    correlation = xp.where((observed & finite)[..., None], correlation, identity(xp, covariance))

    pivots, coordinates = FACTORIZATIONS[method](backend, correlation, weights * y)
    noise = 8 * epsilon(xp, y) * xp.max(pivots, axis=-1, keepdims=True)
    pivots = select(xp, finite & (pivots > noise), pivots, xp.nan)
    return gaussian_log_density(
        xp.sum(xp.astype(observed, y.dtype), axis=-1),
        xp.sum(xp.log(pivots) + xp.log(variances), axis=-1),
        xp.sum(coordinates**2 / pivots, axis=-1),
    )


def _by_cholesky(backend: Backend, matrix: Array, y: Array) -> tuple[Array, Array]:
    xp = backend.xp
    lower = backend.cholesky(matrix)
    roots = diagonal(xp, lower)
    return roots**2, roots * apply(backend.invert_upper(lower.mT).mT, y)


def _by_eigh(backend: Backend, matrix: Array, y: Array) -> tuple[Array, Array]:
    return _in_eigenbasis(backend, matrix, y, *eigh(backend.detach(matrix)))


def _by_fpl(backend: Backend, matrix: Array, y: Array) -> tuple[Array, Array]:
    from anyeig._partial import partial_eigh

    pairs = partial_eigh(backend.detach(matrix), matrix.shape[-1], method="fpl", tol=FPL_TOLERANCE)
    return _in_eigenbasis(backend, matrix, y, pairs.eigenvalues, pairs.eigenvectors)


def _in_eigenbasis(
    backend: Backend, matrix: Array, y: Array, values: Array, vectors: Array
) -> tuple[Array, Array]:
    coordinates = apply(vectors.mT, y)
    if backend.is_tracked(matrix):
        # Eigenvectors have no derivative at a tie, and P often has ties. So they stay fixed,
        # and the derivative passes through the matrix that they diagonalise.
        return _by_cholesky(backend, to_basis(backend.xp, vectors, matrix), coordinates)
    return values, coordinates


# Each factorises a matrix as T diag(d) Tᵀ with |det T| = 1, and returns d and T⁻¹ y.
FACTORIZATIONS: dict[str, Callable[[Backend, Array, Array], tuple[Array, Array]]] = {
    "cholesky": _by_cholesky,
    "eigh": _by_eigh,
    "fpl": _by_fpl,
}

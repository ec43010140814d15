"""What `partial_eigh` returns."""

from typing import Generic, NamedTuple

from anyeig._base.backend import ArrayT


class PartialEighResult(NamedTuple, Generic[ArrayT]):
    """A few eigenpairs, with the evidence for them.

    Attributes
    ----------
    eigenvalues : array, shape (..., k)
        Ascending.
    eigenvectors : array, shape (..., n, k)
        Columns, with Vᴴ B V = I and the sign rule of `eigh`.
    residual_norms : array, shape (..., k)
        ‖A v − λ B v‖ for each pair.
    converged : bool array, shape (...)
        Whether all k pairs of a matrix met the tolerance.
    n_matvecs : int
        Columns multiplied by A, over the whole batch. A dense solve counts as n.
    """

    eigenvalues: ArrayT
    eigenvectors: ArrayT
    residual_norms: ArrayT
    converged: ArrayT
    n_matvecs: int

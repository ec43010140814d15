"""A matrix that is known only through its products."""

import numbers
from collections.abc import Callable, Iterable

from anyeig._backend import Array, backend_of


class Operator:
    """A Hermitian matrix, given by what it does to a block of columns.

    Parameters
    ----------
    matmat : callable
        `matmat(x, *params)` returns A x for `x` of shape (n, m). It must not modify `x`.
    n : int
        The order of the matrix.
    like : array
        Any array with the library, device and dtype that `matmat` works in.
    params : tuple of arrays
        Passed on to `matmat`. On torch, results are differentiable with respect to them.

    Examples
    --------
    >>> import anyeig, numpy as np
    >>> d = np.arange(1000.0)
    >>> scaling = anyeig.Operator(lambda x, d: d[:, None] * x, 1000, like=d, params=(d,))
    >>> anyeig.partial_eigh(scaling, 2).eigenvalues.round(6)
    array([998., 999.])
    """

    def __init__(
        self, matmat: Callable[..., Array], n: int, *, like: Array, params: Iterable[Array] = ()
    ) -> None:
        if not callable(matmat):
            raise TypeError(f"matmat must be a function; got {type(matmat).__name__}")
        if not isinstance(n, numbers.Integral) or n < 0:
            raise ValueError(f"n must be a whole number, 0 or more; got {n!r}")
        if backend_of(like) is None:
            raise TypeError(f"like must be an array; got {type(like).__name__}")
        if hasattr(params, "shape"):
            raise TypeError("params must be a tuple of arrays; for one array write params=(p,)")
        self.matmat, self.like, self.params = matmat, like, tuple(params)
        self.shape = (int(n), int(n))

    def __matmul__(self, x: Array) -> Array:
        y = self.matmat(x, *self.params)
        shape = getattr(y, "shape", None)
        if shape is None or tuple(shape) != tuple(x.shape):
            got = type(y).__name__ if shape is None else f"shape {tuple(shape)}"
            raise ValueError(f"matmat must return an array of shape {tuple(x.shape)}; got {got}")
        return y

    def __repr__(self) -> str:
        return f"Operator(n={self.shape[0]}, dtype={self.like.dtype})"

"""SciPy's sparse matrices and operators, and CuPy's copies of them, which have not run on a GPU."""

from typing import Any

import numpy as np

from anyeig.extend import Array, Coordinates, Operator


def recognise(x: Any) -> Any:
    if hasattr(x, "tocoo"):
        entries = x.tocoo()
        return Coordinates(entries.row, entries.col, entries.data, tuple(x.shape))
    if not hasattr(x, "matmat"):
        return x
    if x.shape[0] != x.shape[1]:
        raise ValueError(f"a LinearOperator must be square; got shape {x.shape}")
    if any(kind.__module__.startswith("cupyx") for kind in type(x).__mro__):
        import cupy as xp
    else:
        xp = np

    takes_blocks = True

    def matmat(block: Array) -> Array:
        nonlocal takes_blocks
        if takes_blocks:
            try:
                return x.matmat(block)
            except ValueError:  # SciPy passes (n, 1), which a matvec written for eigsh may refuse
                takes_blocks = False
        return xp.stack([x.matvec(xp.ascontiguousarray(v)) for v in block.T], axis=1)

    return Operator(matmat, x.shape[0], like=xp.zeros((), dtype=x.dtype))


def compress(matrix: Coordinates, merges: bool = True) -> Any:
    """Return CSR. Unless it `merges` the entries at one place, it may share their memory."""
    rows, columns, values, shape = matrix
    if isinstance(values, np.ndarray):
        from scipy.sparse import coo_matrix, csr_matrix

        if not merges and (rows[1:] >= rows[:-1]).all():
            starts = np.searchsorted(rows, np.arange(shape[0] + 1, dtype=rows.dtype))
            return csr_matrix((values, columns, starts), shape=shape)
    else:
        from cupyx.scipy.sparse import coo_matrix
    # The copy keeps the summing of duplicates away from the caller's arrays.
    return coo_matrix((values, (rows, columns)), shape=shape, copy=True).tocsr()


def to_dense(matrix: Coordinates) -> Array:
    return compress(matrix).toarray()


def gram(matrix: Coordinates) -> Array:
    x = compress(matrix, merges=False)
    return (x @ x.T.conj(copy=False)).toarray()


def csr_arrays(compressed: Any) -> tuple[Array, Array, Array]:
    return compressed.indptr, compressed.indices, compressed.data

"""Sparse matrices of each library, and the products that `partial_eigh` is made of."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeGuard

import numpy as np

from anyeig.extend import Array, Backend, Coordinates, Operator
from anyeig_backends.cpu import blas, threads
from anyeig_backends.cpu.host import Host, has_fast_extra

# Importing numba takes about half a second, which smaller problems would never win back.
_LEAST_SPARSE_ENTRIES = 30_000
_LEAST_DENSE_ORDER, _LEAST_LANCZOS_ORDER = 1400, 400
_LEAST_PANEL_ROWS = 2000
# The kernel reads the basis once for each column of a block, and BLAS once for all. An estimate.
_LARGEST_LANCZOS_BLOCK = 50_000
# On two cores, holding BLAS to one thread sped up sparse searches by up to 1.4 times. On many, the
# products of tall blocks need them all.
_FEW_CORES = 4
# Each product loads or recomputes every chunk, which costs far more than a few more columns.
_CHUNKED_BLOCK_SIZE = 32


def recognise(x: Any) -> Any:
    """Return a sparse matrix as `Coordinates`, one known by its products as an `Operator`.

    Anything else comes back as it is.
    """
    libraries = {kind.__module__.partition(".")[0] for kind in type(x).__mro__}
    if "torch" in libraries:
        return _sparse_module("torch").recognise(x)
    if type(x).__module__.startswith("jax.experimental.sparse"):
        return _sparse_module("jax").recognise(x)
    if libraries & {"scipy", "cupyx"}:
        return _sparse_module("cupy" if "cupyx" in libraries else "numpy").recognise(x)
    return _chunked(x) if "dask" in libraries else x


def entries(x: Any) -> Any:
    """Do what `recognise` does for a sparse matrix of any shape, and nothing for the rest."""
    return x if hasattr(type(x), "matmat") or hasattr(type(x), "dask") else recognise(x)


def _chunked(x: Any) -> Operator:
    """Leave a Dask matrix in its chunks: only narrow blocks travel."""
    from anyeig_backends.dask.chunks import gpu_chunk

    if x.ndim != 2 or x.shape[0] != x.shape[1]:
        raise ValueError(
            f"a Dask matrix must be square, unbatched and of known shape; got shape {x.shape}"
        )
    n, like = x.shape[0], np.zeros((), dtype=x.dtype, like=gpu_chunk(x))
    return Operator(lambda v: (x @ v).compute(), n, like=like, block_size=_CHUNKED_BLOCK_SIZE)


def to_dense(backend: Backend, matrix: Coordinates) -> Array:
    return _sparse_module(backend.name).to_dense(matrix)


def merged(backend: Backend, matrix: Coordinates) -> Coordinates:
    """Add up the entries at each place. The result shares no memory with the argument."""
    library = _sparse_module(backend.name)
    return library.recognise(library.compress(matrix))


def diagonal(backend: Backend, matrix: Coordinates) -> Array:
    is_kept = matrix.rows == matrix.columns
    rows, n = matrix.rows[is_kept], matrix.shape[0]
    return to_dense(backend, Coordinates(rows, 0 * rows, matrix.values[is_kept], (n, 1)))[:, 0]


def system(backend: Backend, parts: Sequence[Any]) -> Any:
    """Return what factorises sums of such matrices and knows the cost, or None if nothing does."""
    is_sparse = isinstance(parts[0], Coordinates)
    if not (is_sparse or _is_in_memory(backend, parts[0])) or not importlib.util.find_spec("scipy"):
        return None
    from anyeig_backends.sparse.factors import DenseSystem, SparseSystem

    if not is_sparse:
        return DenseSystem(backend, parts)
    values = parts[0].values
    return SparseSystem(
        backend, parts, _is_fused(backend, values) or not backend.is_on_host(values)
    )


def sparse_product(backend: Backend, matrix: Coordinates) -> Callable[[Array], Array]:
    library = _sparse_module(backend.name)
    if backend.is_tracked(matrix.values):
        return library.differentiable_product(matrix)
    compressed = library.compress(matrix, merges=False)
    if _is_fused(backend, matrix.values):
        from anyeig_backends.sparse.fused import ComplexProduct, SparseProduct

        kind = SparseProduct if _is_real(backend, matrix.values) else ComplexProduct
        product = _by_columns(backend, compressed.__matmul__)
        return kind(backend, product, *library.csr_arrays(compressed))
    return compressed.__matmul__


def rectangular_product(backend: Backend, matrix: Coordinates) -> Callable[[Array], Array]:
    """Multiply by the library's own routine: the kernels take only square matrices."""
    return _sparse_module(backend.name).compress(matrix, merges=False).__matmul__


def gram(backend: Backend, matrix: Coordinates) -> Array:
    """Return S Sᴴ, dense."""
    return _sparse_module(backend.name).gram(matrix)


def dense_product(backend: Backend, matrix: Array, is_hermitian: bool) -> Callable[[Array], Array]:
    if _is_large(backend, matrix) and _suits_kernel(backend, matrix):
        from anyeig_backends.sparse.fused import DenseProduct

        return DenseProduct(backend, matrix, is_hermitian)
    if _is_in_memory(backend, matrix):
        return _by_columns(backend, matrix.__matmul__)
    return lambda x: matrix @ x


def lanczos_basis(backend: Backend, start: Array, capacity: int, is_alone: bool) -> Any:
    """Return memory on which a kernel takes the steps of Lanczos, or None where none does.

    The kernel sees a complex vector and i times it as two, which only a pair that `is_alone` bears.
    """
    n, width = start.shape
    is_worthwhile = n >= _LEAST_LANCZOS_ORDER and n * (width - 1) <= _LARGEST_LANCZOS_BLOCK
    is_possible = _is_real(backend, start) or (is_alone and width == 1)
    if not (is_worthwhile and is_possible and _suits_kernel(backend, start)):
        return None
    from anyeig_backends.sparse.bases import LanczosBasis

    return LanczosBasis(backend, start, capacity)


def panels(backend: Backend, start: Array) -> Any:
    """Return what stands in for the core's `Blocks` in a search from this block, or None."""
    xp, (n, width) = backend.xp, start.shape
    is_line = (start.dtype, width) in ((xp.float64, 8), (xp.complex128, 4))
    if not (is_line and n >= _LEAST_PANEL_ROWS and _suits_kernel(backend, start)):
        return None
    from anyeig_backends.sparse.bases import Panels

    return functools.partial(Panels, backend)


def threads_for(
    backend: Backend, dense: Array | None, sparse: Coordinates | None
) -> contextlib.AbstractContextManager[None]:
    """Return a context for many products with a stored matrix, with short steps between them.

    BLAS's threads gain little in those steps, and would spin while the kernels need the cores.
    """
    if sparse is None:
        entries, is_held = dense, dense is not None and _is_large(backend, dense)
    else:
        entries, is_held = sparse.values, sparse.values.shape[0] >= _LEAST_SPARSE_ENTRIES
        is_held = is_held and threads.default_thread_count() <= _FEW_CORES
    if is_held and backend.name == "numpy" and _suits_kernel(backend, entries):
        return blas.single_threaded()
    return contextlib.nullcontext()


def _by_columns(backend: Backend, product: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """On a CPU, the libraries take longer over a block of two columns than over both in turn."""
    xp = backend.xp

    def multiply(x: Array) -> Array:
        if x.shape[1] != 2:
            return product(x)
        return xp.stack([product(xp.asarray(x[:, j], copy=True)) for j in range(2)], axis=1)

    return multiply


def _is_fused(backend: Backend, values: Array) -> TypeGuard[Host]:
    return values.shape[0] >= _LEAST_SPARSE_ENTRIES and _suits_kernel(backend, values)


def _is_real(backend: Backend, values: Array) -> bool:
    return backend.xp.isdtype(values.dtype, "real floating")


def _is_large(backend: Backend, dense: Array) -> bool:
    """Tell whether a dense matrix is one that the kernel multiplies faster than BLAS."""
    return dense.shape[-1] >= _LEAST_DENSE_ORDER and _is_real(backend, dense)


def _is_in_memory(backend: Backend, x: Array) -> bool:
    """Tell whether NumPy can view an array."""
    return hasattr(backend, "to_numpy") and backend.is_on_host(x) and not backend.is_tracked(x)


def _suits_kernel(backend: Backend, values: Array) -> TypeGuard[Host]:
    return _is_in_memory(backend, values) and has_fast_extra()


def _sparse_module(library: str) -> ModuleType:
    name = f"{library}_sparse" if library in ("torch", "jax") else "scipy_sparse"
    return importlib.import_module(f"{__name__}.{name}")

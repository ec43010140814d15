"""Sparse matrices, which the array API lacks, in the two dialects in use.

Those of SciPy and CuPy have `tocsr`, and sparse tensors have `to_sparse_coo`. In the format chosen
here, both have `+`, `-`, `*`, `@`, `abs`, `.T` and `.conj()`.
"""

from typing import Any

from anyeig._backend import Array


def is_sparse(a: object) -> bool:
    return hasattr(a, "tocsr") or "sparse" in str(getattr(a, "layout", ""))


def with_entries(a: Any) -> tuple[Any, Array]:
    """Return `a` in a format fit for sums and products, and its stored entries."""
    if hasattr(a, "tocsr"):
        a = a.tocsr()
        return a, a.data
    a = a.to_sparse_coo().coalesce()
    return a, a.values()


def astype(a: Any, dtype: Any) -> Any:
    return a.astype(dtype) if hasattr(a, "tocsr") else a.to(dtype)

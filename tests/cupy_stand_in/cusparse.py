"""The routines of `cupyx.cusparse` that anyeig reaches, done by SciPy."""

import importlib

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

from cupy_stand_in import tally
from cupy_stand_in.arrays import launched, values_of, wrap


def _on_host(x):
    parts = x.data._values, x.indices._values, x.indptr._values
    return getattr(sparse, f"{x.format}_array")(parts, shape=x.shape, copy=True)


def _on_device(kind, shape, *parts, **flags):
    kind = getattr(importlib.import_module("cupyx.scipy.sparse"), f"{kind}_matrix")
    return kind._from_parts(*parts, shape, **flags)


def _sort_entries(x, sort_by="r"):
    keys = x.col._values, x.row._values
    order = launched("coosort", np.lexsort, keys if sort_by == "r" else keys[::-1])
    for part in x.row, x.col, x.data:
        part._values[:] = part._values[order]


def _compress(kind, x, major, minor, count):
    starts = launched("coo2csr", np.searchsorted, major._values, np.arange(count + 1))
    return _on_device(kind, x.shape, x.data, minor, wrap(starts.astype(major.dtype)))


def _expand(x, data, indices):
    starts = x.indptr._values
    major = np.arange(len(starts) - 1, dtype=starts.dtype)
    major = wrap(launched("csr2coo", np.repeat, major, np.diff(starts)))
    places = (major, indices) if x.format == "csr" else (indices, major)
    return _on_device("coo", x.shape, data, *places)


def _multiply(a, x, transa=False):
    assert x.flags.f_contiguous
    tally.launch("spmm")
    return wrap(np.asfortranarray((_on_host(a).T if transa else _on_host(a)) @ values_of(x)))


def _as_csr(name, make, *matrices):
    tally.launch(name)
    x = make(*map(_on_host, matrices)).tocsr().sorted_indices()
    return _on_device("csr", x.shape, wrap(x.data), wrap(x.indices), wrap(x.indptr))


class _TriangularSolver:
    def __init__(self, a, lower, transa):
        assert transa == "N"
        self.a, self.lower = _on_host(a), lower

    def solve(self, b):
        x = launched("spsm", spsolve_triangular, self.a, values_of(b), self.lower)
        return wrap(np.asfortranarray(x, b.dtype))


REPLACEMENTS = {
    "getVersion": lambda: 12_600,
    "coosort": _sort_entries,
    "coo2csr": lambda x: _compress("csr", x, x.row, x.col, x.shape[0]),
    "coo2csc": lambda x: _compress("csc", x, x.col, x.row, x.shape[1]),
    "csr2coo": _expand,
    "csc2coo": _expand,
    "csc2csrEx2": lambda x: _as_csr("csc2csr", sparse.csr_array, x),
    "spgemm": lambda a, b: _as_csr("spgemm", sparse.csr_array.dot, a, b),
    "spmv": _multiply,
    "spmm": _multiply,
    "sparseToDense": lambda x: wrap(launched("sparseToDense", _on_host(x).toarray, "F")),
    "_SpSM": _TriangularSolver,
}

"""One Hermitian matrix on SciPy's LAPACK, in its own precision and without the GIL.

LAPACK reads a C-ordered array as its transpose. So the matrices here are passed conjugated, and
the vectors come back as rows.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from anyeig_backends.cpu.host import NDArray

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


@functools.cache
def _routine(name: str) -> Any:
    capsule = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[name]
    label = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = label(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None)(address)


def _call(name: str, like: NDArray, *arguments: Any) -> None:
    """Call a routine in the dtype of `like`, with flags (bytes), integers and arrays."""
    _routine(_PREFIXES[like.dtype.char] + name)(*map(_reference, arguments))


def _reference(x: Any) -> Any:
    if isinstance(x, int):
        return ctypes.byref(ctypes.c_int(x))
    return x if isinstance(x, bytes) else ctypes.c_void_p(x.ctypes.data)


def _checked(name: str, like: NDArray, *arguments: Any) -> None:
    info = np.zeros(1, np.intc)
    _call(name, like, *arguments, info)
    if info[0]:
        raise np.linalg.LinAlgError(f"{name} returned {info[0]}")


def reduce_by_cholesky(a: NDArray, b: NDArray) -> None:
    """Overwrite a triangle of a by that of L⁻¹ A L⁻ᴴ, and one of b = L Lᴴ by L⁻¹."""
    n = len(a)
    _checked("potrf", b, b"L", n, b, n)
    _checked("hegst" if a.dtype.kind == "c" else "sygst", a, 1, b"L", n, a, n, b, n)
    _checked("trtri", b, b"L", b"N", n, b, n)
    _call("laset", b, b"U", n - 1, n - 1, *[np.zeros(1, b.dtype)] * 2, b[1:], n)


def multiply(x: NDArray, inverse: NDArray, side: bytes, form: bytes) -> None:
    """Multiply x in place, from the side "L" or "R", by L⁻¹ ("N") or by L⁻ᴴ ("C")."""
    n = len(x)
    _call("trmm", x, side, b"L", form, b"N", n, n, np.ones(1, x.dtype), inverse, n, x, n)


def eigh(a: NDArray, w: NDArray, rows: NDArray | None) -> None:
    """Write the values to `w` and the vectors to `rows`. `a` is destroyed.

    These are the steps of xSYEVD, which takes the last in blocks that are too thin.
    """
    n, is_complex = len(a), a.dtype.kind == "c"
    e, tau, work = np.empty_like(w), np.empty(n, a.dtype), np.empty(32 * n, a.dtype)
    _checked("hetrd" if is_complex else "sytrd", a, b"L", n, a, n, w, e, tau, work, len(work))
    if rows is None:
        _checked("sterf", w, n, w, e)
        return
    z = np.empty(a.shape, w.dtype) if is_complex else rows
    work, integers = np.empty(1 + 4 * n + n * n, w.dtype), np.empty(3 + 5 * n, np.intc)
    _checked("stedc", w, b"I", n, w, e, z, n, work, len(work), integers, len(integers))
    if is_complex:
        rows[...] = z
    _apply_reflectors(a, tau, rows)


def _apply_reflectors(a: NDArray, tau: NDArray, rows: NDArray) -> None:
    """Multiply the vectors by each block I − V T Vᴴ of reflectors, in matrix products."""
    n = len(a)
    block = min(max(n // 8, 16), 192)
    t, work = np.empty((block, block), a.dtype), np.empty((n, block), a.dtype)
    zero, one, minus = (np.full(1, x, a.dtype) for x in (0, 1, -1))
    for first in reversed(range(0, n - 1, block)):
        k, m = min(block, n - 1 - first), n - 1 - first
        v, z = a[first, first + 1 :], rows[0, first + 1 :]
        _call("laset", a, b"U", k, k, zero, one, v, n)
        _call("larft", a, b"F", b"C", m, k, v, n, tau[first:], t, block)
        _call("gemm", a, b"C", b"N", k, n, m, one, v, n, z, n, zero, work, block)
        _call("trmm", a, b"L", b"U", b"N", b"N", k, n, one, t, block, work, block)
        _call("gemm", a, b"N", b"N", m, n, k, minus, v, n, work, block, one, z, n)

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
_Routine = ctypes.CFUNCTYPE(None)


@functools.cache
def _address(name: str) -> int:
    capsule = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[name]
    label = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = label(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)


def _call(name: str, like: NDArray, *arguments: Any) -> None:
    """Call a routine in the dtype of `like`, with flags (bytes), integers and arrays."""
    _Routine(_address(_PREFIXES[like.dtype.char] + name))(*map(_reference, arguments))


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
    """Overwrite a triangle of a by that of L⁻¹ A L⁻ᴴ, and b = L Lᴴ by L⁻¹."""
    n = len(b)
    _checked("potrf", b, b"L", n, b, n)
    _checked("hegst" if a.dtype.kind == "c" else "sygst", a, 1, b"L", n, a, n, b, n)
    _checked("trtri", b, b"L", b"N", n, b, n)
    _call("laset", b, b"U", n - 1, n - 1, *[np.zeros(1, b.dtype)] * 2, b[1:], n)


def multiply(x: NDArray, inverse: NDArray, side: bytes, form: bytes) -> None:
    """Multiply x in place, from the side "L" or "R", by L⁻¹ ("N") or by L⁻ᴴ ("C")."""
    n = len(inverse)
    _call("trmm", x, side, b"L", form, b"N", n, len(x), np.ones(1, x.dtype), inverse, n, x, n)


def tridiagonalize(a: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the two diagonals, and the factors of the reflectors, which overwrite a."""
    n, name = len(a), "hetrd" if a.dtype.kind == "c" else "sytrd"
    (d, e), tau, work = np.zeros((2, n), a.real.dtype), np.empty(n, a.dtype), np.empty_like(a[:32])
    _checked(name, a, b"L", n, a, n, d, e, tau, work, work.size)
    return d, e, tau


def eigenvalues(d: NDArray, e: NDArray) -> NDArray:
    _checked("sterf", d, len(d), d, e)
    return d


def eigenpairs(d: NDArray, e: NDArray) -> tuple[NDArray, NDArray]:
    """Solve a tridiagonal matrix. Return the values, and the vectors as rows."""
    from anyeig_backends.cpu.kernels import divide, groups

    n, lanes = len(d), groups.lanes_for(d.dtype)
    _, exponent = np.frexp(max(np.abs(d).max(), np.abs(e).max()))
    d, e, rows = np.ldexp(d, -exponent), np.ldexp(e, -exponent), np.zeros((n, n), d.dtype)
    length = (n // lanes + 2) * lanes
    reals = groups.aligned(divide.REAL_ROWS * length, d.dtype).reshape(-1, length)
    integers, spare = np.zeros((divide.INTEGER_ROWS, length), np.intc), np.empty_like(rows)
    work = reals, integers, groups.aligned(n * length, d.dtype), spare.reshape(-1)
    gemm = _address(_PREFIXES[d.dtype.char] + "gemm")
    if not divide.divide_and_conquer(0, n, d, e, rows, *work, gemm):
        raise np.linalg.LinAlgError("a secular equation did not converge")
    order = np.argsort(d, kind="stable")
    return np.ldexp(d[order], exponent), np.take(rows, order, axis=0, out=spare, mode="clip")


def reflector_blocks(a: NDArray, tau: NDArray) -> list[tuple[int, NDArray]]:
    """Join the reflectors into blocks I − V T Vᴴ, wider than xSYEVD's. List each start and T."""
    n, blocks = len(a), []
    width, (zero, one) = min(max(n // 8, 32), 128), np.arange(2).astype(a.dtype)[:, None]
    for first in reversed(range(0, n - 1, width)):
        k, v = min(width, n - 1 - first), a[first, first + 1 :]
        blocks.append((first, t := np.empty((k, k), a.dtype)))
        _call("laset", a, b"U", k, k, zero, one, v, n)
        _call("larft", a, b"F", b"C", n - 1 - first, k, v, n, tau[first:], t, k)
    return blocks


def reflect(rows: NDArray, a: NDArray, blocks: list[tuple[int, NDArray]]) -> None:
    """Turn some vectors of the tridiagonal matrix into those of a, in matrix products."""
    count, n = rows.shape
    minus, zero, one = np.arange(-1, 2).astype(a.dtype)[:, None]
    for first, t in blocks:
        k, m, v, z = len(t), n - 1 - first, a[first, first + 1 :], rows[0, first + 1 :]
        work = np.empty((k, count), a.dtype)
        _call("gemm", a, b"C", b"N", count, k, m, one, z, n, v, n, zero, work, count)
        _call("trmm", a, b"R", b"U", b"C", b"N", count, k, one, t, k, work, count)
        _call("gemm", a, b"N", b"C", m, count, k, minus, v, n, work, count, one, z, n)

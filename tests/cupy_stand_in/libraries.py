"""cuSOLVER and cuBLAS, done by LAPACK at the addresses that CuPy passes, and cuFFT.

Like them, a routine that fails leaves finite numbers and a status, and raises nothing.
"""

import functools
import types

import numpy as np
from scipy import linalg

from cupy_stand_in import tally
from cupy_stand_in.arrays import launched, values_of, wrap
from cupy_stand_in.device import at_address

_DTYPES = {"s": "f", "d": "d", "c": "F", "z": "D"}
_CUDA_DTYPES = {0: "f", 1: "d", 4: "F", 5: "D"}
_LOWER, _VECTORS = 0, 1


def _matrix(address, dtype, rows, columns, pitch):
    return at_address(address, dtype, columns, pitch).T[:rows]


def _each(addresses, count):
    return at_address(addresses, np.uintp, count)


def _lapack(name, dtype):
    return linalg.get_lapack_funcs(name, dtype=dtype)


def _eigh(a, is_lower):
    """Solve in the precision of `a`, where NumPy would widen it."""
    assert np.isfinite(a).all(), "cuSOLVER promises nothing for a matrix that is not finite"
    return _lapack("heevd" if a.dtype.kind == "c" else "syevd", a.dtype)(a, lower=is_lower)


def _xsyevd(_, __, job, side, n, kind, a, pitch, real_kind, w, *rest):
    a = _matrix(a, _CUDA_DTYPES[kind], n, n, pitch)
    values, vectors, at_address(rest[-1], "i", 1)[0] = _eigh(a, side == _LOWER)
    at_address(w, _CUDA_DTYPES[real_kind], n)[:] = values
    a[:] = vectors if job == _VECTORS else np.nan


def _potrf(dtype, _, side, n, a, pitch, *rest):
    a = _matrix(a, dtype, n, n, pitch)
    a[:], at_address(rest[-1], "i", 1)[0] = _lapack("potrf", dtype)(a, side == _LOWER, clean=False)


def _potrf_batched(dtype, _, side, n, a, pitch, info, count):
    for i, x in enumerate(_each(a, count)):
        _potrf(dtype, _, side, n, x, pitch, info + 4 * i)


def _trsm(dtype, _, side, half, op, is_unit, m, n, scale, a, a_pitch, b, b_pitch):
    a, b = _matrix(a, dtype, m, m, a_pitch), _matrix(b, dtype, m, n, b_pitch)
    options = {"side": side, "lower": half == _LOWER, "trans_a": op, "diag": is_unit}
    solve = linalg.get_blas_funcs("trsm", dtype=dtype)
    b[:] = solve(at_address(scale, dtype, 1)[0], a, b, **options)


def _trsm_batched(*arguments):
    *shared, a, a_pitch, b, b_pitch, count = arguments
    for x, y in zip(_each(a, count), _each(b, count), strict=True):
        _trsm(*shared, x, a_pitch, y, b_pitch)


def _getrf(dtype, _, m, n, a, pitch, work, pivots, info):
    a = _matrix(a, dtype, m, n, pitch)
    a[:], rows, at_address(info, "i", 1)[0] = _lapack("getrf", dtype)(a)
    at_address(pivots, "i", len(rows))[:] = rows + 1


def _getrf_batched(dtype, _, n, a, pitch, pivots, info, count):
    for i, x in enumerate(_each(a, count)):
        _getrf(dtype, _, n, n, x, pitch, None, pivots + 4 * n * i, info + 4 * i)


def _getrs(dtype, _, op, n, columns, a, a_pitch, pivots, b, b_pitch, info):
    a, b = _matrix(a, dtype, n, n, a_pitch), _matrix(b, dtype, n, columns, b_pitch)
    rows = at_address(pivots, "i", n) - 1
    b[:], at_address(info, "i", 1)[0] = _lapack("getrs", dtype)(a, rows, b, op)


def _getrs_batched(dtype, _, op, n, columns, a, a_pitch, pivots, b, b_pitch, info, count):
    for i, (x, y) in enumerate(zip(_each(a, count), _each(b, count), strict=True)):
        _getrs(dtype, _, op, n, columns, x, a_pitch, pivots + 4 * n * i, y, b_pitch, info)


def _getri_batched(dtype, _, n, a, a_pitch, pivots, c, c_pitch, info, count):
    for x in _each(c, count):
        _matrix(x, dtype, n, n, c_pitch)[:] = np.eye(n)
    _getrs_batched(dtype, _, 0, n, n, a, a_pitch, pivots, c, c_pitch, info, count)


def _geqrf(dtype, _, m, n, a, pitch, tau, *rest):
    a = _matrix(a, dtype, m, n, pitch)
    a[:], at_address(tau, dtype, min(m, n))[:], *_ = _lapack("geqrf", dtype)(a)


def _orgqr(dtype, _, m, n, k, a, pitch, tau, *rest):
    a = _matrix(a, dtype, m, n, pitch)
    a[:] = _lapack("orgqr", dtype)(a, at_address(tau, dtype, k))[0]


def _gesvd(dtype, _, u_job, vt_job, m, n, a, pitch, s, u, u_pitch, vt, vt_pitch, *rest):
    """CuPy passes `a` again as the factor that is to overwrite it."""
    is_full, a = u_job == ord("A"), _matrix(a, dtype, m, n, pitch)
    left, values, right, _ = _lapack("gesvd", dtype)(a, full_matrices=is_full)
    at_address(s, dtype.lower(), n)[:] = values
    if u_job != ord("N"):
        _matrix(u, dtype, *left.shape, u_pitch)[:] = left
        _matrix(vt, dtype, n, n, pitch if vt_job == ord("O") else vt_pitch)[:] = right


def _binding(name, routines, **others):
    module = types.ModuleType(name)
    for stem, routine in routines.items():
        for letter, dtype in _DTYPES.items():
            call = functools.partial(launched, stem, routine, dtype)
            vars(module).update({letter + stem: call, f"{letter}{stem}_bufferSize": lambda *_: 1})
    vars(module).update(others)
    return module


BINDINGS = {
    "cusolver": _binding(
        "cusolver",
        {
            **{"potrf": _potrf, "potrfBatched": _potrf_batched, "getrf": _getrf, "getrs": _getrs},
            **{"geqrf": _geqrf, "orgqr": _orgqr, "ungqr": _orgqr, "gesvd": _gesvd},
        },
        xsyevd=functools.partial(launched, "syevd", _xsyevd),
        xsyevd_bufferSize=lambda *_: (1, 1),
        createParams=object,
        destroyParams=id,
        CUSOLVER_EIG_MODE_NOVECTOR=0,
        CUSOLVER_EIG_MODE_VECTOR=_VECTORS,
    ),
    "cublas": _binding(
        "cublas",
        {
            **{"trsm": _trsm, "trsmBatched": _trsm_batched, "getrfBatched": _getrf_batched},
            **{"getrsBatched": _getrs_batched, "getriBatched": _getri_batched},
        },
        **{f"CUBLAS_OP_{name}": i for i, name in enumerate("NTC")},
        CUBLAS_FILL_MODE_LOWER=_LOWER,
        CUBLAS_FILL_MODE_UPPER=1,
        CUBLAS_SIDE_LEFT=0,
        CUBLAS_DIAG_NON_UNIT=0,
        CUBLAS_DIAG_UNIT=1,
    ),
    "cusparse": _binding(
        "cusparse",
        {},
        is_cuda_python_build=lambda: True,
        createMatDescr=int,
    ),
}


def _syevj(a, half, vectors):
    tally.launch("copy", "syevjBatched")
    stack = a._values.reshape(-1, *a.shape[-2:])
    w, v, _ = zip(*(_eigh(x, half == "L") for x in stack), strict=True)
    w, rows = wrap(np.reshape(w, a.shape[:-1])), np.array([x.T for x in v], order="C")
    return (w, wrap(rows.reshape(a.shape)).mT) if vectors else w


def _qr_batched(a, mode):
    tally.launch("copy", *["geqrf", "orgqr"] * len(a))
    result = np.linalg.qr(a._values, mode)
    return wrap(result) if mode == "r" else tuple(map(wrap, result))


def _transform(name):
    def routine(a, n=None, axis=-1, norm=None):
        return wrap(launched("fft", getattr(np.fft, name), values_of(a), n, axis, norm))

    return routine


TRANSFORMS = {name: _transform(name) for name in ("fft", "ifft", "rfft", "irfft")}


def _not_imitated(name):
    def routine(*_):
        raise NotImplementedError(f"the stand-in has no {name}")

    if name.startswith("__"):
        raise AttributeError(name)
    return routine


# CuPy compiles its wrappers of these routines, so they go with the routines.
COMPILED_WRAPPERS = _binding(
    "cupyx._cusolver",
    {},
    syevj=_syevj,
    _geqrf_orgqr_batched=_qr_batched,
    check_availability=lambda _: True,
    __getattr__=_not_imitated,
)

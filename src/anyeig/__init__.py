"""Symmetric and Hermitian eigensolvers for any array library."""

import importlib as _importlib
import typing as _typing

from anyeig._base import backend as _backend
from anyeig._base.backend import Backend
from anyeig._base.errors import LinAlgError
from anyeig._dense.broadening import TiedEigenvaluesWarning
from anyeig._dense.eigh import EighResult, Route, eigh, eigh_jvp, eigh_vjp, eigvalsh, explain
from anyeig._dense.eighb import eighb
from anyeig._dense.metric import Metric, factorize
from anyeig._dense.padding import pack
from anyeig._functions.density import DensityResult, density_matrix, projector
from anyeig._functions.matrix_function import (
    expm,
    invsqrtm,
    logm,
    matrix_function,
    matrix_function_jvp,
    matrix_function_vjp,
    nearest_psd,
    powm,
    sqrtm,
)
from anyeig_backends import table as _table

_backend.table = _table

if _typing.TYPE_CHECKING:
    from anyeig import extend, kalman, online
    from anyeig import sklearn as sklearn
    from anyeig._partial import Operator, PartialEighResult, partial_eigh
else:

    def __getattr__(name: str) -> object:
        """Load the iterative half on first use: it is most of the time of an import."""
        if name in ("extend", "kalman", "online", "sklearn"):
            return _importlib.import_module(f"anyeig.{name}")
        if name in __all__:
            return getattr(_importlib.import_module("anyeig._partial"), name)
        raise AttributeError(f"module 'anyeig' has no attribute {name!r}")

    def __dir__() -> list[str]:
        # A star import, or a tool that walks the names, must work without scikit-learn.
        return sorted({*globals(), *__all__} - {"sklearn"})


__all__ = [  # noqa: RUF022
    "eigh", "eigvalsh", "eighb", "eigh_vjp", "eigh_jvp", "EighResult",
    "factorize", "Metric", "pack", "explain", "Route",
    "matrix_function", "sqrtm", "invsqrtm", "logm", "expm", "powm", "nearest_psd",
    "matrix_function_vjp", "matrix_function_jvp", "projector", "density_matrix", "DensityResult",
    "partial_eigh", "Operator", "PartialEighResult", "online", "kalman",
    "LinAlgError", "TiedEigenvaluesWarning", "Backend", "extend",
]  # fmt: skip

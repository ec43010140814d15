"""Symmetric and Hermitian eigensolvers for any array library."""

from anyeig._backend import Backend
from anyeig._dense import EighResult, Route, eigh, eigvalsh, explain
from anyeig._eighb import eighb
from anyeig._errors import LinAlgError
from anyeig._explicit import eigh_jvp, eigh_vjp
from anyeig._metric import Metric, factorize
from anyeig._padding import pack
from anyeig._tie_warning import TiedEigenvaluesWarning

__all__ = [
    "Backend",
    "EighResult",
    "LinAlgError",
    "Metric",
    "Route",
    "TiedEigenvaluesWarning",
    "eigh",
    "eigh_jvp",
    "eigh_vjp",
    "eighb",
    "eigvalsh",
    "explain",
    "factorize",
    "pack",
]

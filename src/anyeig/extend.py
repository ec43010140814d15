"""The interface for adapters: all that they import from anyeig. See docs/adapters.md."""

from anyeig._base.backend import Array, Arrays, Backend, Rule, default_backend, device, unrecorded
from anyeig._base.errors import Status, blank
from anyeig._base.matrix import epsilon
from anyeig._dense import broadening, divided, phase, ties
from anyeig._dense.solve import Limits, solve
from anyeig._krylov.operators import Coordinates, Operator, Product, Recurrence

__all__ = [
    "Array",
    "Arrays",
    "Backend",
    "Coordinates",
    "Limits",
    "Operator",
    "Product",
    "Recurrence",
    "Rule",
    "Status",
    "blank",
    "broadening",
    "default_backend",
    "device",
    "divided",
    "epsilon",
    "phase",
    "solve",
    "ties",
    "unrecorded",
]

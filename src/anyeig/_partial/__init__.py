"""A few eigenpairs, from matrix products."""

from anyeig._krylov.operators import Operator
from anyeig._partial.request import PartialEighResult
from anyeig._partial.solver import partial_eigh

__all__ = ["Operator", "PartialEighResult", "partial_eigh"]

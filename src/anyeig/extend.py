"""The interface for adapters: all that they import from anyeig. See docs/adapters.md."""

from anyeig._base.backend import Array, Arrays, Backend, Rule, default_backend, unrecorded
from anyeig._base.declaration import DECLARATIONS
from anyeig._base.errors import LinAlgError, Status
from anyeig._base.inputs import as_direction, batch_shape, sum_to_batch
from anyeig._base.matrix import assemble, cholesky_by_columns
from anyeig._dense import broadening, divided, grading, phase, ties
from anyeig._dense.daleckii_krein import gradients
from anyeig._dense.eigh import EighResult
from anyeig._dense.metric import FactorRule, Metric
from anyeig._dense.padding import coupled_rows
from anyeig._dense.refine import refine
from anyeig._dense.rule import EighRule, pull_back
from anyeig._dense.solve import Limits, solve
from anyeig._dense.symmetry import clean
from anyeig._filter import recursions
from anyeig._functions import elementary, fermi
from anyeig._functions.density import DensityResult
from anyeig._functions.filling import fill_levels
from anyeig._functions.levels import level_widths
from anyeig._functions.matrix_function import solve_with_jet
from anyeig._krylov.operators import Coordinates, Operator, Recurrence

__all__ = [  # noqa: RUF022
    "Array", "Arrays", "Backend", "Rule", "default_backend", "unrecorded",
    "DECLARATIONS", "DensityResult", "EighResult", "LinAlgError", "Metric",
    "as_direction", "batch_shape", "sum_to_batch", "cholesky_by_columns",
    "solve", "refine", "coupled_rows", "assemble", "pull_back", "gradients",
    "fill_levels", "solve_with_jet",
    "Limits", "Status", "level_widths", "clean",
    "broadening", "divided", "elementary", "fermi", "grading", "phase", "recursions", "ties",
    "EighRule", "FactorRule",
    "Coordinates", "Operator", "Recurrence",
]  # fmt: skip

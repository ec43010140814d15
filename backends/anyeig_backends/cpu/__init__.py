"""Faster routes for arrays in main memory, shared by NumPy and torch."""

from collections.abc import Callable
from typing import Any

from anyeig._base import matrix as _matrix
from anyeig._base.backend import Arrays
from anyeig._dense import daleckii_krein as rules
from anyeig._dense import padding as _padding
from anyeig._dense import refine as _refine
from anyeig._dense import rule as _eigh_rule
from anyeig._dense import solve as _solve
from anyeig._dense import ties as _ties
from anyeig._functions.fermi import fermi_shift
from anyeig_backends.cpu import derivatives, fermi, padding, refine, solve
from anyeig_backends.cpu.host import Host
from anyeig_backends.cpu.routes import route, takes_steps
from anyeig_backends.cpu.threads import Team, default_thread_count

__all__ = ["Team", "accelerate", "default_thread_count", "route", "takes_steps"]

# Each takes the arguments of its portable definition, and leaves small jobs to it.
_FASTER: dict[Callable[..., Any], Callable[..., Any]] = {
    _solve.solve: solve.solve,
    _refine.refine: refine.refine,
    _padding.coupled_rows: padding.coupled_rows,
    _matrix.assemble: derivatives.assemble,
    _ties.part_ties: derivatives.part_ties,
    _eigh_rule.pull_back: derivatives.pull_back,
    rules.gradients: derivatives.gradients,
    fermi_shift: fermi.fermi_shift,
}


def accelerate(
    host: Host, primitive: Callable[..., Any], arrays: Arrays, options: dict[str, Any]
) -> Any:
    """Implement `Backend.accelerate`."""
    return _FASTER.get(primitive, primitive)(host, *arrays, **options)

"""Faster routes for arrays in main memory, shared by NumPy and torch."""

from collections.abc import Callable
from typing import Any

from anyeig import extend
from anyeig_backends.cpu import derivatives, filling, filtering, solve
from anyeig_backends.cpu.host import Host
from anyeig_backends.cpu.routes import route
from anyeig_backends.cpu.threads import Team, default_thread_count

__all__ = ["KERNELS", "Team", "accelerate", "default_thread_count", "route"]

# Each takes the arguments of its primitive, and leaves small jobs to it.
KERNELS: dict[Callable[..., Any], Callable[..., Any]] = {
    extend.solve: solve.solve,
    extend.refine: solve.refine,
    extend.coupled_rows: solve.coupled_rows,
    extend.assemble: derivatives.assemble,
    extend.ties.part_ties: derivatives.part_ties,
    extend.pull_back: derivatives.pull_back,
    extend.gradients: derivatives.gradients,
    extend.fermi.fermi_shift: filling.fermi_shift,
    extend.fill_levels: filling.fill_levels,
    extend.recursions.filter_gains: filtering.filter_gains,
    extend.recursions.propagate: filtering.propagate,
    extend.recursions.propagate_variance: filtering.propagate_variance,
}


def accelerate(
    host: Host, primitive: Callable[..., Any], arrays: extend.Arrays, options: dict[str, Any]
) -> Any:
    """Implement `Backend.accelerate`."""
    return KERNELS[primitive](host, *arrays, **options)

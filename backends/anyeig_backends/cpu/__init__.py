"""Faster routes for arrays in main memory, shared by NumPy and torch."""

from collections.abc import Callable
from typing import Any

from anyeig import _refine, _solve
from anyeig._backend import Arrays
from anyeig_backends.cpu import refine, solve
from anyeig_backends.cpu.host import Host
from anyeig_backends.cpu.routes import route
from anyeig_backends.cpu.threads import default_thread_count

__all__ = ["accelerate", "default_thread_count", "route"]

# Each takes the arguments of its portable definition, and leaves small jobs to it.
_FASTER: dict[Callable[..., Any], Callable[..., Any]] = {
    _solve.solve: solve.solve,
    _refine.refine: refine.refine,
}


def accelerate(
    host: Host, primitive: Callable[..., Any], arrays: Arrays, options: dict[str, Any]
) -> Any:
    """Implement `Backend.accelerate`."""
    return _FASTER.get(primitive, primitive)(host, *arrays, **options)

"""The NumPy adapter."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import array_api_compat.numpy as xp
import numpy as np

from anyeig._base.backend import Array
from anyeig._dense.eigh import EighResult, eigh, eigvalsh
from anyeig._dense.symmetry import asymmetry_tolerance
from anyeig_backends import cpu
from anyeig_backends.cpu import direct, routes
from anyeig_backends.generic import GenericBackend

# How many calls like this one a scheduler may be running at once. They share the cores.
CONCURRENT_CALLS = ContextVar("concurrent_calls", default=1)

_PLAIN = {
    inspect.unwrap(function): {
        "vectors": function is eigh,
        "tolerance": asymmetry_tolerance(0, False),
    }
    for function in (eigh, eigvalsh)
}
SOLVED_AS_GIVEN = frozenset(map(np.dtype, "fdFD"))


def _is_small(a: Array) -> bool:
    return (
        type(a) is np.ndarray
        and a.ndim == 2
        and 0 < a.shape[0] == a.shape[1] < routes.SMALLEST_BY_STEPS
        and a.dtype in SOLVED_AS_GIVEN
    )


class NumpyBackend(GenericBackend):
    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # For one small matrix and no options, the general checks cost more than the solve.
        if function in _PLAIN and len(args) == 1 and not kwargs and _is_small(args[0]):
            with np.errstate(all="ignore"):
                w, rows, status = direct.solve(args[0][None], None, None, _PLAIN[function])
            if not status[0]:
                return w[0] if rows is None else EighResult(w[0], rows[0].T)
        return function(*args, **kwargs)

    def eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        return self.library_eigh(a, vectors=vectors)

    def accelerate(self, primitive: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        return cpu.accelerate(self, primitive, arrays, options)

    def route(self, shape: tuple[int, ...], like: Array) -> tuple[str, str]:
        return cpu.route(shape)

    def asarray(self, x: Array) -> Array:
        if type(x) is not np.ndarray:
            if isinstance(x, np.ma.MaskedArray):
                raise TypeError(
                    "a masked array would lose its mask. For a matrix, pass x.filled(0), and mark "
                    "whole rows of padding with mask=. For a series with missing values, pass "
                    "x.filled(nan)."
                )
            x = np.asarray(x)
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))

    def is_readable(self, x: Array) -> bool:
        return True

    is_on_host = is_readable

    def to_numpy(self, x: Array) -> Array:
        return x

    from_numpy = to_numpy

    def team(self) -> cpu.Team:
        return cpu.Team(max(1, cpu.default_thread_count() // CONCURRENT_CALLS.get()))


BACKEND = NumpyBackend(xp, "numpy")

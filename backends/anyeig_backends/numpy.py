"""The NumPy adapter."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import array_api_compat.numpy as xp
import numpy as np

from anyeig._backend import Array
from anyeig_backends import cpu
from anyeig_backends.generic import GenericBackend

# How many calls like this one a scheduler may be running at once. They share the cores.
CONCURRENT_CALLS = ContextVar("concurrent_calls", default=1)


class NumpyBackend(GenericBackend):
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
                    "a masked array would lose its mask. Pass x.filled(0), and mark whole rows "
                    "of padding with mask=."
                )
            x = np.asarray(x)
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))

    def is_readable(self, x: Array) -> bool:
        return True

    is_on_host = is_readable

    def to_numpy(self, x: Array) -> Array:
        return x

    from_numpy = to_numpy

    def thread_count(self) -> int:
        return max(1, cpu.default_thread_count() // CONCURRENT_CALLS.get())


BACKEND = NumpyBackend(xp, "numpy")

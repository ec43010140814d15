"""The NumPy adapter."""

import functools
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import array_api_compat.numpy
import numpy as np

from anyeig.extend import Array, Arrays
from anyeig_backends import containers, cpu
from anyeig_backends.cpu import steps
from anyeig_backends.generic import GenericBackend

# NumPy wraps each reduction in layers of Python, which cost more than a small array does.
xp: Any = types.ModuleType("anyeig_backends.numpy.xp")
vars(xp).update(vars(array_api_compat.numpy))
xp.sum, xp.max, xp.min, xp.any, xp.all = (
    functools.partial(ufunc.reduce, axis=None)
    for ufunc in (np.add, np.maximum, np.minimum, np.logical_or, np.logical_and)
)

# How many calls like this one a scheduler may be running at once. They share the cores.
CONCURRENT_CALLS = ContextVar("concurrent_calls", default=1)


def _plain(x: Any) -> Any:
    return x if type(x) is np.ndarray else None


class NumpyBackend(GenericBackend):
    def plan(self, function: Callable[..., Any], keywords: list[str], arguments: Arrays) -> Any:
        planned = steps.plan(self, function, keywords, arguments, _plain)
        if planned is None:
            return self.call
        (_, defaults, pick), forward, result = planned, planned.step.forward, planned.step.result

        def call(function: Callable[..., Any], args: Arrays, kwargs: dict[str, Any]) -> Any:
            operands = pick((*args, *kwargs.values(), *defaults) if kwargs else args + defaults)
            arrays = operands and forward(False, *operands)
            return result(arrays) if arrays else function(*args, **kwargs)

        return call

    def eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        return self.library_eigh(a, vectors=vectors)

    def accelerate(self, primitive: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        return cpu.KERNELS[primitive](self, *arrays, **options)

    def route(self, shape: tuple[int, ...], like: Array) -> tuple[str, str]:
        return cpu.route(shape)

    def asarray(self, x: Array) -> Array:
        if type(x) is not np.ndarray:
            x = np.asarray(containers.unwrapped(x))
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))

    def signature(self, x: Array) -> Any:
        if type(x) is np.ndarray:
            return x.dtype, x.shape
        return type(x) if isinstance(x, np.number) else None

    def is_readable(self, x: Array) -> bool:
        return True

    is_on_host = is_readable

    to_numpy = from_numpy = staticmethod(np.asarray)

    def team(self) -> cpu.Team:
        return cpu.Team(max(1, cpu.default_thread_count() // CONCURRENT_CALLS.get()))


BACKEND: Any = NumpyBackend(xp, "numpy")

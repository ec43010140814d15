"""Offer a whole public call to the adapter, which may compile it or run it chunk by chunk."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from anyeig._backend import Array, Backend, backend_of
from anyeig._integers import call_in_double
from anyeig._room import FEW_ENTRIES, check_dense_room

F = TypeVar("F", bound=Callable[..., Any])

_MATRICES = ("a", "h", "b", "s", "l_inv")  # the parameters that decide size and precision


def delegated(function: F) -> F:
    """Send calls through `Backend.call`. The function treats each matrix of a batch on its own."""
    parameters = inspect.signature(function).parameters
    places = [(i, name) for i, name in enumerate(parameters) if name in _MATRICES]
    vectors = function.__name__ != "eigvalsh"

    def call_with_care(
        backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any], is_large: bool
    ) -> Any:
        given = [args[i] if i < len(args) else kwargs.get(name) for i, name in places]
        matrices = [x for x in (getattr(x, "b", x) for x in given) if hasattr(x, "shape")]
        if is_large and matrices:
            check_dense_room(backend, matrices, kwargs.get("mask"), vectors)
        return call_in_double(
            backend, lambda *xs, **named: backend.call(function, xs, named), args, kwargs, matrices
        )

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        backend, entries, is_floating = None, 1, True
        for x in (*args, *kwargs.values()) if kwargs else args:
            x = getattr(x, "b", x)  # a Metric belongs to the library of its b
            if hasattr(x, "shape") and (backend := backend or backend_of(x)) is not None:
                entries *= math.prod(x.shape)  # a bound, however the operands broadcast
                is_floating = is_floating and _is_floating(backend, x)
        if backend is None:
            return function(*args, **kwargs)
        if is_floating and entries <= FEW_ENTRIES:
            return backend.call(function, args, kwargs)
        return call_with_care(backend, args, kwargs, entries > FEW_ENTRIES)

    return cast(F, wrapper)


def _is_floating(backend: Backend, x: Array) -> bool:
    xp = backend.xp
    return x.dtype in (xp.float64, xp.float32, xp.complex128, xp.complex64)

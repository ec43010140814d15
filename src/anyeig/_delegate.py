"""Offer a whole public call to the adapter, which may compile it or run it chunk by chunk."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from anyeig._backend import backend_of

F = TypeVar("F", bound=Callable[..., Any])


def delegated(function: F) -> F:
    """Send calls through `Backend.call`. The function treats each matrix of a batch on its own."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()):
            x = getattr(x, "b", x)  # a Metric belongs to the library of its b
            backend = backend_of(x) if hasattr(x, "shape") else None
            if backend is not None:
                return backend.call(function, args, kwargs)
        return function(*args, **kwargs)

    return cast(F, wrapper)

"""Offer a whole public call to the adapter, which may compile it or run it chunk by chunk."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from anyeig._base.backend import Backend, backend_of
from anyeig._base.integers import call_in_double
from anyeig._base.room import FEW_ENTRIES, check_dense_room

F = TypeVar("F", bound=Callable[..., Any])

_MATRICES = ("a", "h", "b", "s", "l_inv")  # the parameters that decide size and precision


def delegated(function: F) -> F:
    """Send calls through `Backend.call`. The function treats each matrix of a batch on its own."""
    parameters, title = tuple(inspect.signature(function).parameters), function.__name__

    def call_with_care(
        backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any], is_large: bool
    ) -> Any:
        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        operands = [getattr(given[name], "b", given[name]) for name in _MATRICES if name in given]
        matrices = [x for x in operands if backend_of(x) is backend]
        if is_large and matrices:
            check_dense_room(backend, title, matrices, given)
        return call_in_double(
            backend, lambda *xs, **named: backend.call(function, xs, named), args, kwargs, matrices
        )

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        backend, first, entries, may_round = None, (), 1, False
        for x in (*args, *kwargs.values()) if kwargs else args:
            x = getattr(x, "b", x)  # a Metric belongs to the library of its b
            if hasattr(x, "shape") and (own := backend_of(x)) is not None:
                backend, xp, shape = backend or own, own.xp, x.shape
                plain = xp.float64, xp.float32, xp.complex128, xp.complex64, xp.bool
                may_round = may_round or x.dtype not in plain
                # A quick estimate: operands that match the first do not broadcast it. Under a
                # trace, sizes may be symbols.
                if own.is_readable(x) and shape not in (first[: len(shape)], first[-2:]):
                    first, entries = first or shape, entries * math.prod(shape)
        if backend is None:
            return function(*args, **kwargs)
        if may_round or entries > FEW_ENTRIES:
            return call_with_care(backend, args, kwargs, entries > FEW_ENTRIES)
        return backend.call(function, args, kwargs)

    return cast(F, wrapper)

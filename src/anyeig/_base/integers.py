"""Integers that single precision would round are solved in double, and the results rounded."""

import dataclasses
from collections.abc import Callable
from typing import Any

from anyeig._base.backend import Array, Backend, device
from anyeig._base.matrix import may_hold, select


def exceeds_single(xp: Any, x: Array) -> Array:
    """Mark the integers that float32 may not hold."""
    return xp.abs(xp.astype(x, xp.float32)) >= 2.0**24


def call_in_double(
    backend: Backend,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    matrices: list[Array],
    is_delegated: bool = True,
) -> Any:
    """Return `call(*args, **kwargs)`, with the integer arrays among its `matrices` widened.

    Results keep the precision that `as_operands` gives them.
    """
    xp = backend.xp
    integers = [x for x in matrices if xp.isdtype(x.dtype, "integral")]
    integers = integers if integers and _asks_for_single(xp, matrices) else []
    large = [x for x in integers if may_hold(backend, exceeds_single(xp, backend.asarray(x)))]
    if not large:
        return call(*args, **kwargs)
    has_double = "float64" in xp.__array_namespace_info__().dtypes(device=device(large[0]))

    def widened(x: Any) -> Any:
        if _is_metric(x):
            return dataclasses.replace(x, b=widened(x.b))
        if not any(x is y for y in large):
            return x
        return xp.astype(x, xp.float64) if has_double else _without_double(backend, x, is_delegated)

    def rounded(x: Any) -> Any:
        if isinstance(x, tuple):
            parts = [rounded(part) for part in x]
            return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)
        if _is_metric(x):  # it keeps its integers, so that its solves come here too
            return dataclasses.replace(x, b=large[0])
        if callable(x):  # a pullback
            return lambda *args, **kwargs: rounded(x(*args, **kwargs))
        if not hasattr(x, "dtype") or x.dtype not in (xp.float64, xp.complex128):
            return x
        return xp.astype(x, xp.float32 if x.dtype == xp.float64 else xp.complex64)

    result = call(*map(widened, args), **{name: widened(x) for name, x in kwargs.items()})
    return rounded(result) if has_double else result


def _is_metric(x: Any) -> bool:
    return hasattr(x, "b")


def _asks_for_single(xp: Any, arrays: list[Array]) -> bool:
    kinds = "real floating", "complex floating"
    dtypes = [x.dtype for x in arrays if xp.isdtype(x.dtype, kinds)] or [xp.asarray(0.0).dtype]
    return all(xp.finfo(dtype).bits < 64 for dtype in dtypes)


def _without_double(backend: Backend, x: Array, is_delegated: bool) -> Array:
    """Refuse to round, by NaN under a trace. On the host, `Backend.call` can turn to NumPy."""
    xp, inexact = backend.xp, exceeds_single(backend.xp, x)
    if not backend.is_readable(x):
        return select(xp, ~inexact, xp.astype(x, xp.float32), xp.nan)
    if not (is_delegated and backend.is_on_host(x)) and xp.any(inexact):
        raise ValueError(
            f"float32 would round the integers of this matrix, and {backend.name} has no float64 "
            "here. Solve it with NumPy, or convert it to float32 yourself."
        )
    return x

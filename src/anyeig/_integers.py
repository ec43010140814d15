"""Integer matrices are solved in double precision, because single would round their entries."""

import dataclasses
from collections.abc import Callable
from typing import Any

from anyeig._backend import Array, Backend, backend_of, device


def call_in_double(
    backend: Backend,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    matrices: list[Array],
) -> Any:
    """Return `call(*args, **kwargs)`, with the integer arrays among its `matrices` widened.

    Results keep the precision that `as_operands` gives them.
    """
    xp = backend.xp
    own = [x for x in matrices if backend_of(x) is backend]
    integers = [x for x in own if xp.isdtype(x.dtype, ("bool", "integral"))]
    if not integers or not _rounds_integers(xp, own):
        return call(*args, **kwargs)

    def widened(x: Any) -> Any:
        if _is_metric(x):
            return dataclasses.replace(x, b=widened(x.b))
        if isinstance(x, list):
            return [widened(term) for term in x]
        return xp.astype(x, xp.float64) if any(x is y for y in integers) else x

    def rounded(x: Any) -> Any:
        if isinstance(x, tuple):
            parts = [rounded(part) for part in x]
            return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)
        if _is_metric(x):  # it keeps its integers, so that its solves come here too
            return dataclasses.replace(x, b=integers[0])
        if callable(x):  # a pullback
            return lambda *args, **kwargs: rounded(x(*args, **kwargs))
        if not hasattr(x, "dtype") or x.dtype not in (xp.float64, xp.complex128):
            return x
        return xp.astype(x, xp.float32 if x.dtype == xp.float64 else xp.complex64)

    return rounded(call(*map(widened, args), **{name: widened(x) for name, x in kwargs.items()}))


def _is_metric(x: Any) -> bool:
    return hasattr(x, "b")


def _rounds_integers(xp: Any, arrays: list[Array]) -> bool:
    """Tell whether these operands ask for single precision, on a device that has double."""
    kinds = "real floating", "complex floating"
    dtypes = [x.dtype for x in arrays if xp.isdtype(x.dtype, kinds)] or [xp.asarray(0.0).dtype]
    if any(xp.finfo(dtype).bits >= 64 for dtype in dtypes):
        return False
    return "float64" in xp.__array_namespace_info__().dtypes(device=device(arrays[0]))

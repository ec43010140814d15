"""Turn the call of a dense function, and its pullback, into tasks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from anyeig.extend import DECLARATIONS, Array, Backend, as_direction, batch_shape, sum_to_batch
from anyeig_backends.dask.chunks import map_chunks


def call(
    backend: Backend, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Implement `Backend.call`."""
    declared = DECLARATIONS[function]
    arguments = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    arguments |= arguments.pop("options", {})
    batches, n = declared.batches(backend, arguments)
    if declared.matrices == ("b",) and "mask" in batches:
        # A metric holds b and the mask, and every array of a result has the whole batch shape.
        batch = batches["b"] = batches["mask"] = batch_shape(**batches)
        arguments["b"] = backend.xp.broadcast_to(arguments["b"], (*batch, n, n))
        arguments["mask"] = backend.xp.broadcast_to(arguments["mask"], (*batch, n))
    # A worker gets NumPy's arrays, and so takes that path.
    public = declared.public
    if not declared.cotangents:
        return map_chunks(public, arguments, batches, n)
    result = map_chunks(functools.partial(_solve_only, public), arguments, batches, n)

    def pull(**cotangents: tuple[Any, Array]) -> list[Array]:
        given = {key: as_direction(backend, key, *pair) for key, pair in cotangents.items()}
        more = dict.fromkeys(given, batch_shape(**batches))
        bars = map_chunks(
            functools.partial(_pull_back, public, tuple(given)),
            arguments | given,
            batches | more,
            n,
        )
        shapes = batches["a"], batches.get("b", ())
        return [sum_to_batch(backend.xp, *pair) for pair in zip(bars, shapes, strict=False)]

    def pull_pairs(w_bar: Array = None, v_bar: Array = None) -> tuple[Array, ...]:
        return tuple(pull(w_bar=(w_bar, result[0]), v_bar=(v_bar, result[1])))

    if len(declared.cotangents) > 1:
        return result, pull_pairs
    return result, lambda f_bar: pull(f_bar=(f_bar, result))[0]


def _solve_only(public: Callable[..., Any], /, **arguments: Any) -> Any:
    return public(**arguments)[0]


def _pull_back(public: Callable[..., Any], keys: tuple[str, ...], /, **arguments: Any) -> Any:
    """Solve a chunk again and pull back. A sum over a broadcast axis goes in its first entry."""
    cotangents = [arguments.pop(key) for key in keys]
    result, pullback = public(**arguments)
    bars, like = pullback(*cotangents), result[1] if isinstance(result, tuple) else result

    def padded(bar: Array) -> Array:
        bar = bar[(None,) * (like.ndim - bar.ndim)]
        return np.pad(bar, [(0, more) for more in np.subtract(like.shape, bar.shape)])

    return tuple(x if x is None else padded(x) for x in (bars if len(keys) > 1 else [bars]))

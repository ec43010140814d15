"""The Dask adapter: a dense function stays lazy, and runs as one task a chunk."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import array_api_compat.dask.array as xp
import numpy as np

from anyeig.extend import DECLARATIONS, Array, Backend, as_direction, batch_shape, sum_to_batch
from anyeig_backends.dask.chunks import gpu_chunk, map_chunks
from anyeig_backends.generic import GenericBackend


class DaskBackend(GenericBackend):
    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return _call(self, function, args, kwargs)

    def route(self, shape: tuple[int, ...], like: Array) -> tuple[str, str]:
        chunk = gpu_chunk(like)
        if chunk is None:
            from anyeig_backends.numpy import BACKEND as worker
        else:
            from anyeig_backends.cupy import BACKEND as worker
        route, reason = worker.route((*like.chunksize[:-2], *shape[-2:]), chunk)
        return route, f"in each chunk, {reason}"

    def asarray(self, x: Array) -> Array:
        if not hasattr(x, "chunks"):
            raise TypeError(f"expected a Dask array, got {type(x).__name__}")
        if any(map(math.isnan, x.shape)):
            raise ValueError("a Dask array has unknown sizes. Call .compute_chunk_sizes() first.")
        return x


BACKEND: Any = DaskBackend(xp, "dask")


def _call(
    backend: Backend, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Turn the call of a dense function, and its pullback, into tasks."""
    declared = DECLARATIONS[function]
    arguments = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    arguments |= arguments.pop("options", {})
    batches, n = declared.batches(backend, arguments)
    if declared.matrices == ("b",) and "mask" in batches:
        # A metric holds b and the mask, and every array of a result has the whole batch shape.
        batch = batches["b"] = batches["mask"] = batch_shape(**batches)
        arguments["b"] = backend.xp.broadcast_to(arguments["b"], (*batch, n, n))
        arguments["mask"] = backend.xp.broadcast_to(arguments["mask"], (*batch, n))
    # A worker gets the arrays of the chunks' library, and so takes that path.
    public = declared.public
    if not declared.cotangents:
        return map_chunks(public, arguments, batches, n, arguments.get(declared.pools) is not None)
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

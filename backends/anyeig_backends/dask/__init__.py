"""The Dask adapter: a dense function stays lazy, and runs on NumPy, one task a chunk."""

import math
from collections.abc import Callable
from typing import Any

import array_api_compat.dask.array as xp

from anyeig.extend import Array
from anyeig_backends import cpu
from anyeig_backends.dask import calls
from anyeig_backends.generic import GenericBackend


class DaskBackend(GenericBackend):
    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return calls.call(self, function, args, kwargs)

    def route(self, shape: tuple[int, ...], like: Array) -> tuple[str, str]:
        route, reason = cpu.route((*like.chunksize[:-2], *shape[-2:]))
        return route, f"in each chunk, {reason}"

    def asarray(self, x: Array) -> Array:
        if not hasattr(x, "chunks"):
            raise TypeError(f"expected a Dask array, got {type(x).__name__}")
        if any(map(math.isnan, x.shape)):
            raise ValueError("a Dask array has unknown sizes. Call .compute_chunk_sizes() first.")
        return x


BACKEND: Any = DaskBackend(xp, "dask")

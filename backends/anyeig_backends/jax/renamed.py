"""The public names that JAX has moved between the oldest release that works and the newest."""

from typing import Any

import jax
import jax.extend.core

from anyeig.extend import Array

_JAX: Any = jax  # the types of one release lack the names of the others
_RELEASE = jax.__version_info__

if _RELEASE < (0, 7):
    import jax.experimental.shard  # type: ignore[import-not-found]

reshard = (_JAX.sharding if _RELEASE >= (0, 7) else _JAX.experimental.shard).reshard
trace_state = (_JAX.extend.core if _RELEASE >= (0, 10) else _JAX.core).get_opaque_trace_state


def varying_axes(x: Array) -> frozenset[Any]:
    """Return the mesh axes of a `shard_map` over which an array varies."""
    kind = _JAX.typeof(x)
    return kind.manual_axis_type.varying if _RELEASE >= (0, 10) else kind.vma


def vary(x: Array, axes: tuple[Any, ...]) -> Array:
    """Mark an array as varying over more such axes."""
    if _RELEASE >= (0, 8, 2):
        return _JAX.lax.pcast(x, axes, to="varying")
    return _JAX.lax.pvary(x, axes)

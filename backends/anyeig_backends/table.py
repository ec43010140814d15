"""Which adapter serves which array type. `anyeig/__init__.py` hands this module to the core.

An adapter loads on first use, by an import statement: torch.compile cannot trace importlib.
"""

import operator
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from anyeig_backends import containers

if TYPE_CHECKING:
    from anyeig.extend import Backend


def _load(library: str) -> "Backend | None":
    if library == "numpy":
        from anyeig_backends.numpy import BACKEND
    elif library == "torch":
        from anyeig_backends.torch import BACKEND
    elif library == "cupy":
        from anyeig_backends.cupy import BACKEND
    elif library in ("jax", "jaxlib"):
        from anyeig_backends.jax import BACKEND
    elif library == "dask":
        from anyeig_backends.dask import BACKEND
    else:
        return None
    return BACKEND


def default() -> Any:
    return _load("numpy")


def sparse() -> Any:
    from anyeig_backends import sparse

    return sparse


# `Backend.signature` for common types, where a call in Python would show in a small solve.
SIGNATURES: dict[type, Callable[[Any], Hashable]] = {
    np.ndarray: operator.attrgetter("dtype", "shape"),
    int: type,
    float: type,
}
_DISCOVERED: dict[type, "Backend"] = {}


def adapter(x: object) -> "Backend":
    for kind in type(x).__mro__:
        if backend := _load(kind.__module__.partition(".")[0]):
            return backend
    if containers.is_container(x):
        return default()
    if type(x) not in _DISCOVERED:
        _DISCOVERED[type(x)] = _discover(x)
    return _DISCOVERED[type(x)]


def _discover(x: object) -> "Backend":
    from importlib.metadata import entry_points

    from array_api_compat import array_namespace, is_array_api_obj

    from anyeig_backends.generic import GenericBackend

    library = type(x).__module__.partition(".")[0]
    for entry in entry_points(group="anyeig.backends", name=library):
        return entry.load()
    if not is_array_api_obj(x):
        remedy = ".toarray()" if hasattr(x, "toarray") else "numpy.asarray"
        raise TypeError(
            f"expected a dense array or a nested list, got {type(x).__module__}."
            f"{type(x).__name__}. Convert it first, for example with {remedy}."
        )
    return GenericBackend(array_namespace(x))

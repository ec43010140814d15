"""Check the arguments of a public function, and say which of their axes are the batch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

import anyeig
from anyeig._base.backend import Array, Backend, backend_of
from anyeig._base.inputs import (
    as_direction,
    as_mask,
    as_operands,
    batch_shape,
    check_square,
    sum_to_batch,
    to_array,
    with_rank,
)
from anyeig._dense.explicit import eigh_vjp
from anyeig._dense.metric import Metric
from anyeig._functions.matrix_function import matrix_function_vjp
from anyeig_backends.dask.chunks import map_chunks

_MATRICES = ("a", "h", "b", "s", "l_inv", "a_dot", "b_dot")
_ONE_FOR_EACH_MATRIX = ("k", "p", "n_electrons", "fermi_level", "kt", "factor")


def call(
    backend: Backend, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Implement `Backend.call`."""
    arguments = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    arguments |= arguments.pop("options", {})
    batches, n = _check(backend, arguments)
    if function.__name__ == "factorize" and "mask" in batches:
        # A metric holds b and the mask, and every array of a result has the whole batch shape.
        batch = batches["b"] = batches["mask"] = batch_shape(**batches)
        arguments["b"] = backend.xp.broadcast_to(arguments["b"], (*batch, n, n))
        arguments["mask"] = backend.xp.broadcast_to(arguments["mask"], (*batch, n))
    # A worker finds a function by its public name, and then takes the NumPy path.
    name = function.__name__
    if name not in (eigh_vjp.__name__, matrix_function_vjp.__name__):
        return map_chunks(functools.partial(_solve, name), arguments, batches, n)

    result = map_chunks(functools.partial(_solve_only, name), arguments, batches, n)

    def pull(**cotangents: tuple[Any, Array]) -> list[Array]:
        given = {key: as_direction(backend, key, *pair) for key, pair in cotangents.items()}
        more = dict.fromkeys(given, batch_shape(**batches))
        bars = map_chunks(
            functools.partial(_pull_back, name, tuple(given)), arguments | given, batches | more, n
        )
        shapes = batches["a"], batches.get("b", ())
        return [sum_to_batch(backend.xp, *pair) for pair in zip(bars, shapes, strict=False)]

    def pull_pairs(w_bar: Array = None, v_bar: Array = None) -> tuple[Array, ...]:
        return tuple(pull(w_bar=(w_bar, result[0]), v_bar=(v_bar, result[1])))

    if name == eigh_vjp.__name__:
        return result, pull_pairs
    return result, lambda f_bar: pull(f_bar=(f_bar, result))[0]


def _check(backend: Backend, arguments: dict[str, Any]) -> tuple[dict[str, tuple[int, ...]], int]:
    """Make Dask arrays of the operands, in place. Return their batch shapes, and the order n."""
    matrices = {
        name: x.b if isinstance(x, Metric) else x
        for name in _MATRICES
        if (x := arguments.get(name)) is not None
    }
    owner, converted, _ = as_operands(**matrices)
    if owner is not backend:
        raise TypeError(f"a dask array is among matrices of {owner.name}")
    like, batches = converted[0], {}
    for name, x in zip(matrices, converted, strict=True):
        check_square(name, x, None if x is like else like.shape[-1])
        batches[name] = x.shape[:-2]
        if backend_of(matrices[name]) is None:  # an array keeps its dtype, which NumPy must see
            arguments[name] = x
    if arguments.get("mask") is not None:
        arguments["mask"] = as_mask(backend, arguments["mask"], like)
        batches["mask"] = arguments["mask"].shape[:-1]
    for name in _ONE_FOR_EACH_MATRIX:
        x = arguments.get(name)
        if isinstance(x, np.ndarray | np.generic) and x.ndim == 0:
            arguments[name] = x.item()
        elif not isinstance(x, int | float | None):
            arguments[name] = to_array(backend, name, x, like)
            batches[name] = arguments[name].shape
    batch_shape(**batches)
    return batches, like.shape[-1]


def _solve(name: str, /, **arguments: Any) -> Any:
    return getattr(anyeig, name)(**arguments)


def _solve_only(name: str, /, **arguments: Any) -> Any:
    return _solve(name, **arguments)[0]


def _pull_back(name: str, keys: tuple[str, ...], /, **arguments: Any) -> tuple[Array, ...]:
    """Solve a chunk again and pull back. A sum over a broadcast axis goes in its first entry."""
    cotangents = [arguments.pop(key) for key in keys]
    result, pullback = _solve(name, **arguments)
    bars, like = pullback(*cotangents), result[1] if isinstance(result, tuple) else result

    def padded(bar: Array) -> Array:
        bar = with_rank(np, bar, like.ndim)
        return np.pad(bar, [(0, more) for more in np.subtract(like.shape, bar.shape)])

    return tuple(x if x is None else padded(x) for x in (bars if len(keys) > 1 else [bars]))

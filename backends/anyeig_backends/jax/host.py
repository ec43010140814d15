"""Run the NumPy adapter, and so the CPU kernels, on the memory of JAX arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from anyeig.extend import Array, Arrays, Rule
from anyeig_backends.cpu.threads import pool
from anyeig_backends.numpy import BACKEND as NUMPY


def run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function on NumPy views of concrete arrays that share one CPU device."""
    arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
    # As in JAX's own functions, results are tied to the device only if an input is.
    device = arrays[0].device if any(x.committed for x in arrays) else None

    def to_jax(x: Any) -> Any:
        return jax.device_put(x, device) if isinstance(x, np.ndarray | np.generic) else x

    def to_numpy(x: Any) -> Any:
        if isinstance(x, jax.Array):
            return np.asarray(x)
        if callable(x) and not is_ours(x):  # a user's function is written for JAX arrays
            return lambda w: to_numpy(x(to_jax(w)))
        return x

    args, kwargs = jax.tree.map(to_numpy, (args, kwargs))
    return jax.tree.map(to_jax, function(*args, **kwargs))


def is_ours(function: Callable[..., Any]) -> bool:
    """Tell whether a function is one of anyeig's, which serve any array library."""
    return str(getattr(function, "__module__", "")).startswith("anyeig.")


def callback(rule: Rule, inputs: Arrays, specs: Arrays) -> Arrays:
    """Return `rule.forward(*inputs)`, computed by NumPy when the compiled program runs."""
    # XLA flushes subnormal numbers while it runs a callback. Threads started there would inherit
    # that mode for good, and change the results of later NumPy and torch calls. So start one now.
    thread = pool("anyeig-jax")

    def forward(_: Any, targets: Arrays, *buffers: Array) -> None:
        outputs = thread.submit(NUMPY.apply, rule, *jax.tree.map(np.asarray, buffers)).result()
        for target, x in zip(targets, outputs, strict=True):
            if target is not None:
                np.asarray(target)[...] = x

    # `pure_callback` copies its operands on XLA's threads, and deadlocks if they all wait on it.
    return buffer_callback(forward, specs)(*inputs)

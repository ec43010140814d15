"""What kind of JAX array is this, and is a transformation running?"""

import jax

from anyeig.extend import Array
from anyeig_backends.jax.renamed import trace_state

with jax.core.eval_context():
    _UNTRANSFORMED = trace_state()


def is_tracer(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_transforming() -> bool:
    """Tell whether the caller is inside jit, vmap, grad or the like."""
    return trace_state() != _UNTRANSFORMED


def is_staging() -> bool:
    """Tell whether even operations on constants give tracers, as they do under jit."""
    return is_transforming() and is_tracer(jax.lax.bitwise_not(True))


def is_on_cpu(x: Array) -> bool:
    """Tell whether a concrete array lies whole on one CPU device."""
    return isinstance(x.device, jax.Device) and x.device.platform == "cpu"

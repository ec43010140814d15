"""The JAX adapter. It has run on the CPU only."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import jax
import jax.numpy as jnp

from anyeig.extend import Array, Arrays, Metric, Rule
from anyeig_backends import cpu
from anyeig_backends.generic import GenericBackend
from anyeig_backends.jax import calls, facts, host, primitives
from anyeig_backends.numpy import BACKEND as NUMPY

_OPTIONS = ["scheme", "rcond"]
jax.tree_util.register_dataclass(
    Metric, [field.name for field in fields(Metric) if field.name not in _OPTIONS], _OPTIONS
)


class JaxBackend(GenericBackend):
    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return calls.call(function, args, kwargs)

    def apply(self, rule: Rule, *inputs: Array) -> Arrays:
        if self.is_tracked(*inputs) or facts.is_staging():
            return primitives.apply(self, rule, inputs)
        return super().apply(rule, *inputs)

    def detach(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x) if facts.is_tracer(x) else x

    def slope(self, f: Callable[[Array], Array]) -> Callable[[Array], Array]:
        def derivative(x: Array) -> Array:
            _, slope = jax.jvp(f, (x,), (jnp.ones_like(x),))
            return jnp.zeros_like(x) if slope.dtype == jax.dtypes.float0 else slope

        return derivative

    def eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        # The input is Hermitian already, and averaging its triangles could overflow.
        w, v = jnp.linalg.eigh(a, symmetrize_input=False)
        return w, v if vectors else None

    def cholesky(self, b: Array) -> Array:
        return jnp.linalg.cholesky(b, symmetrize_input=False)

    def invert_upper(self, u: Array) -> Array:
        eye = jnp.broadcast_to(jnp.eye(u.shape[-1], dtype=u.dtype), u.shape)
        return jax.lax.linalg.triangular_solve(u, eye, left_side=True, lower=False)

    def accelerate(self, primitive: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        is_on_host = all(x is None or self.is_on_host(x) for x in arrays)
        return self.offload(cpu.KERNELS[primitive] if is_on_host else primitive, *arrays, **options)

    def offload(self, job: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        if not all(x is None or self.is_on_host(x) for x in arrays):
            return job(self, *arrays, **options)
        with NUMPY.exact_arithmetic():
            return host.run(functools.partial(job, NUMPY), arrays, options)

    def branch(self, needed: Array, work: Callable[[], Arrays], idle: Arrays) -> Arrays:
        return primitives.branch(needed, work, idle)

    def repeat(self, step: Callable[..., Arrays], *state: Array) -> Arrays:
        if self.is_readable(state[0]):
            return super().repeat(step, *state)
        return jax.lax.while_loop(lambda x: jnp.any(x[0]), lambda x: step(*x), state)

    def route(self, shape: tuple[int, ...], like: Array) -> tuple[str, str]:
        on_cpu = jax.default_backend() == "cpu" if facts.is_tracer(like) else facts.is_on_cpu(like)
        return cpu.route(shape) if on_cpu else super().route(shape, like)

    def exact_arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        # By default a GPU multiplies float32 matrices in TensorFloat-32.
        return jax.default_matmul_precision("highest")

    def asarray(self, x: Array) -> Array:
        if hasattr(x, "todense"):
            raise TypeError(
                f"expected a dense array, got {type(x).__name__}. Call .todense() first."
            )
        return x

    def is_readable(self, x: Array) -> bool:
        return not facts.is_tracer(x) and not facts.is_staging()

    def is_on_host(self, x: Array) -> bool:
        return self.is_readable(x) and facts.is_on_cpu(x)

    def is_tracked(self, *arrays: Array) -> bool:
        # What jit traces now may be differentiated later.
        return any(map(facts.is_tracer, arrays))


BACKEND: Any = JaxBackend(jnp, "jax")

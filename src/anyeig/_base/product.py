"""Matrix products outside the rules, whose backward passes keep full precision too."""

from typing import NamedTuple

from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.inputs import with_rank
from anyeig._base.matrix import adjoint, total


class ProductRule(NamedTuple):
    """(x, y) → (x y,). As a rule it runs under `exact_arithmetic` in every pass."""

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        return (inputs[0] @ inputs[1],)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        (x, y), (x_dot, y_dot) = inputs, tangents
        return (total(None if x_dot is None else x_dot @ y, None if y_dot is None else x @ y_dot),)

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        (x, y), (bar,) = inputs, cotangents
        if bar is None:
            return None, None
        return bar @ adjoint(backend.xp, y), adjoint(backend.xp, x) @ bar


def product(backend: Backend, first: Array, *others: Array) -> Array:
    """Multiply stacks of matrices, from left to right."""
    for other in others:
        rank = max(first.ndim, other.ndim)
        operands = (with_rank(backend.xp, x, rank) for x in (first, other))
        (first,) = backend.apply(ProductRule(), *operands)
    return first

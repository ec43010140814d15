"""Conjugate gradients on a block of independent columns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._krylov.columns import dots, nonzero
from anyeig._krylov.operators import Product


class Step(NamedTuple):
    solution: Array
    residual_norms: Array
    curvature: Array  # the Rayleigh quotient of the direction taken


def conjugate_gradients(xp: Any, product: Product, rhs: Array) -> Iterator[Step]:
    """Yield ever better solutions of a definite system, without end."""
    solution, residual, heading = xp.zeros_like(rhs), rhs, rhs
    energy = dots(xp, rhs, rhs)
    while True:
        image = product(heading)
        curvature, squares = dots(xp, heading, image), dots(xp, heading, heading)
        length, last_energy = energy / nonzero(xp, curvature), energy
        solution, residual = solution + length * heading, residual - length * image
        energy = dots(xp, residual, residual)
        heading = residual + energy / nonzero(xp, last_energy) * heading
        yield Step(solution, xp.sqrt(energy), curvature / nonzero(xp, squares))

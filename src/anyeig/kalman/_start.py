"""The distribution of the first state: stationary, after a burn-in, or diffuse."""

from typing import Any

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import epsilon
from anyeig.kalman._blocks import inner


def gramian(xp: Any, a: Array, q: Array, n_terms: int) -> Array:
    """Return the sum of Aʲ Q Aʲᵀ over j < `n_terms`, in O(log n_terms) products."""
    result = xp.zeros_like(q)
    while n_terms:
        if n_terms % 2:
            result = q + a @ result @ a.mT
        n_terms //= 2
        if n_terms:
            q, a = q + a @ q @ a.mT, a @ a
    return result


def stability(backend: Backend, a: Array, eps: float) -> tuple[Array, int]:
    """Tell which A are stable, and how many terms of `gramian` make a stationary covariance.

    Rounding moves a pole on the unit circle by a multiple of `eps`, the precision that A was
    given in. A is stable if its powers decay much faster than that would explain: its poles
    must be about 3e-11 inside the circle, or 3e-5 in single precision.
    """
    xp = backend.xp
    power, n_terms = backend.detach(a), 1
    while True:
        power, n_terms = xp.linalg.matrix_power(power, 16), 16 * n_terms
        stable = inner(xp, power, power) < epsilon(xp, a) ** 2
        if n_terms > eps**-0.75 / 4 or (backend.is_readable(stable) and xp.all(stable)):
            return stable, n_terms

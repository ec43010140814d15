"""Decide whether each matrix of a stack is finite and Hermitian."""

from typing import Any

from anyeig import _errors as errors
from anyeig._backend import Array, Backend, device
from anyeig._matrix import adjoint, epsilon, largest_entry, may_hold, pairs, select
from anyeig._padding import zero_padding

# torch.autograd.gradcheck moves one entry by 1e-6, whatever the scale of its row.
GRADCHECK_STEP = 2e-6

_STATUSES = {
    "a": (errors.A_NOT_FINITE, errors.A_NOT_HERMITIAN),
    "b": (errors.B_NOT_FINITE, errors.B_NOT_HERMITIAN),
}


def asymmetry_tolerance(input_eps: float, symmetrize: bool) -> float | None:
    """Return the `tolerance` of `clean`: plain asymmetry, relative to the rows that it joins."""
    # 1e-3 is above the noise of a float32 inverse at condition 1e3, and below the entries that a
    # single filled triangle leaves out. A named constant would become a symbol in torch.compile.
    return None if symmetrize else max(1e-3, 4 * input_eps)


def rounding_noise(eps: float) -> float:
    """Return the asymmetry, relative to the largest entry, that is never questioned."""
    return eps ** (2 / 3)


def clean(
    backend: Backend, x: Array, mask: Array | None, tolerance: float | None, operand: str = "a"
) -> tuple[Array, Array]:
    """Return the Hermitian part with zero padding, and a status. A matrix that fails is zeroed."""
    xp = backend.xp
    x = zero_padding(xp, x, mask)
    skew = adjoint(xp, x) - x
    size = largest_entry(xp, x)
    noise = rounding_noise(epsilon(xp, x)) * size
    hermitian = x + skew / 2
    # Written so that NaN and infinity are doubtful too.
    if not may_hold(backend, ~(largest_entry(xp, skew) - noise <= 0)):
        return hermitian, xp.zeros(size.shape, dtype=xp.int8, device=device(x))

    not_finite, not_hermitian = _STATUSES[operand]
    status = errors.flag(xp, ~xp.isfinite(size), not_finite)
    if tolerance is None:
        hermitian = xp.where(xp.isfinite(skew), hermitian, x / 2 + adjoint(xp, x) / 2)
    else:
        asymmetric = _is_asymmetric(xp, x, skew, size, noise, tolerance)
        status = xp.maximum(status, errors.flag(xp, asymmetric, not_hermitian))
    return select(xp, (status == errors.OK)[..., None, None], hermitian), status


def _is_asymmetric(
    xp: Any, x: Array, skew: Array, size: Array, noise: Array, tolerance: float
) -> Array:
    # Each entry is judged against its own two rows, so that grading hides nothing.
    moduli = xp.abs(x)
    rows = xp.maximum(xp.max(moduli, axis=-1), xp.max(moduli, axis=-2))
    step = xp.minimum(tolerance * size, xp.full_like(size, GRADCHECK_STEP))
    allowed = tolerance * xp.minimum(*pairs(rows)) + (noise + step)[..., None, None]
    return xp.any(xp.abs(skew) > allowed, axis=(-2, -1))

"""Decide whether each matrix of a stack is finite and Hermitian.

Dense and sparse matrices, the rounds of a learner and covariances are all held to this one rule:
a matrix is refused if some entry `is_plain`ly off, and the asymmetry as a whole is no rounding.
"""

from typing import Any, NamedTuple

from anyeig._base import errors
from anyeig._base.backend import Array, Backend, device
from anyeig._base.errors import Status
from anyeig._base.matrix import adjoint, epsilon, largest_entry, may_hold, pairs, select
from anyeig._dense.padding import zero_padding

# Of the rows that an entry joins. It is below the entries that one filled triangle leaves out.
ROW_TOLERANCE = 1e-3
# torch.autograd.gradcheck moves one entry by 1e-6, whatever the scale of its row.
GRADCHECK_STEP = 2e-6
# In eps: what a sum that cancels leaves of its terms, as in H(k) where two bands touch.
_CANCELLED = 128

STATUSES = {
    "a": (Status.A_NOT_FINITE, Status.A_NOT_HERMITIAN),
    "b": (Status.B_NOT_FINITE, Status.B_NOT_HERMITIAN),
}


def asymmetry_tolerance(input_eps: float, symmetrize: bool) -> float | None:
    """Return the `tolerance` of `clean`: the ‖A − Aᴴ‖/‖A‖ that rounding may have left."""
    # An inverse or a product under autocast leaves percents in single precision. A named constant
    # would become a symbol in torch.compile.
    return None if symmetrize else 0.05 if input_eps > 1e-10 else 0.0


def rounding_noise(eps: float) -> float:
    """Return the asymmetry, relative to the largest entry, that is never questioned."""
    return eps ** (2 / 3)


def is_plain(xp: Any, skew: Array, rows: Array, size: Array) -> Array:
    """Judge |A − Aᴴ| against its own rows, so that grading hides nothing. `size` is the largest."""
    return skew > ROW_TOLERANCE * rows + rounding_noise(epsilon(xp, size)) * size


class Asymmetry(NamedTuple):
    """How each matrix as a whole differs from its adjoint."""

    skew: Array  # ‖A − Aᴴ‖
    norm: Array  # ‖A‖, both in the Frobenius norm
    unequal: Array  # how many entries differ from their mirror image
    one_sided: Array  # and how many of those are, or face, an exact zero

    @property
    def is_triangle(self) -> Array:
        return 2 * self.one_sided >= self.unequal

    def is_rounding(self, tolerance: float, n: int) -> Array:
        is_stray = 32 * self.unequal < n  # rounding touches more than a few entries of many
        return (self.skew <= tolerance * self.norm) & ~self.is_triangle & ~is_stray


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

    not_finite, not_hermitian = STATUSES[operand]
    status = errors.flag(xp, ~xp.isfinite(size), not_finite)
    if tolerance is None:
        hermitian = xp.where(xp.isfinite(skew), hermitian, x / 2 + adjoint(xp, x) / 2)
    else:
        asymmetric = _is_asymmetric(backend, x, xp.abs(skew), size, tolerance)
        status = xp.maximum(status, errors.flag(xp, asymmetric, not_hermitian))
    return select(xp, (status == Status.OK)[..., None, None], hermitian), status


def _is_asymmetric(backend: Backend, x: Array, skew: Array, size: Array, tolerance: float) -> Array:
    xp, axes = backend.xp, (-2, -1)
    moduli = xp.abs(x)
    rows = xp.maximum(xp.max(moduli, axis=-1), xp.max(moduli, axis=-2))
    largest = size[..., None, None]
    step = xp.clip(ROW_TOLERANCE * largest, max=GRADCHECK_STEP)
    plain = xp.any(is_plain(xp, skew - step, xp.minimum(*pairs(rows)), largest), axis=axes)
    if not may_hold(backend, plain):
        return plain
    unit, is_zero = select(xp, largest > 0, largest, 1.0), moduli == 0
    whole = Asymmetry(
        *(xp.linalg.matrix_norm(y / unit) for y in (skew, moduli)),
        *(xp.count_nonzero(y, axis=axes) for y in (skew, is_zero != xp.matrix_transpose(is_zero))),
    )
    # Cancellation can leave an exact zero too, but not beneath a diagonal that stands out.
    worst = xp.max(skew, axis=axes)
    is_noise = worst <= _CANCELLED * epsilon(xp, x) * xp.max(select(xp, xp.isfinite(size), size))
    has_cancelled = is_noise & ~(whole.is_triangle & (worst < size))
    return plain & ~whole.is_rounding(tolerance, x.shape[-1]) & ~has_cancelled

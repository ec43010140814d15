"""What a does in the null space N of b (Fix and Heiberger, 1972).

A pair with a finite eigenvalue has Nᴴ A z = 0. Where Nᴴ A N is nonsingular, that fixes the part of
z in N: a node without mass follows the others. Where A vanishes too, as in a dependent basis, that
part is free, and is left at zero. Where neither holds, the equation constrains the rest of z.
"""

from typing import Any

from anyeig._backend import Array, Backend
from anyeig._matrix import adjoint, diagonal, may_hold, median, select
from anyeig._product import product
from anyeig._subspace import Subspace, constant_eigh, scale, spectral_function

# In a dependent basis a is as small as b, up to the ratio of a direction's energy to a typical one.
_ENERGY_RATIO = 32
_ROUNDING = 16  # of an eigenvalue, in eps·‖A‖


def condense(backend: Backend, a: Array, space: Subspace, eps: float) -> tuple[Array, Array | None]:
    """Return the frame whose kept columns obey Nᴴ A z = 0, and mark where a constrains them.

    The marks are None if nothing was condensed. `eps` is that of the rounding in a.
    """
    xp = backend.xp
    frame, null, blur = (
        xp.astype(x, a.dtype, copy=False) for x in (space.frame, space.null, space.blur)
    )
    if not may_hold(backend, diagonal(xp, backend.detach(null)) != 0):
        return frame, None
    fixed, massive = backend.detach(a), space.massive
    typical, stretch = _balance(xp, scale(fixed, backend.detach(space.units)), space, eps)
    # From here on, a is scaled so that its typical row, and each massless one, is of size 1.
    fixed = scale(fixed, backend.detach(space.units) * stretch) / typical[..., None]
    noise = _ENERGY_RATIO * (space.noise[..., None] + eps)
    forces = fixed @ backend.detach(null)
    if not may_hold(backend, _lengths(xp, _lengths(xp, forces)[..., None]) > noise):
        return frame, None

    basis = space.units[..., None] * null * (stretch / xp.sqrt(typical))[..., None, :]
    reaction = product(backend, adjoint(xp, basis), a)
    block = product(backend, reaction, basis)
    w, q = constant_eigh(backend, block)

    # The massless rows are exact. The rest of N is known only as well as b is.
    z = backend.detach(null) @ q
    rough = xp.abs(select(xp, massive[..., None], z))
    weights, moduli = xp.sum(rough * rough, axis=-2), xp.abs(fixed)
    seen = xp.maximum(xp.sum(rough * (moduli @ rough), axis=-2), weights)
    doubt = noise * seen + weights * xp.sum(_lengths(xp, fixed @ blur), axis=-1, keepdims=True)
    largest = xp.maximum(xp.max(xp.abs(w), axis=-1, keepdims=True), xp.ones_like(typical))
    rounding = _ROUNDING * eps * largest
    is_stiff = xp.abs(w) > doubt + rounding

    # A vector on which a definite matrix is δ has forces of up to √δ.
    rows = xp.maximum(xp.max(moduli, axis=-1), xp.ones_like(w))[..., None]
    softest = xp.min(xp.where(is_stiff, xp.abs(w), largest), axis=-1, keepdims=True)
    allowed = 2 * xp.sqrt(rows * doubt[..., None, :]) + rows * (rounding / softest)[..., None]
    is_singular = xp.any(~is_stiff[..., None, :] & (xp.abs(forces @ q) > allowed), axis=(-2, -1))

    f = select(xp, is_stiff, 1 / select(xp, is_stiff, w, 1.0))
    compliance = spectral_function(backend, block, w, q, f, -f * f, 2 * f * f * f)
    response = product(backend, basis, product(backend, compliance, reaction, frame))
    return frame - select(xp, space.kept[..., None, :], response), is_singular


def _balance(xp: Any, a: Array, space: Subspace, eps: float) -> tuple[Array, Array]:
    """Return the size of a typical massive row, and the factors that bring the others to it.

    A massless row that is nothing but rounding, as that of a constant channel, gets 0.
    """
    moduli, n, massive = xp.abs(a), a.shape[-1], space.massive
    rows = xp.max(select(xp, massive[..., None, :], moduli), axis=-1)
    typical = median(xp, rows, massive & (rows > 0))
    typical = select(xp, typical > 0, typical, 1.0)
    rows = xp.where(rows > 0, rows, typical)[..., None, :]
    # The diagonal counts unless it is less than a definite matrix would need.
    own = diagonal(xp, moduli)
    needed = xp.max(select(xp, massive[..., None, :], moduli * (moduli / rows)), axis=-1)
    size = xp.maximum(own, needed)
    size = xp.where(size > 0, size, xp.max(moduli, axis=-1)) / typical
    # Rows that are small only by their units, as the rotations of a tiny beam, are tightly coupled.
    is_node = space.exact & (needed > eps * own) & (needed < 4 * own)
    is_node = space.exact & (own > 0) & xp.any(is_node, axis=-1, keepdims=True)
    is_present = ~massive & (is_node | (size > (n * eps) ** 2))
    # Powers of two stay constant as a changes, and so need no derivative.
    stretch = 2.0 ** -xp.round(xp.log2(select(xp, is_present, size, 1.0)) / 2)
    return typical, select(xp, massive | is_present, stretch)


def _lengths(xp: Any, x: Array) -> Array:
    return xp.linalg.vector_norm(x, axis=-2)

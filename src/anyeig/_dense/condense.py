"""What a does in the null space N of b (Fix and Heiberger, 1972).

A pair with a finite eigenvalue has Nᴴ A z = 0. Where Nᴴ A N is nonsingular, that fixes the part of
z in N: a node without mass follows the others. Where A vanishes too, as in a dependent basis, that
part is free, and is left at zero. Where neither holds, the equation constrains the rest of z.
"""

from typing import Any

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import adjoint, diagonal, may_hold, median, select
from anyeig._base.product import product
from anyeig._dense.subspace import Subspace, constant_eigh, scale, spectral_function

# In a dependent basis a is as small as b, up to the ratio of a direction's energy to a typical one.
_ENERGY_RATIO = 32
_ROUNDING = 16  # of an eigenvalue, in eps·‖A‖


def condense(backend: Backend, a: Array, space: Subspace, eps: float) -> tuple[Array, Array | None]:
    """Return the frame whose kept columns obey Nᴴ A z = 0, and mark where a constrains them.

    The marks are None if nothing was condensed. `eps` is that of the rounding in a.
    """
    xp = backend.xp
    frame, null = (xp.astype(x, a.dtype, copy=False) for x in (space.frame, space.null))
    units, span = backend.detach(space.units), backend.detach(null)
    if not may_hold(backend, diagonal(xp, span) != 0):
        return frame, None
    # Decisions are taken on a scaled so that its typical row, and each massless one, is of size 1.
    stretch, sizes = _balance(xp, backend.detach(a), units, space, eps)
    balanced = scale(backend.detach(a), units * stretch)
    noise = _ENERGY_RATIO * (space.noise[..., None] + eps)
    if not may_hold(backend, xp.linalg.matrix_norm(balanced @ span) > noise[..., 0]):
        return frame, None

    # A row with little mass is large in these units, and must not drown the others.
    seen = _seen(xp, balanced, span)
    shrink = _inverse_root(xp, select(xp, seen > 1, seen, 1.0))
    basis = space.units[..., None] * null * (stretch * shrink)[..., None, :]
    reaction = product(backend, adjoint(xp, basis), a)
    block = product(backend, reaction, basis)
    w, q = constant_eigh(backend, block)
    z = span @ (shrink[..., None] * q)
    is_stiff, is_forced = _classify(xp, balanced, sizes, w, z, space, noise, eps)

    f = select(xp, is_stiff, 1 / select(xp, is_stiff, w, 1.0))
    compliance = spectral_function(backend, block, w, q, f, -f * f, 2 * f * f * f)
    for _ in range(2):  # the second pass removes what cancellation has left of the first
        response = product(backend, compliance, product(backend, reaction, frame))
        frame = frame - select(xp, space.kept[..., None, :], product(backend, basis, response))
    return frame, xp.any(is_forced & ~is_stiff, axis=-1)


def _classify(
    xp: Any, a: Array, sizes: Array, w: Array, z: Array, space: Subspace, noise: Array, eps: float
) -> tuple[Array, Array]:
    """Mark the null vectors z whose w = zᴴ A z is more than rounding, and those whose A z is."""
    largest = xp.maximum(xp.max(xp.abs(w), axis=-1, keepdims=True), xp.ones_like(noise))
    rounding = _ROUNDING * eps * largest
    # The massless rows are exact. The rest of N is known only as well as b is.
    rough = select(xp, space.massive[..., None], z)
    weights = xp.sum(xp.abs(rough) ** 2, axis=-2)
    doubt = noise * xp.maximum(_seen(xp, a, rough), weights)
    leaks = xp.abs(a @ xp.astype(space.blur, a.dtype, copy=False))
    is_resolved = xp.abs(w) > doubt + rounding

    # The forces of a vector on which a definite matrix is δ reach √δ. Its own error adds to them.
    softest = xp.min(xp.where(is_resolved, xp.abs(w), largest), axis=-1, keepdims=True)
    allowed = (
        2 * xp.sqrt(sizes)[..., None] * xp.sqrt(doubt)[..., None, :]
        + xp.sum(leaks, axis=-1, keepdims=True) * xp.sqrt(weights)[..., None, :]
        + (xp.maximum(xp.max(xp.abs(a), axis=-1), sizes) * (rounding / softest))[..., None]
    )
    is_forced = xp.any(xp.abs(a @ z) > allowed, axis=-2)
    leaked = weights * xp.sum(xp.abs(space.blur) * leaks, axis=(-2, -1))[..., None]
    return is_resolved & (is_forced | (xp.abs(w) > leaked)), is_forced


def _balance(xp: Any, a: Array, units: Array, space: Subspace, eps: float) -> tuple[Array, Array]:
    """Return the further factors that balance the rows, and their sizes after that, of at least 1.

    A massless row that is nothing but rounding, as that of a constant channel, gets the factor 0.
    """
    moduli, n, massive = xp.abs(scale(a, units)), a.shape[-1], space.massive
    coupling = select(xp, massive[..., None, :], moduli)
    rows = xp.max(coupling, axis=-1)
    rows = select(xp, rows > 0, rows, xp.inf)
    # The diagonal is a row's size, unless it is less than a definite matrix would need.
    own = diagonal(xp, moduli)
    needed = xp.max(coupling * (coupling / rows[..., None, :]), axis=-1)
    sizes = xp.maximum(own, needed)
    typical = median(xp, sizes, massive & (sizes > 0))
    typical = select(xp, typical > 0, typical, 1.0)
    sizes = xp.where(massive | (sizes > 0), sizes, xp.max(moduli, axis=-1)) / typical
    # Where b is exactly 0, a row may be small by its units alone. Then it is tightly coupled, as
    # the rotations of a tiny beam are, or has no diagonal, as a Lagrange multiplier.
    is_exact = space.residue == 0
    is_tight = is_exact & (needed > eps * own) & (needed < 4 * own)
    is_node = is_exact & (sizes > 0) & ((own == 0) | xp.any(is_tight, axis=-1, keepdims=True))
    # Where b is rounding noise, a may be too, and that comes from its largest rows.
    largest = xp.max(sizes * (xp.min(units, axis=-1, keepdims=True) / units) ** 2, axis=-1)
    floor = (space.residue + (n * eps) ** 2) * select(xp, ~is_exact, largest[..., None], 1.0)
    is_present = ~massive & (is_node | (sizes > _ENERGY_RATIO * floor))
    stretch = _inverse_root(xp, select(xp, is_present, sizes, 1.0)) / xp.sqrt(typical)
    return select(xp, massive | is_present, stretch), select(xp, massive & (sizes > 1), sizes, 1.0)


def _seen(xp: Any, a: Array, z: Array) -> Array:
    """Return |z|ᵀ|A||z| for each column."""
    return xp.sum(xp.abs(z) * (xp.abs(a) @ xp.abs(z)), axis=-2)


def _inverse_root(xp: Any, x: Array) -> Array:
    """Return a power of two near 1/√x, which needs no derivative."""
    return 2.0 ** -xp.round(xp.log2(x) / 2)

"""Fill levels with electrons in few launches.

This serves a batch that is all warm, or all cold with no level in doubt at the Fermi level, and
neither empty nor full. If the screen finds anything else, the portable code fills the whole batch.
"""

import math
from typing import Any, NamedTuple

from anyeig import extend
from anyeig.extend import Array, Arrays, Backend
from anyeig_backends.cuda.screen import Screen
from anyeig_backends.cuda.screened import adjoint

# For whole and half fillings of 3,000 random spectra of orders 4 to 300, these were enough at any
# kt, except with one hole left in a hot spectrum.
_NEWTON_STEPS = 5


class _Frontier(NamedTuple):
    """Where a count of electrons ends."""

    excess: Array  # the filling, less the index of each level
    fraction: Array  # of the filling
    has_room: Array
    above: Array  # w where there is room, and infinity below that
    highest: Array  # the highest level with electrons
    lowest: Array  # the lowest with room
    half_gap: Array  # finite only if there are both

    @classmethod
    def of(cls, xp: Any, w: Array, filling: Array, index: Array) -> "_Frontier":
        excess = filling - index
        has_room = excess < 1
        above = xp.where(has_room, w, xp.inf)
        highest = xp.max(xp.where(excess > 0, w, -xp.inf), axis=-1, keepdims=True)
        lowest = xp.min(above, axis=-1, keepdims=True)
        return cls(excess, filling % 1, has_room, above, highest, lowest, (lowest - highest) / 2)


def fill_levels(backend: Backend, *arrays: Array, full: float, plan: Any) -> Arrays:
    """Do what its namesake does."""
    xp, (_, _, mask, w, v, electrons, level, kt) = backend.xp, arrays
    with backend.exact_arithmetic():
        if found := _fill(xp, mask, w, electrons, level, kt, full, plan.noise):
            f, entropy, level = found
            energies, rows = f * w, adjoint(xp, v)
            halves = ((v * (x[..., None, :] / 2)) @ rows for x in (f, energies))
            matrices = (half + adjoint(xp, half) for half in halves)
            return *matrices, xp.sum(energies, axis=-1), entropy, level[..., 0], f
    return extend.fill_levels(backend, *arrays, full=full, plan=plan)


def _fill(
    xp: Any,
    mask: Array | None,
    w: Array,
    electrons: Array | None,
    level: Array,
    kt: Array,
    full: float,
    noise: float,
) -> Arrays | None:
    """Return the occupations, the entropy and the Fermi level; None if anything is in doubt."""
    w, kt, target = xp.broadcast_arrays(w, kt, level if electrons is None else electrons)
    kt, target, n = kt[..., :1], target[..., :1], w.shape[-1]
    screen, index = Screen(xp, w.shape[:-1], n + 3, w), xp.arange(n, dtype=w.dtype, device=w.device)
    real = w
    if mask is not None:  # at infinity, ghosts hold nothing
        real = xp.where(index < xp.count_nonzero(mask, axis=-1, keepdims=True), w, xp.inf)
    if electrons is None:
        frontier, level = None, target + 0 * (kt + w[..., :1])  # NaN if the solve has failed
        screen.below(xp.abs(level), xp.inf)
    else:
        frontier = _Frontier.of(xp, real, target / full, index)
        level = frontier.highest + frontier.half_gap

    if xp.any(kt):
        screen.above(kt, extend.fermi.LEAST_KT)
        x = (real - level) / kt
        if frontier is not None:
            t = _search(xp, screen, real, frontier, kt)
            x, level = x - t, level + kt * t
        f, entropy = _smear(xp, x, full)
    else:
        widest = extend.level_widths(noise)[1] * xp.max(xp.abs(w), axis=-1, keepdims=True)
        if frontier is None:
            screen.above(xp.abs(real - level), widest)
            f, entropy = xp.astype(real < level, w.dtype) * full, xp.zeros_like(level[..., 0])
        else:
            is_near = xp.abs(frontier.excess[..., 1:]) <= 1
            screen.above(xp.where(is_near, real[..., 1:] - w[..., :-1], xp.inf), widest)
            screen.below(frontier.half_gap, xp.inf)
            f = frontier.excess.clip(0, 1) * full
            entropy = _mixing_entropy(xp, frontier.fraction[..., 0]) * full
    return (f, entropy, level) if screen.all_pass() else None


def _search(xp: Any, screen: Screen, w: Array, frontier: _Frontier, kt: Array) -> Array:
    """Return the t of `fermi.fermi_shift`, by the same steps without their bounds.

    The electrons and the holes lie side by side, and each is u/(u + eᵈ), with u = e^±t. A gap or a
    kt that is not finite gives NaN, which fails the screen.
    """
    eps, fraction = float(xp.finfo(w.dtype).eps), frontier.fraction
    depths = xp.empty((*w.shape[:-1], 2, w.shape[-1]), dtype=w.dtype, device=w.device)
    xp.subtract(frontier.above, frontier.lowest, out=depths[..., 0, :])
    xp.subtract(frontier.highest, xp.where(frontier.has_room, -xp.inf, w), out=depths[..., 1, :])
    # Beyond this, a wider gap scales both sides alike, until they underflow.
    edge = (frontier.half_gap / kt).clip(None, -2 * math.log(eps))
    barriers = xp.exp(depths / kt[..., None] + edge[..., None])

    is_hole = xp.arange(2, dtype=w.dtype, device=w.device)
    shares = xp.abs(xp.where(fraction == 0, 0.5, fraction) - is_hole)
    owed, u = fraction * is_hole, shares / xp.flip(shares, axis=-1)
    for _ in range(_NEWTON_STEPS):
        terms = u[..., None] / (u[..., None] + barriers)
        sums = xp.sum(terms, axis=-1)
        totals, squares = sums + owed, (terms[..., None, :] @ terms[..., None])[..., 0, 0]
        rate = xp.sum((sums - squares) / totals, axis=-1, keepdims=True)
        factors = (xp.flip(totals, axis=-1) / totals) ** (1 / rate)
        u = u * factors
    screen.below(factors, 1 + eps**0.5)
    return xp.log(u[..., :1])


def _smear(xp: Any, x: Array, full: float) -> tuple[Array, Array]:
    """Return the occupations at x = (w − μ)/kt, and their entropy."""
    exponent = xp.copysign(x, -1.0).clip(-extend.fermi.FAR, None)
    softplus = xp.log1p(xp.exp(exponent))
    entropy = xp.sum(softplus - exponent * xp.exp(exponent - softplus), axis=-1)
    return full / (1 + xp.exp(x)), entropy * full


def _mixing_entropy(xp: Any, p: Array) -> Array:
    return xp.where(p > 0, -p * xp.log(p) - (1 - p) * xp.log1p(-p), 0.0)

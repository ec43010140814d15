"""Broadening by a given factor: the published stand-ins for 1/(λⱼ − λᵢ)."""

import math
from typing import Any

from anyeig._backend import Array
from anyeig._matrix import epsilon, indices, pairs, select

BROADENINGS = ("cond", "lorn", "split", None)


def conditional(xp: Any, gaps: Array, width: Array) -> tuple[Array, Array]:
    """Return F = 1/gaps, capped at 1/width (Seeger et al. 2017), and 1 − F·gaps."""
    broadened = xp.maximum(xp.abs(gaps), width)
    return xp.sign(gaps) / broadened, (broadened - xp.abs(gaps)) / broadened


def lorentzian(xp: Any, gaps: Array, width: Array) -> tuple[Array, Array]:
    """Return F = gaps/(gaps² + width²) (Liao et al. 2019), and 1 − F·gaps."""
    excess = width * (width / gaps)  # no square, which could overflow
    return 1 / (gaps + excess), excess / (gaps + excess)


def tie_fraction(eps: float, n: int) -> float:
    """Return the gap, relative to the error scale, that rounding alone can open."""
    return 8 * math.sqrt(n) * eps


def fixed_width(broadening: str | None, factor: Array) -> Array:
    """Return the width that an explicit factor stands for."""
    return factor**0.5 if broadening == "lorn" else factor


def error_scale(xp: Any, a: Array | None, w: Array, v: Array) -> Array:
    """Return the scale s of each eigenvalue's rounding error; `a` is None if there is no b.

    Rounding A moves λᵢ by eps·‖A‖·‖vᵢ‖². That is far below the spectral radius for the low
    pairs of a problem whose b is ill-conditioned.
    """
    radius = xp.max(xp.abs(w), axis=-1, keepdims=True)
    if a is None:
        return radius
    norm = xp.max(xp.sum(xp.abs(a), axis=-1), axis=-1, keepdims=True)
    return xp.minimum(radius, norm * xp.sum(xp.abs(v) ** 2, axis=-2))


def inverse_gaps(
    xp: Any, w: Array, scale: Array, real: Array | None, broadening: str | None, factor: Array
) -> tuple[Array, Array]:
    """Return Fᵢⱼ = 1/h(λⱼ − λᵢ), which is 0 on the diagonal, for ties and for ghosts, and
    1 − Fᵢⱼ (λⱼ − λᵢ), free of the rounding that an ill-conditioned b would magnify."""
    eps, n = epsilon(xp, w), w.shape[-1]
    w_i, w_j = pairs(w)
    gaps = w_j - w_i
    if broadening in ("cond", "lorn"):
        distinct = ~(xp.abs(gaps) <= tie_fraction(eps, n) * xp.add(*pairs(scale / 2)))
    else:
        distinct = xp.not_equal(*pairs(indices(xp, w)))
    if real is not None:
        distinct = distinct & xp.logical_and(*pairs(real))
    gaps = select(xp, distinct, gaps, 1.0)  # keeps higher derivatives free of 0/0
    if broadening in ("split", None):
        return select(xp, distinct, 1 / gaps), xp.astype(~distinct, w.dtype)
    width = fixed_width(broadening, factor)[..., None, None]
    inverse, tied = (lorentzian if broadening == "lorn" else conditional)(xp, gaps, width)
    return select(xp, distinct, inverse), select(xp, distinct, tied, 1.0)


def split_ties(xp: Any, w: Array, scale: Array, real: Array | None, factor: Array) -> Array:
    """Move eigenvalues that are closer than the width that far apart, about their mean."""
    eps = epsilon(xp, w)
    scale = select(xp, scale > 0, scale, 1.0)
    width = xp.maximum(factor[..., None], 4 * eps * scale)  # less would round away
    width = xp.broadcast_to(width, w.shape)
    place_i, place_j = pairs(xp.cumulative_sum(width, axis=-1) - width / 2)
    # How far λᵢ must move to be the right distance from λⱼ.
    w_i, w_j = pairs(w)
    push = (w_j - w_i) + (place_i - place_j)
    if real is not None:
        push = select(xp, xp.logical_and(*pairs(real)), push)
    up = xp.max(xp.tril(push), axis=-1)
    down = xp.min(xp.triu(push), axis=-1)
    return w + (up + down) / 2

"""Broadening by a given factor: the published stand-ins for 1/(λⱼ − λᵢ), and where they fail."""

import math
import warnings
from typing import Any

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import conj, epsilon, indices, pairs, select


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


class TiedEigenvaluesWarning(UserWarning):
    """A loss tells tied eigenvalues apart and uses their vectors, which `factor` blurs."""


def tells_apart(
    twist: Array, split: Array, pull: Array, weight: Array, radius: Array, eps: float
) -> Array:
    """Tell whether a loss changes if the vectors of two neighbours are rotated.

    `twist` is |Gᵢⱼ − conj(Gⱼᵢ)| and `split` is |w̄ᵢ − w̄ⱼ|. `pull` and `weight` are the largest
    cotangents of a vector and of a value. The tails of a closed shell's occupations count for
    nothing beside the pull on its vectors.
    """
    noise = eps ** (1 / 3)
    return (twist > noise * pull) | ((split > noise * weight) & (split * radius > noise * pull))


def is_inexact(
    backend: Backend,
    w: Array,
    v: Array,
    scale: Array,
    real: Array | None,
    w_bar: Array | None,
    v_bar: Array,
    g: Array,
) -> bool:
    """Tell whether the loss tells two tied neighbours apart, if that costs little to see."""
    xp = backend.xp
    if not backend.is_on_host(g) or not (w_bar is None or backend.is_on_host(w_bar)):
        return False
    eps, n = epsilon(xp, w), w.shape[-1]
    w, v, v_bar, g = map(backend.detach, (w, v, v_bar, g))
    tied = xp.diff(w) <= tie_fraction(eps, n) * xp.broadcast_to(scale, w.shape)[..., 1:]
    tied = tied if real is None else tied & real[..., 1:]
    if not xp.any(tied):
        return False
    pull = xp.linalg.vector_norm(v_bar, axis=-2) * xp.linalg.vector_norm(v, axis=-2)
    twist = xp.linalg.diagonal(g, offset=1) - conj(xp, xp.linalg.diagonal(g, offset=-1))
    w_bar = xp.zeros_like(w) if w_bar is None else backend.detach(w_bar)
    split, weight = xp.abs(xp.diff(w_bar)), xp.max(xp.abs(w_bar), axis=-1, keepdims=True)
    strongest, radius = (xp.max(xp.abs(x), axis=-1, keepdims=True) for x in (pull, w))
    told_apart = tells_apart(xp.abs(twist), split, strongest, weight, radius, eps)
    return bool(xp.any(tied & told_apart & (pull[..., :-1] + pull[..., 1:] > 0)))


def warn_of_ties() -> None:
    warnings.warn(
        "This loss tells tied eigenvalues apart and also uses their vectors, so its broadened "
        "gradient is finite but not exact. Leave out factor, or build the loss with "
        "anyeig.matrix_function, projector or density_matrix.",
        TiedEigenvaluesWarning,
        stacklevel=1,  # one location, so that Python shows it once
    )

"""Notice a loss whose gradient broadening by a given factor gets wrong."""

import warnings

from anyeig._backend import Array, Backend
from anyeig._broadening import tie_fraction
from anyeig._matrix import conj, epsilon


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


def warn() -> None:
    warnings.warn(
        "This loss tells tied eigenvalues apart and also uses their vectors, so its broadened "
        "gradient is finite but not exact. Leave out factor, or build the loss with "
        "anyeig.matrix_function, projector or density_matrix.",
        TiedEigenvaluesWarning,
        stacklevel=1,  # one location, so that Python shows it once
    )

"""Notice a loss whose gradient broadening gets wrong."""

import warnings

from anyeig._backend import Array, Backend
from anyeig._broadening import tie_fraction
from anyeig._matrix import conj, epsilon, select
from anyeig._padding import zero_ghosts


class TiedEigenvaluesWarning(UserWarning):
    """A loss tells tied eigenvalues apart and uses their vectors: its gradient is approximate."""


def warn_if_inexact(
    backend: Backend,
    w: Array,
    v: Array,
    scale: Array,
    real: Array | None,
    w_bar: Array | None,
    v_bar: Array,
) -> None:
    """Warn if the cotangents change under a rotation of two tied neighbours."""
    xp = backend.xp
    if not backend.is_on_host(w) or not backend.is_on_host(v_bar):
        return
    eps, n = epsilon(xp, w), w.shape[-1]
    w, v, v_bar = backend.detach(w), backend.detach(v), backend.detach(v_bar)
    tied = xp.diff(w) <= tie_fraction(eps, n) * xp.broadcast_to(scale, w.shape)[..., 1:]
    tied = tied if real is None else tied & real[..., 1:]
    if not xp.any(tied):
        return

    v_bar = zero_ghosts(xp, v_bar, real)
    pull = xp.linalg.vector_norm(v_bar, axis=-2) * xp.linalg.vector_norm(v, axis=-2)
    pull = select(xp, tied, pull[..., :-1] + pull[..., 1:])
    # Gᵢⱼ − conj(Gⱼᵢ) is zero for a loss that sees only the span of vectors i and j.
    twist = conj(xp, v[..., :-1]) * v_bar[..., 1:] - conj(xp, v_bar[..., :-1]) * v[..., 1:]
    told_apart = xp.abs(xp.sum(twist, axis=-2)) > eps ** (1 / 3) * pull
    if w_bar is not None and backend.is_on_host(w_bar):
        w_bar = zero_ghosts(xp, backend.detach(w_bar), real)
        weight = xp.max(xp.abs(w_bar), axis=-1, keepdims=True)
        told_apart = told_apart | (xp.abs(xp.diff(w_bar)) > eps ** (1 / 3) * weight)
    if xp.any(told_apart & (pull > 0)):
        warnings.warn(
            "This loss tells tied eigenvalues apart and also uses their vectors, so its broadened "
            "gradient is finite but not exact. Build it with anyeig.matrix_function, projector or "
            'density_matrix, or pass broadening="split".',
            TiedEigenvaluesWarning,
            stacklevel=1,  # one location, so that Python shows it once
        )

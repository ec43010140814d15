"""Operations on blocks of columns. None needs the standard's `linalg` extension."""

from typing import Any

import numpy as np
from array_api_compat import device

from anyeig._backend import Array
from anyeig._matrix import adjoint, conj, is_complex, real, select


def draw(xp: Any, rng: np.random.Generator, n: int, m: int, like: Array) -> Array:
    """Return m random unit columns. NumPy draws them, so every library gets the same ones."""
    if is_complex(xp, like):
        x = rng.standard_normal((n, 2 * m)).view(np.complex128)
    else:
        x = rng.standard_normal((n, m))
    x /= np.sqrt(np.einsum("ij,ij->j", x.conj(), x).real)
    if xp.finfo(like.dtype).bits == 32:  # some devices have no double precision
        x = x.astype(np.complex64 if is_complex(xp, like) else np.float32)
    return xp.asarray(x, dtype=like.dtype, device=device(like))


def dots(xp: Any, x: Array, y: Array) -> Array:
    """Return the real part of xⱼᴴ yⱼ for each column j."""
    return xp.sum(real(xp, conj(xp, x) * y), axis=-2)


def norms(xp: Any, x: Array) -> Array:
    return xp.sqrt(dots(xp, x, x))


def safe_norms(xp: Any, x: Array) -> Array:
    """Return `norms` for entries whose squares may overflow or vanish."""
    size = nonzero(xp, xp.max(xp.abs(x), axis=-2))
    return size * norms(xp, x / size[..., None, :])


def nonzero(xp: Any, divisor: Array) -> Array:
    """Replace zeros by ones, for dividing columns that are zero themselves."""
    return select(xp, divisor != 0, divisor, 1.0)


def project_out(xp: Any, x: Array, basis: Array, dual: Array | None = None) -> Array:
    """Return x − basis dualᴴ x. By default the basis is its own dual."""
    return x - basis @ (adjoint(xp, basis if dual is None else dual) @ x)

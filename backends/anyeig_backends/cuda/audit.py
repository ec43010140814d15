"""Turn a failure of cuSOLVER into NaN, on the device.

It leaves finite numbers when it fails, and CuPy shows its status only by synchronising.
"""

from typing import Any

from anyeig.extend import Array


def cholesky_factor(xp: Any, b: Array, lower: Array) -> Array:
    """Blank each factor that stopped at a bad pivot: a finished one gives back b's diagonal."""
    target = xp.real(xp.linalg.diagonal(b))
    error = xp.abs(xp.sum(xp.abs(lower) ** 2, axis=-1) - target)
    is_whole = xp.all(error <= 8 * b.shape[-1] * xp.finfo(b.dtype).eps * target, axis=-1)
    return xp.where(is_whole[..., None, None], lower, xp.nan)


def eigenvalues(xp: Any, a: Array, w: Array) -> Array:
    """Blank each spectrum that lacks part of the Frobenius norm of its matrix, of moderate scale.

    That part is what an iteration left off the diagonal. It counts squared, so only a gross
    failure shows.
    """
    target = xp.sum(xp.abs(a) ** 2, axis=(-2, -1))
    error = xp.abs(xp.sum(w * w, axis=-1) - target)
    return xp.where((error <= xp.finfo(a.dtype).eps ** (1 / 3) * target)[..., None], w, xp.nan)

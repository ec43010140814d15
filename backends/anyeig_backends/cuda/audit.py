"""Turn a failure of cuSOLVER into NaN, on the device.

It leaves finite numbers when it fails, and CuPy shows its status only by synchronising.
"""

from typing import Any

from anyeig.extend import Array


def cholesky_factor(xp: Any, b: Array, lower: Array) -> Array:
    """Blank each factor that stopped at a bad pivot: a finished one gives back b's diagonal."""
    roots = xp.sqrt(xp.real(xp.linalg.diagonal(b)))
    error = xp.abs(xp.linalg.vector_norm(lower / roots[..., None], axis=-1) - 1)
    is_whole = xp.all(error <= 4 * b.shape[-1] * xp.finfo(b.dtype).eps, axis=-1)
    return xp.where(is_whole[..., None, None], lower, xp.nan)


def keeps_norm(xp: Any, norm: Array, w: Array) -> Array:
    """Tell which spectra, of moderate scale, have the whole Frobenius `norm` of their matrix.

    What they lack, an iteration left off the diagonal. It counts squared, so only a gross failure
    shows.
    """
    tolerance = float(xp.finfo(w.dtype).eps) ** (1 / 3) / 2
    return xp.isclose(xp.linalg.vector_norm(w, axis=-1), norm, rtol=tolerance, atol=0.0)


def eigenvalues(xp: Any, a: Array, w: Array) -> Array:
    """Blank each ascending spectrum that does not keep the norm, at any scale."""
    unit = xp.maximum(-w[..., :1], w[..., -1:]) + xp.finfo(w.dtype).smallest_normal
    is_whole = keeps_norm(xp, xp.linalg.matrix_norm(a / unit[..., None]), w / unit)
    return xp.where(is_whole[..., None], w, xp.nan)

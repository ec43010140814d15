"""The expected information of a long series, from its spectrum (Whittle's approximation)."""

import math

from anyeig._backend import Array, device
from anyeig._matrix import adjoint
from anyeig.kalman._blocks import eye, flatten, pad
from anyeig.kalman._series import Series

FREQUENCIES = 32


class Spectrum:
    """The dynamics on a grid of z = e^(iω). It is densest near ±1, as slow poles usually are."""

    def __init__(self, series: Series) -> None:
        self._xp = xp = series.xp
        n, p = series.n, series.p
        grid = xp.arange(FREQUENCIES, dtype=series.a.dtype, device=device(series.a))
        grid = ((grid + 0.5) * (math.pi / FREQUENCIES))[:, None, None]
        angles, widths = math.pi * xp.sin(grid / 2) ** 2, xp.sin(grid) / xp.sum(xp.sin(grid))
        n_steps = series.n_observed[..., None, None, None] / p
        self._weights = xp.astype(xp.sqrt(widths * n_steps / 2), xp.complex128)
        z = xp.exp(1j * xp.astype(angles, xp.complex128))
        dynamics = xp.astype(series.dynamics, z.dtype)[..., None, :, :] - z * eye(xp, z, n + p, n)
        border = eye(xp, z, 2 * n + p, n + p) @ dynamics @ eye(xp, z, n, 2 * n + p, k=n + p)
        self._border, self._n = border + adjoint(xp, border), n

    def information(self, noise: Array, directions: Array) -> Array:
        """Return ½ tr(P⁻¹ Ṗᵢ P⁻¹ Ṗⱼ), less end effects, at a cost that does not grow with N.

        `noise` is Ω = cov(G w, v), and `directions` are changes of it, along the first axis.
        With T = [C (z − A)⁻¹, I] the spectrum is T Ω Tᴴ. Its inverse enters as Tᴴ (T Ω Tᴴ)⁻¹ T,
        which is a block of the inverse of Ω bordered by [A − z; C], and is finite at a pole.
        """
        xp, order = self._xp, noise.shape[-1]
        bordered = self._border + pad(xp, noise, 0, self._n)[..., None, :, :]
        precision = xp.linalg.inv(bordered)[..., :order, :order] * self._weights
        changes = precision @ xp.astype(directions, precision.dtype)[..., None, :, :]
        left, right = (
            xp.moveaxis(flatten(xp, flatten(xp, x)), 0, -2) for x in (changes, changes.mT)
        )
        return xp.real(left @ right.mT)

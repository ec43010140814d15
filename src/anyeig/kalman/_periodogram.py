"""The Fourier transform of a series, summed onto a few dozen frequencies.

The frequencies are ω = (2k + 1) π / N. A smooth weight on them is taken to be linear between
*nodes*, so that a weighted sum needs only the moments around each node.
"""

import itertools
import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array, device
from anyeig._base.matrix import adjoint, identity, select
from anyeig.kalman._blocks import concat

# From one node to the next, det(z − A) changes by about this share.
STEP = 0.3
# Rounding hides how that determinant changes below this share of its largest value.
NEGLIGIBLE = 1e-12


class Periodogram(NamedTuple):
    """The transforms s around each node z = e^(iω). Each field has shape (..., nodes, i, j).

    They are divided by z, which makes that of a pulse in the last step a constant.
    """

    z: Array
    count: Array  # how many frequencies belong to the node
    mean: Array
    scatter: Array  # the sum of (s − mean) (s − mean)ᴴ


def periodogram(xp: Any, values: Array, a: Array) -> Periodogram:
    """Summarise `values` (..., N, k), most finely near the poles of `a`."""
    n_steps = values.shape[-2]
    places = xp.arange(n_steps // 2, dtype=values.dtype, device=device(values))[:, None]
    z = _turn(xp, (places + 0.5) / n_steps)
    rows = xp.fft.rfft(values, n=2 * n_steps, axis=-2)[..., 1:n_steps:2, :]
    rows = concat(xp, [xp.ones_like(z), rows * (xp.conj(z) / math.sqrt(n_steps))], axis=-1)

    nodes = _nodes(xp, a, z)
    # A frequency is shared between the node at or below it and the next one.
    bounds = xp.astype(xp.concat([nodes, nodes[-1:] + 1]), places.dtype)
    index = xp.searchsorted(bounds, places[:, 0], side="right")
    below, above = (xp.take(bounds, i)[:, None] for i in (index - 1, index))
    rising = (places - below) / (above - below)
    columns = xp.concat([rows * (1 - rising), rows * rising], axis=-1).mT
    rows, width = xp.conj(rows), rows.shape[-1]
    runs = [slice(*ends) for ends in itertools.pairwise(map(int, xp.unstack(bounds)))]
    sums = xp.stack([columns[..., run] @ rows[..., run, :] for run in runs], axis=-3)
    moments = sums[..., :width, :] + xp.roll(sums[..., width:, :], 1, axis=-3)
    count, total = moments[..., :1, :1], moments[..., 1:, :1]
    scatter = moments[..., 1:, 1:] - total @ adjoint(xp, total) / count
    return Periodogram(xp.take(z, nodes, axis=0)[..., None], xp.real(count), total / count, scatter)


def _nodes(xp: Any, a: Array, z: Array) -> Array:
    """Return which of the frequencies z (count, 1) are nodes. A batch shares them."""
    det = xp.zeros_like(z)
    for coefficient in xp.unstack(_characteristic_polynomial(xp, a), axis=-1):
        det = det * z + coefficient
    size = xp.abs(det)
    size = size + NEGLIGIBLE * xp.max(size, axis=0)
    change = xp.abs(det[1:, :] - det[:-1, :]) / size[1:, :]
    # Whatever A is, take it to have a pole at 1: data tend to have one.
    least = 1 / xp.cumulative_sum(xp.ones_like(xp.real(z[1:, :])), axis=0) + math.pi / z.shape[0]
    change = xp.max(xp.concat([change, least], axis=-1), axis=-1) / STEP
    change = select(xp, change < 1, change, 1.0)
    length = xp.floor(xp.cumulative_sum(change, include_initial=True))
    inside = xp.nonzero(length[1:-1] > length[:-2])[0] + 1
    ends = xp.asarray([0, z.shape[0] - 1], dtype=inside.dtype, device=device(z))
    return xp.concat([ends[:1], inside, ends[1:]])


def _characteristic_polynomial(xp: Any, a: Array) -> Array:
    """Return a row of coefficients for each A, highest first, from values on the unit circle."""
    count = a.shape[-1] + 1
    roots = _turn(xp, xp.arange(count, dtype=a.dtype, device=device(a))[:, None, None] / count)
    values = xp.linalg.det(identity(xp, a) - a[..., None, :, :] / roots)
    return xp.reshape(xp.real(xp.fft.ifft(values)), (math.prod(a.shape[:-2]), count))


def _turn(xp: Any, turns: Array) -> Array:
    return xp.exp(2j * math.pi * xp.astype(turns, xp.complex128))

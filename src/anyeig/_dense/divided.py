"""Divided differences of f on a spectrum, accurate at every gap.

f is known by its jet: an array of shape (..., 3, n) that holds f, f′ and f″ at the eigenvalues.
"""

from typing import Any

from anyeig._base.backend import Array
from anyeig._base.matrix import adjoint, epsilon, largest_entry, pairs, select

Node = tuple[Array, Array, Array, Array]  # w, f, f′ and f″


def make_jet(xp: Any, value: Array, slope: Array = None, curvature: Array = None) -> Array:
    """Stack f, f′ and f″; None is zero."""
    rows = [xp.zeros_like(value) if row is None else row for row in (value, slope, curvature)]
    return xp.stack(xp.broadcast_arrays(*rows), axis=-2)


def rows_of(jet: Array) -> tuple[Array, Array, Array]:
    return jet[..., 0, :], jet[..., 1, :], jet[..., 2, :]


def times_w(xp: Any, w: Array, jet: Array) -> Array:
    """Return the jet of w·f(w)."""
    value, slope, curvature = rows_of(jet)
    return make_jet(xp, w * value, value + w * slope, 2 * slope + w * curvature)


def hermite_estimate(x: Node, y: Node, radius: Array, height: Array, eps: float) -> Any:
    """Estimate f[x, y] from derivatives, and tell where that beats the quotient.

    The estimate is off by gap⁴, and the quotient by eps/gap. No length scale of f is known, so
    the estimate is taken where the quotient agrees with it to within the quotient's own rounding.
    `radius` and `height` are the largest |w| and |f|. Only operators appear here, so that the CPU
    kernel compiles this same function.
    """
    gap = x[0] - y[0]
    estimate = (x[2] + y[2]) * 0.5 - gap * (x[3] - y[3]) * (1 / 12)
    miss = abs(x[1] - y[1] - gap * estimate)
    values, slopes = abs(x[1]) + abs(y[1]), abs(x[2]) + abs(y[2])
    agrees = miss <= 4 * eps * (values + abs(x[0] * x[2]) + abs(y[0] * y[2]))
    # An f like log(1 + x) is noisier near its root than its value shows.
    is_steady = (abs(x[2] - y[2]) < eps**0.25 * slopes) & (miss <= eps**0.5 * height)
    # Distant points can agree by chance, or for this value of a parameter of f alone.
    near = eps ** (1 / 6)
    is_near = (abs(gap) <= near * radius) | ((slopes > 0) & (abs(gap) * slopes < near * values))
    return estimate, (gap == 0) | (is_near & (agrees | is_steady))


def _nodes(w: Array, jet: Array) -> tuple[Node, Node]:
    x, y = zip(*map(pairs, (w, *rows_of(jet))), strict=True)
    return x, y


def _estimate(xp: Any, w: Array, jet: Array) -> tuple[Array, Array]:
    radius, height = (xp.max(xp.abs(x), axis=-1)[..., None, None] for x in (w, jet[..., 0, :]))
    return hermite_estimate(*_nodes(w, jet), radius, height, epsilon(xp, w))


def first_differences(xp: Any, w: Array, jet: Array, like: Array = None) -> Array:
    """Return Dᵢⱼ = f[wᵢ, wⱼ]. With `like`, it is linear in `jet`: that jet picks the formulas."""
    estimate, is_close = _estimate(xp, w, jet)
    if like is not None:
        is_close = _estimate(xp, w, like)[1]
    (w_i, f_i, *_), (w_j, f_j, *_) = _nodes(w, jet)
    return xp.where(is_close, estimate, (f_i - f_j) / select(xp, ~is_close, w_i - w_j, 1.0))


def transposed_differences(xp: Any, w: Array, like: Array, weights: Array) -> Array:
    """Return the gradient of Σ weightsᵢⱼ Dᵢⱼ with respect to the jet, for symmetric weights."""
    is_close = _estimate(xp, w, like)[1]
    gaps = xp.subtract(*pairs(w))
    close = select(xp, is_close, weights)
    far = select(xp, ~is_close, weights) / select(xp, ~is_close, gaps, 1.0)
    return make_jet(xp, *(xp.sum(x, axis=-1) for x in (2 * far, close, -close * gaps / 6)))


def differences_times_w(xp: Any, w_i: Array, w_j: Array, f_i: Array, f_j: Array, d: Array) -> Array:
    """Return (w·f)[wᵢ, wⱼ] from d = f[wᵢ, wⱼ], by Leibniz's rule in the form that cancels less."""
    return xp.where(xp.abs(w_i) <= xp.abs(w_j), w_i * d + f_j, w_j * d + f_i)


def second_order(xp: Any, w: Array, jet: Array, x: Array, y: Array) -> Array:
    """Return Σₖ f[wᵢ, wₖ, wⱼ] (Xᵢₖ Yₖⱼ + Yᵢₖ Xₖⱼ), for Hermitian X and Y, in O(n²) memory.

    Apart, f[i, k, j] = (Dᵢₖ − Dₖⱼ)/(wᵢ − wⱼ). Together, it is the mean of f[i, i, k] and
    f[j, j, k]. Either way the sum over k is a matrix product.
    """
    d = first_differences(xp, w, jet)
    together = _rows_agree(xp, d)
    (w_i, _, slope_i, curvature_i), (w_j, _, _, curvature_j) = _nodes(w, jet)
    gaps = select(xp, ~together, w_i - w_j, 1.0)
    confluent = xp.where(together, curvature_i / 3 + curvature_j / 6, (slope_i - d) / gaps)
    far, near = ((weights * x) @ y + (weights * y) @ x for weights in (d, confluent))
    return xp.where(together, (near + adjoint(xp, near)) / 2, (far - adjoint(xp, far)) / gaps)


def _rows_agree(xp: Any, d: Array) -> Array:
    """Tell which pairs of rows are so alike that their difference would be mostly rounding."""
    size = largest_entry(xp, d)[..., None, None]
    d = d / select(xp, size > 0, size, 1.0)
    squares = xp.add(*pairs(xp.sum(d * d, axis=-1)))
    overlaps = d @ d
    distances = squares - overlaps - xp.matrix_transpose(overlaps)
    return distances <= epsilon(xp, d) ** 0.5 * squares

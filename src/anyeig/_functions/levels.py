"""Levels: chains of eigenvalues that only noise keeps apart, and those where a filling ends."""

from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import diagonal, forms, indices, may_hold, median, select, widest_dtype
from anyeig._dense.padding import zero_ghosts, zero_padding
from anyeig._functions.spectrum import Spectrum

# Rounding moves an eigenvalue by this many eps·‖A‖, and by `_MOST` where b magnifies it.
_ROUNDING, _MOST = 8, 128
# Self-consistent loops leave this relative splitting between levels that symmetry makes equal
# (9e-11 hartree in Al₁₃).
_UNCONVERGED = 1e-9
# An eigenvalue this many times above all that a level sees is a wall or a penalty, and no noise.
_REACH = 4
_NEIGHBOURS = 8  # on each side of the Fermi level: their median size is never a wall


class Levels(NamedTuple):
    """One entry for each eigenvalue. Those of ghosts mean nothing."""

    number: Array  # ascending, and equal within a level
    width: Array  # the distance within which another value is the same


def level_widths(eps: float) -> tuple[float, float]:
    """Return the least width of a level, by its own size, and the most, by the spectral radius."""
    return max(_ROUNDING * eps, _UNCONVERGED), max(_MOST * eps, _UNCONVERGED)


def find_levels(spectrum: Spectrum, filling: Array, distance: Array | None = None) -> Levels:
    """Group the eigenvalues, of which the lowest `filling` are to be filled.

    `distance` holds other distances that the caller will compare with the width.
    """
    backend, xp, w = spectrum.problem.backend, spectrum.problem.backend.xp, spectrum.w
    (least, most), size = level_widths(spectrum.problem.plan.noise), xp.abs(w)
    gaps = w - _previous(xp, w)
    axes = -1 if spectrum.weights is None else (-2, -1)
    width, most = least * size, most * xp.max(size, axis=axes, keepdims=True)
    doubtful = (gaps > width) & (gaps <= most)
    if distance is not None:
        doubtful = doubtful | ((distance > width) & (distance <= most))
    if may_hold(backend, doubtful):
        with backend.exact_arithmetic():
            found = _widths(spectrum, filling)
            if spectrum.weights is not None:  # where bands touch, H(k) may have cancelled to noise
                is_real = found >= 0 if spectrum.real is None else (found >= 0) & spectrum.real
                found = xp.maximum(found, median(xp, _as_one(xp, found), _as_one(xp, is_real)))
            width = xp.maximum(width, xp.minimum(found, most))
    is_new = gaps > xp.maximum(width, _previous(xp, width))
    return Levels(xp.cumulative_sum(xp.astype(is_new, w.dtype), axis=-1), width)


def _previous(xp: Any, x: Array) -> Array:
    return xp.concat([x[..., :1], x[..., :-1]], axis=-1)


def _widths(spectrum: Spectrum, filling: Array) -> Array:
    """Return the larger of what rounding and an unconverged loop leave, for each eigenvalue."""
    xp = spectrum.problem.backend.xp
    size = xp.abs(spectrum.w)
    is_real = xp.ones_like(size, dtype=xp.bool) if spectrum.real is None else spectrum.real
    is_near = xp.abs(xp.astype(indices(xp, size), size.dtype) + 0.5 - filling) < _NEIGHBOURS
    seen, growth, error = _sensitivity(spectrum)
    reach = _REACH * xp.maximum(seen, median(xp, size, is_real & is_near))
    norm = xp.minimum(growth * xp.max(size, axis=-1, keepdims=True), reach)
    return xp.maximum(
        _ROUNDING * spectrum.problem.plan.noise * norm + 2 * error,
        _UNCONVERGED * xp.minimum(median(xp, size, is_real), reach),
    )


def _sensitivity(spectrum: Spectrum) -> tuple[Array, Array, Array]:
    """Return, for each pair, the size of the rows of a that it sees, the factor by which b
    magnifies rounding, and the distance of its value from its Rayleigh quotient."""
    problem, w, v = spectrum.problem, spectrum.w, spectrum.v
    backend, xp = problem.backend, problem.backend.xp
    a, b, mask = problem.given or (problem.a, problem.b, problem.mask)
    v = v if problem.frame is None else backend.detach(problem.frame) @ v
    a = zero_padding(xp, backend.detach(a), mask)
    masses = xp.ones_like(w) if b is None else diagonal(xp, backend.detach(b))
    masses = masses if mask is None else select(xp, mask, masses)
    units = xp.sqrt(xp.where(masses > 0, masses, xp.max(masses, axis=-1, keepdims=True)))
    rows = units * xp.sum(xp.abs(a) / units[..., None, :], axis=-1)
    weights = xp.abs(v) ** 2
    seen, growth = (xp.sum(x[..., None] * weights, axis=-2) for x in (rows, masses))
    # A solve that errs in a value can err by as much in the length of its vector.
    lengths = growth if b is None else forms(xp, zero_padding(xp, backend.detach(b), mask), v)
    error = xp.abs(forms(xp, a, v) - w * lengths)
    return xp.maximum(seen, growth * xp.abs(w)), growth, zero_ghosts(xp, error, spectrum.real)


def touched(spectrum: Spectrum, levels: Levels, distance: Array) -> Array:
    """Mark the whole of each level that lies within its width of some energy."""
    xp, (number, width) = spectrum.problem.backend.xp, levels
    is_at = distance <= width if spectrum.real is None else (distance <= width) & spectrum.real
    first = xp.min(select(xp, is_at, number, xp.inf), axis=-1, keepdims=True)
    last = xp.max(select(xp, is_at, number, -xp.inf), axis=-1, keepdims=True)
    return (number >= first) & (number <= last)


def frontier(spectrum: Spectrum, filling: Array, of: Array = None) -> tuple[Array, Array]:
    """Return the highest eigenvalue with electrons and the lowest with room, or theirs in `of`."""
    xp = spectrum.problem.backend.xp
    return spectrum.level(xp.ceil(filling) - 1, of), spectrum.level(xp.floor(filling), of)


def pooled_frontier(spectrum: Spectrum, filling: Array, noise: float) -> tuple[Array, Array]:
    """Return the `frontier` of each pool. Weights are rounded, by `noise`, so a filling that all
    but reaches the end of a level ends there."""
    backend, xp = spectrum.problem.backend, spectrum.problem.backend.xp
    sizes = backend.detach(spectrum.weights) + xp.zeros_like(spectrum.w)
    w, sizes = _as_one(xp, spectrum.w), _as_one(xp, zero_ghosts(xp, sizes, spectrum.real))
    order, wide = xp.argsort(w, axis=-1, stable=False), widest_dtype(xp, w)
    w, sizes = (xp.take_along_axis(x, order, axis=-1) for x in (w, xp.astype(sizes, wide)))
    filling = xp.astype(filling[..., :1, :], wide)
    beyond = xp.cumulative_sum(sizes, axis=-1) - filling
    slack = filling * (noise + min(w.shape[-1] * 2.0**-53, 1e-9))  # and so is a long sum

    def extreme(reduce: Any, chosen: Array, otherwise: Array) -> Array:
        return reduce(xp.where(chosen & (sizes > 0), w, otherwise), axis=-1, keepdims=True)

    first, last = extreme(xp.min, sizes > 0, w[..., -1:]), extreme(xp.max, sizes > 0, w[..., :1])
    return extreme(xp.max, beyond - sizes < -slack, first), extreme(xp.min, beyond > slack, last)


def _as_one(xp: Any, x: Array) -> Array:
    """Join the levels of each pool."""
    return xp.reshape(x, (*x.shape[:-2], 1, x.shape[-2] * x.shape[-1]))

"""Which eigenvalues are one level: chains of neighbours that only noise keeps apart."""

from typing import Any, NamedTuple

from anyeig._base.backend import Array
from anyeig._base.matrix import diagonal, forms, indices, may_hold, median, select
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
    width, most = least * size, most * xp.max(size, axis=-1, keepdims=True)
    doubtful = (gaps > width) & (gaps <= most)
    if may_hold(backend, doubtful if distance is None else doubtful | (distance <= most)):
        with backend.exact_arithmetic():
            width = xp.maximum(width, xp.minimum(_widths(spectrum, filling), most))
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
    error = xp.abs(forms(xp, a, v) - w)
    return xp.maximum(seen, growth * xp.abs(w)), growth, zero_ghosts(xp, error, spectrum.real)

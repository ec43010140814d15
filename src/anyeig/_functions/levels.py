"""Levels: chains of eigenvalues that only noise keeps apart, and their filling."""

from typing import Any, NamedTuple

from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.errors import Cause
from anyeig._base.matrix import diagonal, forms, indices, may_hold, median, select
from anyeig._dense.divided import make_jet, rows_of, times_w
from anyeig._dense.padding import zero_ghosts, zero_padding
from anyeig._dense.problem import Plan, Problem
from anyeig._functions import fermi
from anyeig._functions.spectrum import Spectrum, as_spectrum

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


class _Filling(NamedTuple):
    """How the levels are filled, each up to 1."""

    occupation: Array  # a jet
    entropy: Array  # a jet
    fermi_level: Array


def fill_levels(
    backend: Backend,
    a: Array,
    b: Array | None,
    mask: Array | None,
    w: Array,
    v: Array,
    electrons: Array | None,
    level: Array | None,
    kt: Array,
    *,
    full: float,
    plan: Plan,
) -> Arrays:
    """Return the fields of a `DensityResult`, from the pairs of (a, b). This is a primitive."""
    spectrum = as_spectrum(Problem(backend, plan, a, b, mask), w, v, electrons, level, kt)
    return fill(spectrum, electrons, level, kt, full)


def fill(spectrum: Spectrum, electrons: Array, level: Array, kt: Array, full: float) -> Arrays:
    backend, xp, w = spectrum.problem.backend, spectrum.problem.backend.xp, spectrum.w
    with backend.exact_arithmetic():
        kt = _checked(spectrum, Cause.IMPOSSIBLE_KT, kt, 0.0)
        if electrons is None:
            filling = _fill_to_level(
                spectrum, _checked(spectrum, Cause.IMPOSSIBLE_LEVEL, level), kt
            )
        else:
            most = spectrum.real_count() * full
            electrons = _checked(spectrum, Cause.IMPOSSIBLE_ELECTRONS, electrons, 0.0, most)
            filling = _fill_to_count(spectrum, electrons / full, kt)
        poison = 0 * backend.detach(kt + (level if electrons is None else electrons))
        poison = poison + 0 * w[..., :1]
        scale = (full + poison)[..., None]
        occupation = filling.occupation * scale
        energy = times_w(xp, w, occupation)
        # At a tiny kt the derivatives overflow, which the zero drift must not turn into NaN.
        is_tiny = may_hold(backend, (kt > 0) & (kt < 1e-15))
        finite = select(xp, xp.isfinite(occupation), occupation) if is_tiny else occupation
        value, slope, curvature = rows_of(finite)
        occupations = value + spectrum.drift * (slope + spectrum.drift * curvature / 2)
        return (
            spectrum.function(occupation),
            spectrum.function(energy),
            spectrum.trace(energy),
            spectrum.trace(filling.entropy * scale),
            (filling.fermi_level + poison)[..., 0],
            zero_ghosts(xp, occupations, spectrum.real) + poison,
        )


def _checked(
    spectrum: Spectrum, cause: Cause, x: Array, least: float = -float("inf"), most: Array = None
) -> Array:
    xp = spectrum.problem.backend.xp
    x, _ = xp.broadcast_arrays(x, spectrum.w[..., :1])
    most = xp.full_like(x, xp.inf) if most is None else xp.broadcast_to(most, x.shape)
    failed = ~(xp.isfinite(x) & (x >= least) & (x <= most))[..., 0]
    return spectrum.problem.reject(x, failed, cause, value=x, most=most)


def _fill_to_level(spectrum: Spectrum, level: Array, kt: Array) -> _Filling:
    backend, xp, w = spectrum.problem.backend, spectrum.problem.backend.xp, spectrum.w

    def cold() -> _Filling:
        distance = backend.detach(level) - w
        occupation = zero_ghosts(xp, xp.astype(distance > 0, w.dtype), spectrum.real)
        filling = xp.sum(occupation, axis=-1, keepdims=True)
        number, width = find_levels(spectrum, filling, xp.abs(distance))
        is_at = xp.abs(distance) <= width
        if may_hold(backend, is_at):  # the whole of a level that it touches is half full
            is_at = is_at if spectrum.real is None else is_at & spectrum.real
            first = xp.min(select(xp, is_at, number, xp.inf), axis=-1, keepdims=True)
            last = xp.max(select(xp, is_at, number, -xp.inf), axis=-1, keepdims=True)
            occupation = select(xp, (number < first) | (number > last), occupation, 0.5)
        return _Filling(make_jet(xp, occupation), _mixing_entropy(backend, occupation), level)

    def warm(kt: Array) -> _Filling:
        smearing = fermi.smear(backend, fermi.reduced(xp, level - w, kt))
        return _Filling(*fermi.occupation_jets(xp, smearing, kt), level)

    return _by_temperature(
        spectrum, ~(kt > 0), cold, lambda is_cold: warm(select(xp, ~is_cold, kt, 1.0))
    )


def _fill_to_count(spectrum: Spectrum, filling: Array, kt: Array) -> _Filling:
    xp, count = spectrum.problem.backend.xp, spectrum.real_count()

    def warm(is_cold: Array) -> _Filling:
        stand_in = xp.where(is_cold, count / 2, filling)
        return _smear_count(spectrum, stand_in, select(xp, ~is_cold, kt, 1.0))

    # Empty and full are the same at any temperature, and have no finite Fermi level.
    is_cold = ~((kt > 0) & (filling > 0) & (filling < count))
    return _by_temperature(spectrum, is_cold, lambda: _stack_count(spectrum, filling), warm)


def _by_temperature(spectrum: Spectrum, is_cold: Array, cold: Any, warm: Any) -> _Filling:
    backend, xp = spectrum.problem.backend, spectrum.problem.backend.xp
    if not may_hold(backend, ~is_cold):
        return cold()
    if not may_hold(backend, is_cold):
        return warm(is_cold)
    conditions = is_cold[..., None], is_cold[..., None], is_cold
    return _Filling(*map(xp.where, conditions, cold(), warm(is_cold)))


def frontier(spectrum: Spectrum, filling: Array, of: Array = None) -> tuple[Array, Array]:
    """Return the highest eigenvalue with electrons and the lowest with room, or theirs in `of`."""
    xp = spectrum.problem.backend.xp
    return spectrum.level(xp.ceil(filling) - 1, of), spectrum.level(xp.floor(filling), of)


def _stack_count(spectrum: Spectrum, filling: Array) -> _Filling:
    """Fill from the bottom, at zero temperature."""
    backend, xp, w = spectrum.problem.backend, spectrum.problem.backend.xp, spectrum.w
    fixed = backend.detach(filling)
    number = find_levels(spectrum, fixed).number
    highest, lowest = frontier(spectrum, fixed, number)

    def levels(condition: Array) -> tuple[Array, Array]:
        members = zero_ghosts(xp, xp.astype(condition, w.dtype), spectrum.real)
        return members, xp.sum(members, axis=-1, keepdims=True)

    # Added electrons go where they do as kt → 0: half to each side of a gap.
    (top, n_top), (bottom, n_bottom) = levels(number == highest), levels(number == lowest)
    one = xp.ones_like(n_top)
    shares = (top / xp.maximum(n_top, one) + bottom / xp.maximum(n_bottom, one)) / 2
    full, n_full = levels(number < lowest)
    occupation = full + shares * (filling - n_full)
    level = spectrum.trace(make_jet(xp, shares * w, shares))[..., None]
    return _Filling(make_jet(xp, occupation), _mixing_entropy(backend, occupation), level)


def _mixing_entropy(backend: Backend, occupation: Array) -> Array:
    xp, is_partial = backend.xp, (occupation > 0) & (occupation < 1)
    if not may_hold(backend, is_partial):
        return make_jet(xp, 0 * occupation)
    p = select(xp, is_partial, occupation, 0.5)
    return make_jet(xp, select(xp, is_partial, -p * xp.log(p) - (1 - p) * xp.log1p(-p)))


def _smear_count(spectrum: Spectrum, filling: Array, kt: Array) -> _Filling:
    backend, xp, w = spectrum.problem.backend, spectrum.problem.backend.xp, spectrum.w
    fixed = backend.detach(filling)
    highest, lowest = frontier(spectrum, fixed)
    origin = highest + (lowest - highest) / 2
    inputs = *spectrum.inputs, spectrum.drift, spectrum.real, origin, kt, filling
    (shift,) = backend.apply(fermi.FermiLevelRule(spectrum.b_varies), *inputs)
    x = fermi.reduced(xp, origin - w + shift, kt)
    occupation, entropy = fermi.occupation_jets(xp, fermi.smear(backend, x), kt)
    if backend.is_tracked(filling):
        # Where dμ/dN is capped, the electrons that it fails to place are added directly.
        x = backend.detach(x)
        _, weights, nearest = fermi.response(backend, x, spectrum.real)
        missed = -xp.expm1(fermi.capped(xp, nearest) - nearest) * (filling - fixed)
        added = missed * weights / xp.sum(weights, axis=-1, keepdims=True)
        occupation, entropy = occupation + make_jet(xp, added), entropy + make_jet(xp, -x * added)
    return _Filling(occupation, entropy, origin + shift)

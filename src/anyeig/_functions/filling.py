"""Fill the levels of a solved problem with electrons, at any temperature."""

from typing import Any, NamedTuple

from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.errors import Cause
from anyeig._base.matrix import may_hold, select
from anyeig._dense.divided import make_jet, rows_of, times_w
from anyeig._dense.padding import zero_ghosts
from anyeig._dense.problem import Plan, Problem
from anyeig._functions import fermi
from anyeig._functions.levels import find_levels
from anyeig._functions.spectrum import Spectrum, as_spectrum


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
        value, slope, curvature = rows_of(occupation)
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

"""Spectral projectors and density matrices."""

from typing import Any, Generic, Literal, NamedTuple

from anyeig._base.backend import Array, ArrayT, Backend, Nested
from anyeig._base.delegate import delegated
from anyeig._base.matrix import may_hold, select
from anyeig._base.options import check_choice
from anyeig._dense.divided import make_jet, rows_of, times_w
from anyeig._dense.metric import Metric
from anyeig._dense.padding import zero_ghosts
from anyeig._dense.problem import pose
from anyeig._functions import fermi
from anyeig._functions.levels import find_levels
from anyeig._functions.spectrum import Spectrum, solve_spectrum


class DensityResult(NamedTuple, Generic[ArrayT]):
    """The outputs of `density_matrix`, where m is the maximum occupation.

    Attributes
    ----------
    density
        V diag(f) Vᴴ
    energy_weighted_density
        V diag(f w) Vᴴ
    band_energy
        Σ f w
    entropy
        −m Σ (p ln p + (1 − p) ln(1 − p)), with p = f/m
    fermi_level
        One for each matrix.
    occupations
        The f of each level.
    """

    density: ArrayT
    energy_weighted_density: ArrayT
    band_energy: ArrayT
    entropy: ArrayT
    fermi_level: ArrayT
    occupations: ArrayT


class _Filling(NamedTuple):
    """How the levels are filled, each up to 1."""

    occupation: Array  # a jet
    entropy: Array  # a jet
    fermi_level: Array


@delegated
def projector(
    a: ArrayT | Nested,
    k: Array | int,
    *,
    b: Array | Metric | None = None,
    which: str = "smallest",
    mask: Array | None = None,
    on_error: str = "raise",
    symmetrize: bool = False,
) -> ArrayT:
    """Return Vₖ Vₖᴴ for k eigenvectors, with derivatives that are exact at ties on either side.

    Parameters
    ----------
    a, b, mask, on_error, symmetrize
        As in `eigh`. With `b`, the result P satisfies P B P = P.
    k : int, or an array with one for each matrix
    which : {"smallest", "largest"}

    Raises
    ------
    LinAlgError
        As `eigh` does, or if k is out of range, or cuts a group of tied eigenvalues.
    """
    check_choice("which", which, Literal["smallest", "largest"])
    problem = pose(a, b, mask=mask, on_error=on_error, symmetrize=symmetrize)
    spectrum, (k,) = solve_spectrum(problem, k=k)
    xp, w = problem.backend.xp, spectrum.w
    if 0 in w.shape:
        return spectrum.function(make_jet(xp, w))
    with problem.backend.exact_arithmetic():
        k, count = xp.broadcast_arrays(k, spectrum.real_count(), w[..., :1])[:2]
        cut = problem.reject(
            k if which == "smallest" else count - k,
            ~((k >= 0) & (k <= count) & (k % 1 == 0))[..., 0],
            "impossible count",
            lambda i: (
                f"has {int(count[(*i, 0)])} eigenvalues, so k must be a whole number from 0 to "
                f"that; got {float(k[(*i, 0)]):g}."
            ),
        )
        number = find_levels(spectrum, cut).number
        below, above = _frontier(spectrum, cut, number)
        is_below = (number <= below) & (cut > 0)
        chosen = problem.reject(
            xp.astype(is_below if which == "smallest" else ~is_below, w.dtype) + 0 * cut,
            ((below == above) & (cut > 0) & (cut < count))[..., 0],
            "tied eigenvalues",
            lambda i: (
                f"has tied eigenvalues at {float(spectrum.level(cut)[(*i, 0)]):.6g}, and "
                f"k = {int(k[(*i, 0)])} cuts that degenerate group. Choose a k at a gap, or use "
                "density_matrix, which shares a level equally."
            ),
        )
    return spectrum.function(make_jet(xp, chosen))


@delegated
def density_matrix(
    h: ArrayT | Nested,
    s: Array | Metric | None = None,
    *,
    n_electrons: Array | float | None = None,
    fermi_level: Array | float | None = None,
    kt: Array | float = 0.0,
    max_occupation: float = 2,
    mask: Array | None = None,
    on_error: str = "raise",
    symmetrize: bool = False,
) -> DensityResult[ArrayT]:
    """Fill the levels of H c = w S c. First and second derivatives are exact at ties.

    Parameters
    ----------
    h, s, mask, on_error, symmetrize
        As `a`, `b` and the rest in `eigh`.
    n_electrons, fermi_level : number, or an array with one for each matrix
        Give one of them. The count need not be whole.
    kt : number, or an array with one for each matrix
        The width of Fermi smearing, in the units of `h`. At 0, a partly filled degenerate level
        is shared equally, and a Fermi level in a gap is its middle.
    max_occupation : number
        Electrons in a full level: 2 without spin, 1 with.

    Returns
    -------
    DensityResult
        `density`, `energy_weighted_density`, `band_energy`, `entropy`, `fermi_level` and
        `occupations`. The free energy is `band_energy - kt * entropy`. Derivatives reach `h`,
        `s`, `kt`, and `n_electrons` or `fermi_level`.

    Raises
    ------
    LinAlgError
        As `eigh` does, or if the electrons do not fit, or `kt` is negative. Ghosts hold none.
    """
    if (n_electrons is None) == (fermi_level is None):
        raise ValueError("pass exactly one of n_electrons and fermi_level")
    if not 0 < max_occupation < float("inf"):
        raise ValueError(f"max_occupation must be a positive number; got {max_occupation!r}")
    problem = pose(h, s, mask=mask, on_error=on_error, symmetrize=symmetrize, names=("h", "s"))
    if problem.a.shape[-1] == 0:
        raise ValueError("h has no levels to fill")
    spectrum, (electrons, level, kt) = solve_spectrum(
        problem, n_electrons=n_electrons, fermi_level=fermi_level, kt=kt
    )
    xp, w, full = problem.backend.xp, spectrum.w, float(max_occupation)
    with problem.backend.exact_arithmetic():
        kt = _checked(spectrum, "kt", kt, 0.0, xp.inf)
        if electrons is None:
            filling = _fill_to_level(spectrum, _checked(spectrum, "fermi_level", level), kt)
        else:
            electrons = _checked(
                spectrum, "n_electrons", electrons, 0.0, spectrum.real_count() * full
            )
            filling = _fill_to_count(spectrum, electrons / full, kt)
        poison = 0 * problem.backend.detach(kt + (level if electrons is None else electrons))
        poison = poison + 0 * w[..., :1]
        scale = (full + poison)[..., None]
        occupation = filling.occupation * scale
        energy = times_w(xp, w, occupation)
        value, slope, curvature = rows_of(occupation)
        drift = spectrum.drift
        occupations = value + drift * (slope + drift * curvature / 2)
        return DensityResult(
            spectrum.function(occupation),
            spectrum.function(energy),
            spectrum.trace(energy),
            spectrum.trace(filling.entropy * scale),
            (filling.fermi_level + poison)[..., 0],
            zero_ghosts(xp, occupations, spectrum.real) + poison,
        )


def _checked(
    spectrum: Spectrum, name: str, x: Array, lowest: float = -float("inf"), highest: Any = None
) -> Array:
    xp = spectrum.problem.backend.xp
    x, _ = xp.broadcast_arrays(x, spectrum.w[..., :1])
    highest = xp.full_like(x, xp.inf) if isinstance(highest, float | None) else highest + 0 * x
    return spectrum.problem.reject(
        x,
        ~(xp.isfinite(x) & (x >= lowest) & (x <= highest))[..., 0],
        f"impossible {name}",
        lambda i: (
            f"needs a finite {name} from {lowest:g} to {float(highest[(*i, 0)]):g}; "
            f"got {float(spectrum.problem.backend.detach(x)[(*i, 0)]):g}."
        ),
    )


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


def _frontier(spectrum: Spectrum, filling: Array, of: Array = None) -> tuple[Array, Array]:
    """Return the highest eigenvalue with electrons and the lowest with room, or theirs in `of`."""
    xp = spectrum.problem.backend.xp
    return spectrum.level(xp.ceil(filling) - 1, of), spectrum.level(xp.floor(filling), of)


def _stack_count(spectrum: Spectrum, filling: Array) -> _Filling:
    """Fill from the bottom, at zero temperature."""
    backend, xp, w = spectrum.problem.backend, spectrum.problem.backend.xp, spectrum.w
    fixed = backend.detach(filling)
    number = find_levels(spectrum, fixed).number
    highest, lowest = _frontier(spectrum, fixed, number)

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
    highest, lowest = _frontier(spectrum, fixed)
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

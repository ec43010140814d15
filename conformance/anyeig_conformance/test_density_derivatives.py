"""Derivatives of `projector` and `density_matrix`, in directions that break every symmetry."""

import functools

import numpy as np
import pytest

import anyeig
from anyeig_conformance import autodiff, checks, datasets, effort, families, references

MOLECULES = """CH4 H2 LiH HF H2O NH3 O2 C2H2 C2H4 CH3OH C2H6 BF3 CH3CH2OH CH3CONH2 SiF4 trans-butane
C5H5N benzene benzene_g2 SF6 adamantane CrCO6 water12 coronene Al13 C20H42 C60""".split()  # noqa: SIM905
OPEN_SHELL = ("O2", "Al13")
ROOM_TEMPERATURE = 9.5e-4
TEMPERATURES = (0.03, ROOM_TEMPERATURE, 0)
LEVELS = [-1, -0.5, -0.5, 0.25, 0.25, 0.25, 1]


@pytest.fixture(autouse=True)
def _needs_autodiff(target):
    autodiff.transforms(target)


@pytest.mark.parametrize("kt", [0.1, 0])
@pytest.mark.parametrize("given", ["n_electrons", "fermi_level"])
def test_every_field_in_every_input(target, double, rng, kt, given):
    points = (
        *families.pencil(rng, LEVELS, double),
        6.0 if given == "n_electrons" else 0.0,
        float(kt),
    )
    directions = *families.hermitian(rng, (2, 7), double) / 10, 0.5 * (kt > 0), kt / 2.0

    def reference(t):
        h, s, amount, kt = (x + t * d for x, d in zip(points, directions, strict=True))
        if given == "fermi_level" and kt > 0:
            fields = references.density(h, s, kt=kt, level=amount)
        else:
            fields = references.density(h, s, amount if kt > 0 else 6, kt)
        return np.stack([np.broadcast_to(x, (7, 7)) for x in fields[:count]])

    def curve(t):  # one t for each field, so that each is judged by its own size
        h, s, amount, kt = autodiff.moved(target, t, points, directions)
        fields = anyeig.density_matrix(h, s, kt=kt, **{given: amount})[:count]
        fields = [xp.astype(x[i], h.dtype) for i, x in enumerate(fields)]
        return xp.stack([xp.broadcast_to(x, (7, 7)) for x in fields])

    # At kt = 0 the Fermi level lies between two tied groups, where it has no derivative.
    xp, count = target.xp, 5 if kt else 4
    exact = references.differences(reference, 3e-3)
    autodiff.check_curve(target, curve, exact, (1e-8, 1e-5), floor=1e-2)


def test_occupations_at_distinct_levels(target, rng):
    points = *families.pencil(rng, [-1, -0.2, 0.1, 1]), 3.5, 0.2
    directions = *families.hermitian(rng, (2, 4)) / 10, 0.5, 0.1

    def reference(t):
        return references.density(*(x + t * d for x, d in zip(points, directions, strict=True)))[5][
            None
        ]

    def curve(t):
        h, s, electrons, kt = autodiff.moved(target, t, points, directions)
        return anyeig.density_matrix(h, s, n_electrons=electrons, kt=kt).occupations

    autodiff.check_curve(target, curve, references.differences(reference, 1e-2), (1e-8, 1e-5))


@pytest.mark.parametrize("which", ["smallest", "largest"])
def test_a_padded_projector_with_ties_on_both_sides(target, double, rng, which):
    points, directions = (
        families.pencil(rng, LEVELS, double),
        families.hermitian(rng, (2, 7), double) / 10,
    )
    k, chosen = (3, np.arange(7) < 3) if which == "smallest" else (4, np.arange(7) >= 3)

    def reference(t):
        v = references.eigh(*(x + t * d for x, d in zip(points, directions, strict=True)))[1]
        return np.pad(references.recompose(v, chosen), (1, 0))[None]

    def curve(t):
        padded = (
            [np.pad(x, (1, 0), constant_values=1) for x in pair] for pair in (points, directions)
        )
        a, b = autodiff.moved(target, t, *padded)
        return anyeig.projector(a, k, b=b, which=which, mask=target.array(np.arange(8) > 0))

    autodiff.check_curve(target, curve, references.differences(reference, 1e-2), (1e-8, 1e-5))


@functools.cache
def molecule(name, kt):
    entry = datasets.entries("chemistry/xtb.npz")[name]
    points, electrons = (entry["h"], entry["s"]), int(entry["n_electrons"])
    directions = families.hermitian(np.random.default_rng(0), (2, len(entry["h"])))
    directions /= np.linalg.norm(directions, 2, axis=(-2, -1), keepdims=True)

    def reference(t):
        h, s = (x + t * d for x, d in zip(points, directions, strict=True))
        return references.density(h, s, electrons, kt)[0][None]

    step = min(kt / 20, 1e-3) if name in OPEN_SHELL else 1e-3
    return points, directions, electrons, references.differences(reference, step)


def molecule_cases():
    """In the quick run most molecules get one temperature, one precision and the first order."""
    for i, name in enumerate(MOLECULES):
        temperatures = TEMPERATURES[:2] if name in OPEN_SHELL else TEMPERATURES
        if effort.is_long() or name in ("CH4", "O2", "benzene"):
            yield from ((name, kt, "float64", (1e-8, 1e-5)) for kt in temperatures)
            yield from ((name, kt, "float32", (1e-3,)) for kt in temperatures)
        else:
            precision = ("float32", (1e-3,)) if i % 2 else ("float64", (1e-8,))
            yield name, temperatures[i % len(temperatures)], *precision


@pytest.mark.parametrize(("name", "kt", "dtype", "limits"), list(molecule_cases()))
def test_molecules(target, name, kt, dtype, limits):
    points, directions, electrons, exact = molecule(name, kt)

    def curve(t):
        h, s = autodiff.moved(target, t, points, directions, dtype)
        return anyeig.density_matrix(h, s, n_electrons=electrons, kt=kt).density

    autodiff.check_curve(target, curve, exact, limits, dtype=dtype, name=f"xTB density, {dtype},")


@pytest.mark.parametrize("kt", TEMPERATURES)
@pytest.mark.sample
def test_the_free_energy_gives_the_densities_and_the_fermi_level(target, dtype, rng, kt):
    h, s = families.pencil(rng, LEVELS, dtype)
    electrons, kt = np.array([6, kt], h.real.dtype)

    def free_energy(h, s, electrons, kt):
        result = anyeig.density_matrix(h, s, n_electrons=electrons, kt=kt)
        return result.band_energy - kt * result.entropy

    found = autodiff.gradients(target, free_energy, h, s, electrons, kt)
    density, weighted, _, entropy, level, _ = references.density(h, s, 6, float(kt))
    # Rounding splits a tie by eps, which smearing magnifies by 1/kt.
    limit = 1e-3 if dtype.char in "fF" else 1e-8
    for x, exact in zip(found, (density, -weighted, level, -entropy), strict=True):
        checks.close(x, exact, limit, scale=1)


def test_an_empty_batch(target):
    def loss(h):
        return target.xp.sum(anyeig.density_matrix(h, n_electrons=2, kt=0.1).density)

    assert autodiff.gradients(target, loss, np.zeros((0, 3, 3)))[0].shape == (0, 3, 3)


@pytest.mark.parametrize("kt", [0.1, 0])
def test_padding_is_never_read_and_gets_no_gradient(target, rng, kt):
    pair, mask = families.pencil(rng, LEVELS), np.arange(9) % 8 > 0

    def loss(h, s, mask=None):
        fields = anyeig.density_matrix(h, s, n_electrons=6, kt=kt, mask=target.array(mask))
        return sum(target.xp.sum(x * x) for x in fields[:4])

    padded = (np.pad(x, 1, constant_values=np.nan) for x in pair)
    found = autodiff.gradients(target, lambda h, s: loss(h, s, mask), *padded)
    for x, plain in zip(found, autodiff.gradients(target, loss, *pair), strict=True):
        checks.close(x, np.pad(plain, 1), 1e-12)


def test_a_matrix_of_padding_alone_gets_a_zero_gradient(target, rng):
    mask, electrons = target.array(np.arange(3) < [[2], [0]]), target.array([2.0, 0.0])

    def loss(h):
        fields = anyeig.density_matrix(h, n_electrons=electrons, kt=0.1, mask=mask)
        return sum(target.xp.sum(x * x) for x in fields[:4])

    (found,) = autodiff.gradients(target, loss, families.hermitian(rng, (2, 3)))
    assert np.isfinite(found[0]).all()
    assert not found[1].any()


@pytest.mark.parametrize("filling", [{"n_electrons": 6}, {"fermi_level": 0.0}], ids=str)
def test_a_padded_closed_shell_at_zero_temperature(target, rng, filling):
    a, direction = families.with_spectrum(rng, LEVELS), families.hermitian(rng, (7,)) / 10

    def reference(t):
        return np.pad(references.function(a + t * direction, lambda w: 2.0 * (w < 0)), (0, 1))[None]

    def curve(t):
        (h,) = autodiff.moved(target, t, [np.pad(a, (0, 1))], [np.pad(direction, (0, 1))])
        return anyeig.density_matrix(h, mask=target.array(np.arange(8) < 7), **filling).density

    autodiff.check_curve(target, curve, references.differences(reference, 1e-2), (1e-8, 1e-5))

"""The values of `projector` and `density_matrix`."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, datasets, families, references

LEVELS = [-1, -0.5, -0.5, 0.25, 0.25, 1]
ROOM_TEMPERATURE = 9.5e-4


def projector(a, b, k, **options):
    return anyeig.projector(a, k, b=b, **options)


def check_fields(found, exact, limit=None):
    for x, right in zip(found, exact, strict=True):
        checks.close(x, right, limit or 120 * checks.epsilon(x), scale=max(1, np.abs(right).max()))


@pytest.mark.parametrize("kt", [0.1, 0])
@pytest.mark.parametrize("generalised", [True, False])
def test_every_field(run, dtype, rng, kt, generalised):
    h, s = (
        families.pencil(rng, LEVELS, dtype)
        if generalised
        else (families.with_spectrum(rng, LEVELS, dtype), None)
    )
    found = run(anyeig.density_matrix, h, s, n_electrons=6, kt=kt)
    assert [x.dtype for x in found] == [dtype] * 2 + [h.real.dtype] * 4
    exact = references.density(h, s, 6, kt)
    check_fields(found, exact)
    check_fields(run(anyeig.density_matrix, h, s, fermi_level=float(exact[4]), kt=kt), exact)


@pytest.mark.sample
@pytest.mark.parametrize("which", ["smallest", "largest"])
def test_projector(run, dtype, rng, which):
    a, b = families.pencil(rng, LEVELS, dtype)
    v = references.eigh(a, b)[1][:, :: 1 if which == "smallest" else -1]
    for k in 0, 1, 3, 6:
        exact = references.recompose(v, np.arange(6) < k)
        checks.close(run(projector, a, b, k, which=which), exact)


@pytest.mark.parametrize("which", ["smallest", "largest"])
def test_a_k_and_a_mask_for_each_matrix(target, rng, which):
    a, mask = (
        families.hermitian(rng, (4, 4)),
        np.array([[1, 1, 1, 1], [0, 1, 1, 0], [1, 0, 1, 1], [0] * 4], bool),
    )
    k = np.array([3, 2, 1, 0])
    found = target.call(anyeig.projector, a, k, mask=mask, which=which)
    for p, x, rows, count in zip(found, a, mask, k, strict=True):
        v = np.linalg.eigh(x[np.ix_(rows, rows)] * (1 if which == "smallest" else -1))[1][:, :count]
        checks.close(p[np.ix_(rows, rows)], v @ v.T)
        np.testing.assert_array_equal(p, families.pad(p, rows))


def test_a_projector_that_cannot_be_made(run, dtype, rng):
    a, b = families.pencil(rng, LEVELS, dtype)
    for k, cause in (
        (2, "tied eigenvalues"),
        (7, "impossible count"),
        (-1, "impossible count"),
        (1.5, "impossible count"),
    ):
        counts = (
            np.where(np.arange(len(run.among_easy(a))) == run.index[0], k, 1) if run.in_batch else k
        )
        run.fails(cause, r"\bk\b", projector, a, b, counts)


@pytest.mark.parametrize(("electrons", "share"), [(3, 0.5), (4, 1), (5.5, 1.75)])
def test_a_partly_filled_level_is_shared_equally(run, dtype, rng, electrons, share):
    h, s = families.pencil(rng, LEVELS, dtype)
    f, p = np.array([2, share, share, 0, 0, 0]), share / 2
    w, v = references.eigh(h, s)
    entropy = -4 * (p * np.log(p) + (1 - p) * np.log(1 - p))
    exact = references.recompose(v, f), references.recompose(v, f * w), f @ w, entropy, -0.5, f
    check_fields(run(anyeig.density_matrix, h, s, n_electrons=electrons), exact)


@pytest.mark.parametrize("kt", [0, 0.1])
def test_empty_and_full(target, rng, kt):
    h, s = families.pencil(rng, LEVELS)
    found = target.call(
        anyeig.density_matrix, h, s, n_electrons=np.array([0, 6]), kt=kt, max_occupation=1
    )
    checks.close(found.density, [0 * s, np.linalg.inv(s)])
    checks.close(found.entropy, [0, 0])
    assert np.isfinite(found.fermi_level).all()


@pytest.mark.parametrize("count", [6, 120])
def test_a_count_a_temperature_and_a_mask_for_each_matrix(target, double, rng, count):
    h, s = families.pencil(rng, rng.uniform(-1, 1, (count, 6)), double)
    mask = rng.permuted(np.arange(6) < rng.integers(3, 7, (count, 1)), axis=-1)
    kt, electrons = np.resize([0, 0.01, 0.3], count), np.resize([2, 3.3, 0.2, 4, 4, 5.9], count)
    h, s = families.pad(h, mask, np.nan), families.pad(s, mask)
    found = target.call(anyeig.density_matrix, h, s, n_electrons=electrons, kt=kt, mask=mask)
    for i in range(0, count, count // 24 * 3 + 1):
        real, size = np.ix_(mask[i], mask[i]), mask[i].sum()
        fields = [x[i][real] for x in found[:2]] + [x[i] for x in found[2:5]]
        exact = references.density(h[i][real], s[i][real], electrons[i], kt[i])
        check_fields([*fields, found.occupations[i, :size]], exact, 1e-12)
        assert not found.occupations[i, size:].any()
    np.testing.assert_array_equal(found.density, families.pad(found.density, mask))


@pytest.mark.parametrize("kt", [ROOM_TEMPERATURE, 1e-8, 1e-30])
def test_a_wide_gap_where_the_tails_underflow(run, dtype, rng, kt):
    h, s = families.pencil(rng, [-1, -0.5, -0.5, -0.5, 0.5, 1], dtype)
    found = run(anyeig.density_matrix, h, s, n_electrons=8, kt=kt)
    exact = list(references.density(h, s, 8))
    exact[4] += kt / 2 * np.log(3)  # three levels give holes, and one takes electrons
    check_fields(found, exact)


@pytest.mark.parametrize(("dtype", "limit"), [("float64", 1e-10), ("float32", 1e-3)])
def test_molecules_at_room_temperature(target, dtype, limit):
    molecules = [m for m in datasets.entries("chemistry/xtb.npz").values() if len(m["h"]) < 60]
    (h, mask), (s, _) = (anyeig.pack([target.array(m[x], dtype) for m in molecules]) for x in "hs")
    electrons = np.array([m["n_electrons"] for m in molecules])
    found = target.call(
        anyeig.density_matrix, h, s, n_electrons=electrons, kt=ROOM_TEMPERATURE, mask=mask
    )
    for density, level, m in zip(found.density, found.fermi_level, molecules, strict=True):
        exact, n = (
            references.density(m["h"], m["s"], m["n_electrons"], ROOM_TEMPERATURE),
            len(m["h"]),
        )
        checks.close(density[:n, :n], exact[0], limit)
        checks.close(level, exact[4], limit, scale=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_electrons", 7),
        ("n_electrons", -1),
        ("n_electrons", np.nan),
        ("kt", -0.1),
        ("kt", np.inf),
    ],
)
def test_impossible_parameters(target, name, value):
    options = {"n_electrons": 2, "kt": 0.1, "mask": np.arange(4) < 3}
    options[name] = np.array([options[name], value], float)
    h = np.diag([1.0, 2, 3, 4])
    with pytest.raises(anyeig.LinAlgError, match=rf"h\[1\].*{name}"):
        target.call(anyeig.density_matrix, h, **options)
    found = target.call(anyeig.density_matrix, h, on_error="nan", **options)
    check_fields([x[0] for x in found[2:5]], references.density(h[:3, :3], None, 2, 0.1)[2:5])
    assert all(np.isnan(x[1]).all() for x in found)


@pytest.mark.parametrize(
    "options", [{}, {"n_electrons": 2, "fermi_level": 0}, {"n_electrons": 2, "max_occupation": 0}]
)
def test_bad_arguments(target, options):
    with pytest.raises(ValueError, match=r"exactly one|max_occupation"):
        target.call(anyeig.density_matrix, families.C, **options)


@pytest.mark.parametrize("kt", [0, 0.1])
def test_empty_shapes(target, kt):
    found = target.call(anyeig.density_matrix, np.zeros((0, 3, 3)), n_electrons=2, kt=kt)
    assert [x.shape for x in found] == [(0, 3, 3), (0, 3, 3), (0,), (0,), (0,), (0, 3)]
    for shape in (0, 3, 3), (2, 0, 0):
        assert target.call(anyeig.projector, np.zeros(shape), 0).shape == shape

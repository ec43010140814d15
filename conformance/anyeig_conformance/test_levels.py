"""Which eigenvalues `density_matrix` and `projector` take for one level."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import autodiff, checks, datasets, families, references


def occupations(h, s=None, **options):
    return anyeig.density_matrix(h, s, **options).occupations


def test_a_large_matrix_keeps_its_levels(target):
    h = families.second_difference(600).astype("f4")
    assert target.call(occupations, h, n_electrons=2)[:3].tolist() == [2, 0, 0]


@pytest.mark.parametrize(("dtype", "huge"), [("f8", 1e10), ("f8", 1e20), ("f4", 1e10)])
def test_a_huge_eigenvalue_merges_no_levels(run, dtype, huge):
    h, s = np.diag([-1, 1, huge]).astype(dtype), np.eye(3, dtype=dtype)
    assert run(occupations, h, n_electrons=2).tolist() == [2, 0, 0]
    assert run(occupations, h, s, fermi_level=0).tolist() == [2, 0, 0]
    checks.close(run(anyeig.projector, h, 1), np.diag([1, 0, 0]))
    found = run(lambda h, s: occupations(h, anyeig.factorize(s, rcond=1e-5), n_electrons=2), h, s)
    assert found.tolist() == [2, 0, 0]


def test_a_ring_between_walls_keeps_its_pairs(target):
    h = np.pad(families.ring_laplacian(8), (0, 12)) + np.diag(1e10 * (np.arange(20) >= 8))
    assert target.call(occupations, h, n_electrons=4)[:4].tolist() == [2, 1, 1, 0]


@pytest.mark.parametrize("centre", [0, 0.5])
def test_a_level_is_a_chain_of_neighbours(run, centre):
    h = np.diag([-1, *(centre + 4e-10 * np.arange(4)), 1, 1.5, 2, 2.5])
    assert run(occupations, h, n_electrons=3)[:6].tolist() == [2, 0.25, 0.25, 0.25, 0.25, 0]
    assert run(occupations, h, fermi_level=centre)[:6].tolist() == [2, 1, 1, 1, 1, 0]
    h = np.diag([-1, *(centre + 4e-9 * np.arange(4)), 1, 1.5, 2, 2.5])
    assert run(occupations, h, n_electrons=3)[:6].tolist() == [2, 1, 0, 0, 0, 0]


def test_no_rounding_splits_a_level(target, rng):
    values = np.tile(np.linspace(-1, 1, 24), (400, 1))
    values[:, 22] = values[:, 23]
    found = target.call(occupations, families.with_spectrum(rng, values, "c8"), n_electrons=46)
    assert (found[:, 22:] == 1).all()


@pytest.mark.parametrize("dtypes", [("f8", "f8"), ("f4", "f4"), ("f4", "f8")])
@pytest.mark.parametrize(("name", "sharing"), [("O2", 2), ("Al13", 4)])
def test_open_shells_share_their_electrons(target, name, sharing, dtypes):
    m = datasets.entries("chemistry/xtb.npz")[name]
    h, s = m["h"].astype(dtypes[0]), m["s"].astype(dtypes[1])
    f = target.call(occupations, h, s, n_electrons=int(m["n_electrons"]))
    partial = f[(f > 0) & (f < 2)]
    checks.close(partial, np.full(sharing, partial.mean()))
    checks.close(f.sum(), m["n_electrons"])


def test_derivatives_beside_a_huge_eigenvalue(target, rng):
    h, direction = np.diag([-1, 1, 1e10]), families.hermitian(rng, (3,))

    def reference(t):  # the third level mixes in by 1e-10
        return np.pad(references.density((h + t * direction)[:2, :2], None, 2)[0], (0, 1))[None]

    def curve(t):
        (moved,) = autodiff.moved(target, t, [h], [direction])
        return anyeig.density_matrix(moved, n_electrons=2).density

    autodiff.check_curve(target, curve, references.differences(reference, 1e-2), (1e-8, 1e-5))

"""`density_matrix(weights=)`: one Fermi level for many k-points."""

import numpy as np
import pytest
from scipy.linalg import block_diag

import anyeig
from anyeig_conformance import autodiff, checks, families, references, targets

COPIES = np.array([1, 3, 2, 1])  # weights, in sevenths


def bands(rng, dtype=np.float64, n=3):
    h, s = zip(
        *(families.pencil(rng, np.sort(rng.normal(size=n)), dtype) for _ in COPIES), strict=True
    )
    return np.stack(h), np.stack(s)


def by_supercell(h, s, electrons, kt):
    """Return the fields from one matrix, which holds each k-point as often as its weight says."""
    n, cells = h.shape[-1], COPIES.sum()
    whole = (block_diag(*np.repeat(checks.widen(x), COPIES, axis=0)) for x in (h, s))
    density, weighted, energy, entropy, level, _ = references.density(*whole, electrons * cells, kt)
    blocks = [slice(i, i + n) for i in n * (np.cumsum(COPIES) - COPIES)]
    matrices = (np.stack([x[block, block] for block in blocks]) for x in (density, weighted))
    return *matrices, energy / cells, entropy / cells, level


def graphene(count, dtype=np.complex128):
    phases = np.exp(2j * np.pi * np.arange(count) / count)
    h = np.zeros((count**2, 2, 2), dtype)
    h[:, 0, 1] = (1 + phases[:, None] + phases).ravel()
    return h + families.adjoint(h)


@pytest.mark.sample
@pytest.mark.parametrize(("electrons", "kt"), [(2.9, 0.1), (2, 0.01), (2, 0), (0.1, 2.0)])
def test_every_field_is_that_of_the_supercell(target, dtype, rng, electrons, kt):
    h, s = bands(rng, dtype)
    exact, weights = by_supercell(h, s, electrons, kt), COPIES / 7
    limit = 200 * checks.epsilon(h) * (1 + 0.1 / (kt or 1))
    # At kt = 0 a Fermi level does not tell how full its own level is.
    for given in [{"n_electrons": electrons}, {"fermi_level": float(exact[4])}][: 1 + (kt > 0)]:
        found = target.call(anyeig.density_matrix, h, s, kt=kt, weights=weights, **given)
        assert [x.shape for x in found] == [(4, 3, 3)] * 2 + [()] * 3 + [(4, 3)]
        for x, right in zip(found, exact, strict=False):
            checks.close(x, right, limit, scale=max(1, np.abs(right).max()))
        checks.close(weights @ found.occupations.sum(axis=-1), electrons, limit, scale=1)


@pytest.mark.parametrize("kt", [0, 1e-3])
def test_a_partly_filled_level_is_shared_across_k_points(target, kt):
    h = np.array([[0.0, 1], [1, 3], [-2, 1]])[..., None] * np.eye(2)
    found = target.call(anyeig.density_matrix, h, n_electrons=2.0, kt=kt, weights=[0.25, 0.25, 0.5])
    checks.close(found.occupations, [[2, 0.5], [0.5, 0], [2, 0.5]], 1e-12)


@pytest.mark.parametrize("kt", [0, 1e-3])
@pytest.mark.parametrize("count", [7, 49, 3001])
@pytest.mark.parametrize(("dtype", "of_weights"), [("f8", "f8"), ("f8", "f4"), ("f4", "f4")])
def test_rounded_weights_leave_an_insulator_its_gap(target, rng, count, dtype, of_weights, kt):
    levels = np.array([-2, -1, 1]) + np.array([-1, -1, 1]) * rng.uniform(0, 0.5, (count, 3))
    h, weights = (
        (levels[..., None] * np.eye(3)).astype(dtype),
        np.full(count, 1 / count, of_weights),
    )
    found = target.call(anyeig.density_matrix, h, n_electrons=4, kt=kt, weights=weights)
    assert (found.occupations == [2, 2, 0]).all()
    assert abs(found.fermi_level - (levels[:, 1].max() + levels[:, 2].min()) / 2) <= 1e-6 + 2 * kt
    full = target.call(anyeig.density_matrix, h, n_electrons=6, kt=kt, weights=weights)
    checks.close(full.occupations, 2 + 0 * levels)


def test_one_rounded_number_serves_as_every_weight(target):
    found = target.call(
        anyeig.density_matrix,
        np.stack([np.diag([-1.0, 1])] * 3),
        n_electrons=2,
        weights=np.float32(1 / 3),
    )
    assert found.fermi_level == 0


@pytest.mark.parametrize("dtype", ["complex128", "complex64"])
def test_the_dirac_points_of_graphene_are_half_full(target, dtype):
    h = graphene(12, dtype)
    for given in {"n_electrons": 2}, {"fermi_level": 0.0}:
        found = target.call(anyeig.density_matrix, h, weights=1 / 144, **given)
        is_dirac = np.abs(h[:, 0, 1]) < 1e-5
        assert is_dirac.sum() == 2
        checks.close(found.occupations, np.where(is_dirac[:, None], 1, [2, 0]), 1e-4)


@pytest.mark.parametrize("kt", [0, 1e-3])
def test_a_weight_of_zero_is_filled_and_fills_nothing(target, kt):
    h = np.array([[-1.0, 1], [-2, 2], [-0.1, 0.3]])[..., None] * np.eye(2)
    found = target.call(anyeig.density_matrix, h, n_electrons=2, kt=kt, weights=[0.5, 0.5, 0])
    checks.close(found.occupations, [[2, 0]] * 3, 1e-12)
    checks.close(found.fermi_level, 0, 1e-12, scale=1)


@pytest.mark.parametrize("kt", [0, 0.05])
def test_pools_in_a_padded_batch_are_independent(target, rng, kt):
    (h, s), weights, electrons = bands(rng), rng.uniform(size=(3, 4)), np.array([0.5, 1.0, 2.0])
    mask = np.arange(3) < np.array([[3], [2], [3], [1]])
    found = target.call(
        anyeig.density_matrix, h, s, n_electrons=electrons, kt=kt, weights=weights, mask=mask
    )
    checks.close(np.sum(weights * found.occupations.sum(axis=-1), axis=-1), electrons)
    assert not found.occupations[:, ~mask].any()
    alone = anyeig.density_matrix(h, s, n_electrons=1, kt=kt, weights=weights[1], mask=mask)
    for x, right in zip(found, alone, strict=True):
        checks.close(x[1], right, 1e-12, scale=1)


def test_what_cannot_be_filled(target, rng):
    h, options = np.stack([bands(rng)[0]] * 2), {"n_electrons": 2, "kt": 0.1}
    weights = np.array([COPIES / 7, [1, 1, -1, 0]])
    with pytest.raises(anyeig.LinAlgError, match=r"h\[1, 2\] needs a finite weight"):
        target.call(anyeig.density_matrix, h, weights=weights, **options)
    with pytest.raises(anyeig.LinAlgError, match="n_electrons from 0 to 6"):
        target.call(anyeig.density_matrix, h, weights=weights[0], n_electrons=6.1)
    with pytest.raises(ValueError, match=r"\(..., K, n, n\)"):
        target.call(anyeig.density_matrix, h[0, 0], weights=weights[0], **options)
    with pytest.raises(ValueError, match="do not broadcast"):
        target.call(anyeig.density_matrix, h, weights=np.ones(5), **options)
    spoilt = h.copy()
    spoilt[1, 3, 0, 0] = np.nan
    for x, own in (h, weights), (spoilt, weights[0]):
        for field in target.call(anyeig.density_matrix, x, weights=own, on_error="nan", **options):
            assert np.isfinite(field[0]).all()
            assert np.isnan(field[1]).all()


@pytest.mark.parametrize("kt", [0.1, 0])
def test_derivatives_in_every_input(target, rng, kt):
    autodiff.transforms(target)
    xp, points = target.xp, (*bands(rng, np.complex128), 2.9, float(kt), COPIES / 7)
    directions = (
        *families.hermitian(rng, (2, 4, 3), np.complex128) / 10,
        0.5,
        kt / 2,
        rng.normal(size=4) / 9,
    )

    def fields(xp, h, s, electrons, kt, weights):
        found = anyeig.density_matrix(h, s, n_electrons=electrons, kt=kt, weights=weights)
        return [xp.broadcast_to(xp.astype(x, h.dtype), h.shape) for x in found[:5]]

    def reference(t):
        return np.stack(
            fields(
                targets.load("numpy").xp,
                *(x + t * d for x, d in zip(points, directions, strict=True)),
            )
        )

    def curve(t):
        moved = (
            target.array(x) + t[0] * target.array(d)
            for x, d in zip(points, directions, strict=True)
        )
        return xp.stack(fields(xp, *moved))[None]

    exact = references.differences(lambda t: reference(t)[None], 2e-3)
    autodiff.check_curve(target, curve, exact, (1e-8, 1e-5))


def test_the_gradient_of_the_free_energy_is_the_weighted_density(target, rng):
    h, weights, kt = graphene(6), np.full(36, 1 / 36), 0.05

    def free_energy(h, weights):
        found = anyeig.density_matrix(h, n_electrons=2, kt=kt, weights=weights)
        return found.band_energy - kt * found.entropy

    by_h, by_weights = autodiff.gradients(target, free_energy, h, weights)
    checks.close(by_h, anyeig.density_matrix(h, fermi_level=0.0, kt=kt).density / 36, 1e-12)
    grand_potential = -2 * kt * np.logaddexp(0, -np.linalg.eigvalsh(h) / kt).sum(axis=-1)
    checks.close(by_weights, grand_potential, 1e-12)

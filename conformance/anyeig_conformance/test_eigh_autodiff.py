"""`eigh` and its fronts under the library's own autodiff."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import autodiff, checks, datasets, families, references, solver
from anyeig_conformance.families import C


@pytest.fixture(autouse=True)
def _needs_autodiff(target):
    autodiff.transforms(target)


def recompose(target, v, values):
    return (v * values[..., None, :]) @ target.xp.matrix_transpose(target.xp.conj(v))


def test_the_gradient_check_of_the_kit(target, dtype):
    solver.check_gradient(anyeig.eigh, target, dtype, [5])


def eighb(a, b, mask, **options):
    real = mask[:, None] & mask
    return anyeig.eighb(a * real, b * real, sort_out=False, aux=False, **options)


def with_metric(a, b, **options):
    return anyeig.eigh(a, anyeig.factorize(b, **options))


SOLVERS = {
    "chol": anyeig.eigh,
    "lowd": lambda *pair, mask: anyeig.eigh(*pair, mask=mask, scheme="lowd"),
    "standard": lambda a, b, mask: anyeig.eigh(a, mask=mask),
    "eighb": eighb,
    "metric": with_metric,
    "rcond": lambda *pair, mask: with_metric(*pair, mask=mask, rcond=1e-8),
}


@pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)
def test_two_orders_against_the_forward_pass(target, double, rng, solve):
    """With complex input this holds the derivatives to the phase rule."""
    pair = families.smooth_pencil(rng, (4,), double)
    directions = families.hermitian(rng, (2, 4), double) / 10
    xp, mask = target.xp, target.array([True, False, True, True])

    def curve(t):
        w, v = solve(*autodiff.moved(target, t, pair, directions), mask=mask)
        return xp.concat([xp.astype(w, v.dtype)[:, None, :], v], axis=1)

    exact = references.differences(lambda t: target.call(curve, np.array([t])), 1e-2)
    autodiff.check_curve(target, curve, exact, (1e-9, 1e-7))


def test_through_a_dropped_null_space(target, double, rng):
    a, x, x_dot = families.hermitian(rng, (5,), double), *families.normal(rng, (2, 5, 3), double)

    def curve(t):
        factor = target.array(x) + t * target.array(x_dot / 10)
        w, v = with_metric(
            target.array(a), factor @ target.xp.matrix_transpose(target.xp.conj(factor)), rcond=1e-8
        )
        return recompose(target, v[:, :3], target.xp.sin(w[:3]))[None]

    exact = references.differences(lambda t: target.call(curve, np.array([t])), 1e-2)
    autodiff.check_curve(target, curve, exact, [1e-9])


def test_rcond_where_b_has_ties(target):
    b = np.diag([1.0, 1, 1])

    def loss(a, b, **options):
        w, v = with_metric(a, b, **options)
        return autodiff.inner(target, C @ C, recompose(target, v, target.xp.sin(w)))

    found = autodiff.gradients(target, lambda a, b: loss(a, b, rcond=1e-8), C, b)
    for x, expected in zip(found, autodiff.gradients(target, loss, C, b), strict=True):
        checks.close(x, expected)


def test_gradients_reach_l_inv(target, double, rng):
    a, b = families.smooth_pencil(rng, (3,), double)
    l_inv, direction = np.linalg.inv(np.linalg.cholesky(b)), families.normal(rng, (3, 3), double)

    def curve(t):
        moved = target.array(l_inv) + t * target.array(np.tril(direction))
        return anyeig.eighb(target.array(a), l_inv=moved).eigenvectors[None]

    exact = references.differences(lambda t: target.call(curve, np.array([t])), 2e-3)
    autodiff.check_curve(target, curve, exact, (1e-9, 1e-7))


def test_eigvalsh_at_a_tie(target, scheme):
    def loss(a, b):
        return target.xp.sum(anyeig.eigvalsh(a, b, scheme=scheme) ** 2)

    a = np.diag([2.0, 2, 5])
    a_bar, b_bar = autodiff.gradients(target, loss, a, np.eye(3))
    checks.close(a_bar, 2 * a, checks.TIE_STEP)
    checks.close(b_bar, -2 * a @ a, checks.TIE_STEP)


@pytest.mark.sample
def test_an_unrelated_tie_does_no_harm(target):
    def loss(a):
        top = anyeig.eigh(a).eigenvectors[:, 2]
        return top @ target.array(C) @ top

    expected = np.zeros((3, 3))
    expected[:2, 2] = expected[2, :2] = C[:2, 2] / 3
    checks.close(
        autodiff.gradients(target, loss, np.diag([2.0, 2, 5]))[0], expected, checks.TIE_STEP
    )


def test_pack_passes_gradients_on(target, rng):
    def loss(*matrices):
        stack, mask = anyeig.pack(matrices)
        return target.xp.sum(anyeig.eigvalsh(stack, mask=mask) ** 2)

    matrices = [families.hermitian(rng, (n,)) for n in (2, 4)]
    for found, x in zip(autodiff.gradients(target, loss, *matrices), matrices, strict=True):
        checks.close(found, 2 * x)


@pytest.mark.parametrize("count", [2, 200])
def test_a_failed_matrix_spoils_only_its_own_gradient(target, rng, count):
    a = families.separated(rng, (count, 3))
    a[1, 0, 0] = np.nan

    def by_hand(a):
        w, v = anyeig.eigh(a, on_error="nan")
        return recompose(target, v, w)

    for identity in by_hand, lambda a: anyeig.powm(a, 1, on_error="nan"):
        (found,) = autodiff.gradients(
            target, lambda a, f=identity: autodiff.inner(target, C, f(a)), a
        )
        assert np.isnan(found[1]).all()
        checks.close(np.delete(found, 1, axis=0), np.tile(C, (count - 1, 1, 1)))


@pytest.mark.parametrize("name", ["CH4", "benzene", "SF6"])
def test_split_on_a_smeared_density_written_by_hand(target, scheme, rng, name):
    molecule = datasets.entries("chemistry/xtb.npz")[name]
    h, s, kt = molecule["h"], molecule["s"], 0.05
    level = references.density(h, s, molecule["n_electrons"], kt)[4]
    h_dot, s_dot = families.hermitian(rng, (2, len(h))) / len(h)

    def curve(t):
        moved = autodiff.moved(target, t, (h, s), (h_dot, s_dot))
        w, v = anyeig.eigh(*moved, scheme=scheme, broadening="split")
        return recompose(target, v, 1 - target.xp.tanh((w - level) / (2 * kt)))

    def reference(t):
        return references.density(h + t * h_dot, s + t * s_dot, kt=kt, level=level)[0][None]

    exact = references.differences(reference, 1e-3)
    autodiff.check_curve(target, curve, exact, [1e-3], name="split, Fermi smearing,")


@pytest.mark.parametrize("name", ["log", "invsqrt"])
def test_split_at_every_gap(target, rng, name):
    f = {"log": lambda xp, w: xp.log(w), "invsqrt": lambda xp, w: w**-0.5}[name]
    a = families.with_spectrum(rng, [[0.5, 1, 1 + gap, 3] for gap in families.GAPS])
    direction = families.hermitian(rng, a.shape[:-1])

    def curve(t):
        (moved,) = autodiff.moved(target, t, [a], [direction])
        w, v = anyeig.eigh(moved, broadening="split")
        return recompose(target, v, f(target.xp, w))

    exact = references.differences(
        lambda t: references.function(a + t * direction, lambda w: f(np, w)), 1e-3
    )
    autodiff.check_curve(target, curve, exact, [1e-3], name="split, gap sweep,")

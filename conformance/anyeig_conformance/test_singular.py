"""`rcond`, where b vanishes in some directions, and `Metric.rank`."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import autodiff, checks, datasets, families, references
from anyeig_conformance.families import adjoint


def solve(a, b, rcond=1e-5, mask=None, on_error="raise"):
    metric = anyeig.factorize(b, rcond=rcond, mask=mask)
    return (*anyeig.eigh(a, metric, on_error=on_error), metric.rank)


def structure(rng, massive, massless, dependent, dtype, turned):
    """Return a, b, and the finite eigenvalues, by static condensation."""
    wide, k = np.promote_types(dtype, float), massive
    a, b = families.separated(rng, (k + massless,), wide), families.metric(rng, (k,), wide)
    condensed = a[:k, :k] - a[:k, k:] @ np.linalg.solve(a[k:, k:], a[k:, :k])
    n = k + massless + dependent
    q = (
        np.linalg.qr(families.normal(rng, (n, n), wide))[0]
        if turned
        else rng.permutation(np.eye(n))
    )
    pencil = (adjoint(q) @ np.pad(x, (0, n - len(x))) @ q for x in (a, b))
    return *(families.hermitian_part(x).astype(dtype) for x in pencil), references.eigh(
        condensed, b
    )[0]


@pytest.mark.sample
def test_a_node_without_mass(run):
    w, v, rank = run(solve, np.array([[2.0, -1], [-1, 2]]), np.diag([1.0, 0]), rcond=1e-10)
    checks.close(w, [1.5, 0])
    checks.close(v, [[1, 0], [0.5, 1]])
    assert rank == 1


def test_volts_beside_teslas(run):
    w, _, rank = run(solve, np.diag([1e-10, 2e-26, 0]), np.diag([1e-10, 1e-26, 0]), rcond=1e-10)
    checks.close(w, [1, 2, 0])
    assert rank == 2


@pytest.mark.parametrize("turned", [True, False])
def test_a_padded_batch_of_mixed_ranks_and_units(target, dtype, rng, turned):
    kinds = (3, 3, 0), (4, 0, 2), (2, 2, 2), (6, 0, 0)
    a, b, exact = zip(*(structure(rng, *kind, dtype, turned) for kind in kinds), strict=True)
    units = 2.0 ** (np.array([0, -1, 1, 0.5, -0.25, 0]) * (6 if dtype.char in "fF" else 20))
    a, b = ((np.stack(x) * np.outer(units, units)).astype(dtype) for x in (a, b))
    padded = (np.pad(x, [(0, 0), (1, 0), (1, 0)], constant_values=np.nan) for x in (a, b))
    w, v, rank = target.call(solve, *padded, mask=np.arange(7) > 0)
    assert rank.tolist() == [3, 4, 2, 6]
    for i, k in enumerate(rank):
        z = v[i, 1:, :k]
        checks.close(w[i], np.pad(exact[i], (0, 7 - k)))
        checks.close(
            (a[i] @ z / units[:, None]).astype(dtype), b[i] @ z * w[i, :k] / units[:, None]
        )
        checks.close(adjoint(z) @ b[i] @ z, np.eye(k))
    checks.close(np.linalg.norm(v[..., -3:], axis=-2)[:3], np.ones((3, 3)))  # ghosts


@pytest.mark.parametrize("length", [1, 1e-7])
def test_a_beam_with_lumped_masses(target, length):
    element = np.array([[12, 6, -12, 6], [6, 4, -6, 2], [-12, -6, 12, -6], [6, 2, -6, 4.0]])
    a = sum(np.pad(element, (2 * i, 4 - 2 * i)) for i in range(3))[2:, 2:]
    condensed = a[::2, ::2] - a[::2, 1::2] @ np.linalg.solve(a[1::2, 1::2], a[1::2, ::2])
    units, b = np.tile([1, length], 3), np.diag(np.tile([1, 0], 3))
    w = target.call(solve, (a * np.outer(units, units)).astype("f4"), b.astype("f4"))[0]
    checks.close(w, np.pad(np.linalg.eigvalsh(condensed), (0, 3)))


@pytest.mark.parametrize(("dtype", "angle"), [("f4", 1e-5), ("f8", 1e-9), ("f8", 1e-14)])
def test_a_mass_that_moves_nearly_along_an_axis(target, rng, dtype, angle):
    a, moves = families.metric(rng, (4,)), np.array([[1, angle, 0, 0], [0, 0, 0.6, 0.8]])
    exact = 1 / np.linalg.eigvalsh(moves @ np.linalg.solve(a, moves.T))[::-1]
    w, v, _ = target.call(solve, a.astype(dtype), (moves.T @ moves).astype(dtype))
    checks.close(w, [*exact, 0, 0])
    checks.close(v[:, :2], np.linalg.solve(a, moves.T @ moves @ v[:, :2] * exact))


def test_a_channel_that_cancels_to_rounding_is_a_ghost(target, rng):
    x = rng.standard_normal((2, 4, 50)) * np.array([[1, 1, 1, 100], [1, 1, 1, 1]])[..., None]
    x[:, 0] = 2e-16 * x[:, 3]
    a, b = x @ adjoint(x)
    checks.close(target.call(solve, a, b)[0], [*references.eigh(a[1:, 1:], b[1:, 1:])[0], 0])


def test_a_wider_a_keeps_the_null_space_of_a_float32_b(target, rng):
    a, b, exact = structure(rng, 3, 2, 0, np.dtype("f8"), turned=True)
    checks.close(target.call(solve, a, b.astype("f4"), rcond=1e-10)[0], [*exact, 0, 0], 1e-5)


@pytest.mark.parametrize("constants", [(0.1, 0.1), (0.1, 0), (0, 0.1), (273.15, 273.15)])
def test_a_constant_channel_is_a_ghost(run, rng, constants):
    x = rng.standard_normal((2, 4, 300))
    exact = references.eigh(*(np.cov(channels[1:]) for channels in x))[0]
    x[:, 0] = np.array(constants)[:, None]
    w, v, _ = run(solve, np.cov(x[0]), np.cov(x[1]), rcond=1e-10)
    checks.close(w, [*exact, 0])
    assert v[0].tolist() == [0, 0, 0, 1]


def test_a_shared_null_space_beside_small_directions(target, rng):
    """Rounding turns the null space of b towards them, where a is large."""
    q, s = np.linalg.qr(rng.standard_normal((8, 6)))[0], np.logspace(0, -11, 6)
    a = families.metric(rng, (6,))
    w = target.call(solve, q @ a @ q.T, q * s @ q.T, rcond=0)[0]
    checks.close(w[:3], 1 / references.eigh(np.diag(s), a)[0][:2:-1], 1e-9)


@pytest.mark.parametrize(("dtype", "rcond", "limit"), [("f8", 1e-6, 1e-10), ("f4", 1e-5, 1e-3)])
def test_a_nearly_dependent_basis_is_truncated(target, dtype, rcond, limit):
    m = datasets.entries("chemistry/illcond.npz")["H10_r0.74"]
    w, v, rank = target.call(solve, m["h"].astype(dtype), m["s"].astype(dtype), rcond=rcond)
    s, u = np.linalg.eigh(m["s"])
    basis = (u / np.sqrt(s))[:, s > rcond * s[-1]]
    checks.close(v[:, :rank].T @ m["s"] @ v[:, :rank], np.eye(basis.shape[1]), limit)
    checks.close(w[:5], np.linalg.eigvalsh(basis.T @ m["h"] @ basis)[:5], limit / 100)


@pytest.mark.parametrize("turned", [True, False])
def test_a_constraint_is_an_error(run, dtype, rng, turned):
    q = np.linalg.qr(families.normal(rng, (3, 3), dtype))[0] if turned else np.eye(3, dtype=dtype)
    pencil = np.array([[[2, 0, 1], [0, 3, 1], [1, 1, 0]], np.diag([1, 1, 0])], dtype)
    pencil[0, :2, :2] *= 1 if turned else 1e9
    pencil = adjoint(q) @ pencil @ q
    run.fails("singular pencil", "^a.*null space", lambda *x, **o: solve(*x, **o)[:2], *pencil)


def test_a_row_without_mass_has_no_coupling_in_b(target):
    with pytest.raises(anyeig.LinAlgError, match="not positive definite"):
        target.call(solve, np.eye(2), np.array([[1, 0.1], [0.1, 0]]))


@pytest.mark.parametrize("rcond", [None, 1e-10])
def test_rank_counts_real_pairs(target, rcond):
    def rank(b, mask=None):
        return anyeig.factorize(b, mask=mask, rcond=rcond, on_error="nan").rank

    b, mask = np.stack([np.eye(3), -np.eye(3)]), np.arange(3) < np.arange(4)[:, None, None]
    assert target.call(rank, b[0]).tolist() == 3
    assert target.call(rank, b).tolist() == [3, 0]
    assert target.call(rank, b[:1], mask=mask).tolist() == [[0], [1], [2], [3]]
    assert target.call(rank, np.zeros((2, 0, 0))).tolist() == [0, 0]


@pytest.mark.parametrize("kt", [0, 0.1])
def test_no_ghost_gets_electrons(target, rng, kt):
    h, s, _ = structure(rng, 2, 1, 1, np.dtype("f8"), turned=True)
    h, metric = target.array(h), anyeig.factorize(target.array(s), rcond=1e-10)
    for options in {"n_electrons": 4}, {"fermi_level": 1e3}:
        found = target.call(anyeig.density_matrix, h, metric, kt=kt, **options)
        checks.close(found.occupations, [2, 2, 0, 0])
        checks.close(np.vdot(found.density, s), 4)
    with pytest.raises(anyeig.LinAlgError, match="from 0 to 4"):
        anyeig.density_matrix(h, metric, n_electrons=5, kt=kt)


def every_result(target, a, b):
    xp, metric = target.xp, anyeig.factorize(b, rcond=1e-5)
    w, v = anyeig.eigh(a, metric)
    density = anyeig.density_matrix(a, metric, n_electrons=3, kt=0.5).density
    return xp.concat(
        [xp.astype(w, v.dtype)[:, None], xp.matrix_transpose(v)[:, :2], density], axis=1
    )


@pytest.mark.parametrize("units", [[1, 1, 1, 1, 1], [1, 30, 1, 0.1, 1]], ids=["even", "uneven"])
@pytest.mark.parametrize("kind", ["turned", "axes", "truncated"])
def test_two_orders_against_the_forward_pass(target, double, rng, kind, units):
    """The pencil turns as it changes, so its rank stays. b has ties, kept and dropped."""
    a = np.pad(families.separated(rng, (4,), double), (0, 1))
    b = np.diag([1, 1, 1e-7, 1e-7, 1e-7] if kind == "truncated" else [1, 1, 0, 0, 0])
    q, q_dot = np.eye(5), families.normal(rng, (5, 5), double) / 10
    if kind == "axes":
        q_dot[:2, 2:] = q_dot[:, 4] = 0
    else:
        q = np.linalg.qr(families.normal(rng, (5, 5), double))[0]
    a_dot = np.pad(families.hermitian(rng, (4,), double), (0, 1)) / 10
    points, directions = (a, q * units), (a_dot, q_dot * units)

    def curve(t):
        a, q = autodiff.moved(target, t, points, directions)
        q_h = target.xp.matrix_transpose(target.xp.conj(q))
        return every_result(target, q_h @ a @ q, q_h @ target.array(b, double) @ q)

    autodiff.transforms(target)
    exact = references.differences(lambda t: target.call(curve, np.array([t])), 5e-3)
    autodiff.check_curve(target, curve, exact, (1e-8, 1e-6))


def test_an_eigenvalue_feels_mass_that_is_added_at_a_massless_node(target):
    a, b = np.array([[2.0, -1], [-1, 2]]), np.diag([1.0, 0])
    a_bar, b_bar = autodiff.gradients(target, lambda a, b: solve(a, b)[0][0], a, b)
    checks.close(a_bar, np.outer([1, 0.5], [1, 0.5]))
    checks.close(b_bar, -1.5 * a_bar)

"""`partial_eigh` on dense matrices and operators, for every method."""

import numpy as np
import pytest
import scipy.linalg

import anyeig
from anyeig import LinAlgError, Operator, partial_eigh
from anyeig_conformance.families import ring_laplacian, with_spectrum

BLOCK_METHODS = ("krylov", "chebyshev")
ITERATIVE = (*BLOCK_METHODS, "fpl")
METHODS = ("auto", *ITERATIVE)


def wanted(values, k, which):
    values = np.sort(values)
    if which == "magnitude":
        return np.sort(values[np.argsort(np.abs(values))[-k:]])
    return values[:k] if which == "smallest" else values[-k:]


def check(target, result, a, expected, b=None):
    """Hold a result to the default tolerance, with everything recomputed in double precision."""
    w, v, reported, converged = map(target.numpy, result[:4])
    assert v.dtype == a.dtype
    assert w.dtype == reported.dtype == a.real.dtype
    assert v.shape == (len(a), len(expected))
    assert converged
    assert np.all(np.diff(w) >= 0)
    eps = np.finfo(w.dtype).eps
    tol = 1e-10 if eps < 1e-10 else 1e-5
    a, v, w = a.astype(complex), v.astype(complex), w.astype(float)
    norm, lengths = np.linalg.norm(a, 2), np.linalg.norm(v, axis=0)
    bv = v if b is None else b @ v
    residuals = np.linalg.norm(a @ v - bv * w, axis=0)
    assert np.all(residuals <= (tol + 8 * eps) * norm * lengths)
    assert np.all(np.abs(reported - residuals) <= 32 * eps * norm * lengths)
    assert np.all(np.abs(w - expected) <= tol * norm * lengths**2)
    assert np.abs(v.conj().T @ bv - np.eye(len(w))).max() <= (1e-12 if eps < 1e-10 else 1e-5)


def solve_and_check(target, a, k, which="largest", **options):
    result = partial_eigh(target.array(a), k, which=which, **options)
    check(target, result, a, wanted(np.linalg.eigvalsh(a.astype(complex)), k, which))
    return result


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sample
def test_both_ends_in_every_dtype(target, dtype, rng, method):
    a = with_spectrum(rng, [-6, -4, *np.linspace(-2, 2, 66), 3, 5], dtype)
    for which in ("smallest", "largest"):
        solve_and_check(target, a, 2, which, method=method)


@pytest.mark.parametrize("method", ["auto", "krylov", "fpl"])
@pytest.mark.parametrize(
    "values",
    [
        [-9, -5, *np.linspace(-1, 1, 56), 4, 7],
        [-3.001, *np.linspace(-3, 0, 55), 2.9, 3, 8, 9],  # the slow end holds a wanted value
        -(0.7 ** np.arange(60)),
    ],
    ids=["both ends", "lagging end", "definite"],
)
def test_largest_in_magnitude(target, rng, method, values):
    if method == "fpl" and values[0] == -3.001:
        values = [-3.2, *values[1:]]
    solve_and_check(target, with_spectrum(rng, values), 3, "magnitude", method=method)


def test_auto_iterates_on_a_large_matrix(target, rng):
    quick = with_spectrum(rng, 1 / np.arange(1, 321) ** 2)
    assert solve_and_check(target, quick, 4).n_matvecs < 200
    # A flat spectrum needs restarts, and one that is flatter still a change to the filter.
    solve_and_check(target, with_spectrum(rng, np.linspace(0, 1, 320)), 4)
    d = np.linspace(0, 1, 5000)
    column = target.array(d[:, None])
    result = partial_eigh(Operator(lambda x: column * x, 5000, like=column), 2, tol=1e-7)
    np.testing.assert_allclose(target.numpy(result.eigenvalues), d[-2:], rtol=1e-9)


@pytest.mark.parametrize("spread", [0, 1e-11, 1e-9, 1e-7])
def test_more_copies_than_a_narrow_block_meets(target, rng, spread):
    values = [*np.linspace(0, 0.1, 113), 0.5, *(1 + spread * rng.random(6))]
    solve_and_check(target, with_spectrum(rng, values), 7, method="krylov")


def test_magnitudes_that_tie_exactly(target):
    a = np.diag([*np.linspace(0, 0.9, 60), *np.ones(80), 1.001]).astype(np.float32)
    solve_and_check(target, a, 5, "magnitude", method="krylov")


def test_noisy_products_are_not_taken_for_convergence(target, rng):
    a = with_spectrum(rng, 0.5 ** np.arange(60))

    def matmat(x):
        return target.array(a @ target.numpy(x) + 1e-7 * rng.standard_normal(x.shape))

    with pytest.raises(LinAlgError, match="did not converge"):
        partial_eigh(Operator(matmat, 60, like=target.array(a)), 1, method="krylov", max_matvecs=99)


@pytest.mark.parametrize("method", METHODS)
class TestFaults:
    """Inputs that other solvers get wrong."""

    def test_zero_is_not_skipped(self, target, method):
        solve_and_check(target, np.diag(np.arange(100.0)), 3, "smallest", method=method)

    def test_every_copy_is_found(self, target, rng, method):
        a = with_spectrum(rng, [*np.ones(8), *np.linspace(0, 0.9, 192)])
        solve_and_check(target, a, 8, method=method)
        solve_and_check(
            target, np.kron(np.eye(8), ring_laplacian(12)), 8, "smallest", method=method
        )

    def test_centring_matrix(self, target, method):
        for n in range(3, 121, 1 if target.name == "numpy" else 39):
            solve_and_check(target, np.eye(n) - 1 / n, 2, method=method)

    def test_degenerate_matrices(self, target, rng, method):
        for a in (np.zeros((30, 30)), np.eye(30), with_spectrum(rng, [3, 1, *np.zeros(28)])):
            for which in ("smallest", "largest"):
                solve_and_check(target, a, 5, which, method=method)

    def test_all_pairs_and_all_but_one(self, target, rng, method):
        a = with_spectrum(rng, [-2, -1, 0, 0, 1, 3])
        for k in (5, 6):
            solve_and_check(target, a, k, method=method)
        solve_and_check(target, np.array([[-2.0]]), 1, method=method)

    @pytest.mark.parametrize(("scale", "precision"), [(1e-30, "f"), (1e20, "f"), (1e-200, "d")])
    def test_scale(self, target, method, scale, precision):
        a = (scale * np.diag(np.arange(1.0, 61))).astype(precision)
        result = partial_eigh(target.array(a), 3, method=method)
        w, residuals = target.numpy(result.eigenvalues), target.numpy(result.residual_norms)
        np.testing.assert_allclose(w.astype(float) / scale, [58, 59, 60], rtol=1e-5)
        assert np.all(residuals.astype(float) / scale <= 60e-5)

    def test_complex_triple(self, target, rng, method):
        a = with_spectrum(rng, [*np.linspace(-1, 1, 37), 2, 2, 2], np.complex128)
        solve_and_check(target, a, 3, method=method)

    def test_too_few_steps(self, target, rng, method):
        a = target.array(with_spectrum(rng, np.linspace(0, 1, 150)))
        with pytest.raises(LinAlgError, match="did not converge") as caught:
            partial_eigh(a, 3, method=method, max_matvecs=80)
        reached = caught.value.result
        assert caught.value.cause == "no convergence"
        assert not reached.converged
        assert reached.n_matvecs <= 80
        v, w = target.numpy(reached.eigenvectors), target.numpy(reached.eigenvalues)
        residuals = np.linalg.norm(target.numpy(a) @ v - v * w, axis=0)
        np.testing.assert_allclose(target.numpy(reached.residual_norms), residuals, rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "k"),
    [([1, 0.5, -2], 1), ([1, -1], 1), ([2, 1, -0.5], 3), ([3, 3, 3, 1, 0], 3)],
)
def test_perturbed_leader_on_indefinite_matrices(target, rng, values, k):
    solve_and_check(target, with_spectrum(rng, values), k, method="fpl")


@pytest.mark.parametrize("which", ["largest", "smallest", "magnitude"])
def test_perturbed_leader_needs_no_linalg(rng, which):
    xp = pytest.importorskip("array_api_strict")
    values = [-4, -1, 0, 1, 2, 4.5]
    a = xp.asarray(with_spectrum(rng, values))
    with xp.ArrayAPIStrictFlags(enabled_extensions=(), data_dependent_shapes=False):
        w = partial_eigh(a, 3, which=which, method="fpl").eigenvalues
    np.testing.assert_allclose(np.asarray(w), wanted(values, 3, which), atol=1e-12)


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_repeated_value_wider_than_the_block(target, rng, method):
    a = with_spectrum(rng, [*np.zeros(50), *np.linspace(0.02, 1, 70)])
    assert solve_and_check(target, a, 4, "smallest", method=method).n_matvecs < 5000


@pytest.mark.parametrize("method", ["auto", "krylov"])
def test_generalised(target, dtype, rng, method):
    a = with_spectrum(rng, np.linspace(-1, 3, 70), dtype)
    b = with_spectrum(rng, np.linspace(1, 5, 70), dtype)
    values = scipy.linalg.eigvalsh(a.astype(complex), b.astype(complex))
    for which in ("smallest", "magnitude"):
        result = partial_eigh(target.array(a), 3, b=target.array(b), which=which, method=method)
        check(target, result, a, wanted(values, 3, which), b)


def test_generalised_at_extreme_scales(target, rng):
    a = with_spectrum(rng, 1e-20 * np.linspace(1, 3, 40), np.float32)
    b = with_spectrum(rng, 1e-30 * np.linspace(1, 2, 40), np.float32)
    result = partial_eigh(target.array(a), 2, b=anyeig.factorize(target.array(b)), method="krylov")
    check(target, result, a, scipy.linalg.eigvalsh(a.astype(float), b.astype(float))[-2:], b)


@pytest.mark.parametrize("method", METHODS)
def test_sum_of_a_matrix_and_operators(target, rng, method):
    dense = with_spectrum(rng, np.linspace(0, 1, 50), np.complex128)
    d, u = np.linspace(0, 1, 50)[:, None], rng.standard_normal((50, 2))
    like = target.array(d)
    scaling = Operator(lambda x, d: d * x, 50, like=like, params=(like,))
    low_rank = Operator(lambda x, u: u @ (u.T @ x), 50, like=like, params=(target.array(u),))
    result = partial_eigh([scaling, target.array(dense), low_rank], 2, method=method)
    a = dense + np.diag(d[:, 0]) + u @ u.T
    check(target, result, a, np.linalg.eigvalsh(a)[-2:])


@pytest.mark.parametrize("method", METHODS)
def test_counts_the_products(target, rng, method):
    a, widths = target.array(with_spectrum(rng, 0.8 ** np.arange(40))), []

    def matmat(x):
        widths.append(x.shape[1])
        return a @ x

    assert partial_eigh(Operator(matmat, 40, like=a), 2, method=method).n_matvecs == sum(widths)


@pytest.mark.parametrize("method", ["auto", "krylov"])
def test_batches_broadcast(target, rng, method):
    a = np.stack([with_spectrum(rng, np.linspace(0, top, 24)) for top in (1, 2)])[:, None]
    b = np.stack([with_spectrum(rng, np.linspace(1, top, 24)) for top in (2, 3, 4)])
    result = partial_eigh(target.array(a), 2, b=target.array(b), method=method)
    expected = [[scipy.linalg.eigvalsh(x[0], y)[-2:] for y in b] for x in a]
    np.testing.assert_allclose(target.numpy(result.eigenvalues), expected, atol=1e-12)
    assert result.eigenvectors.shape == (2, 3, 24, 2)
    assert target.numpy(result.converged).tolist() == [[True] * 3] * 2
    empty = partial_eigh(target.array(np.zeros((0, 5, 5))), 2, method=method)
    assert empty.eigenvectors.shape == (0, 5, 2)


@pytest.mark.parametrize("method", METHODS)
def test_one_failure_in_a_batch(target, method):
    a = np.stack([np.diag(np.arange(20.0))] * 2)
    a[1, 3, 3] = np.nan
    with pytest.raises(LinAlgError, match=r"a\[1\] is not finite") as caught:
        partial_eigh(target.array(a), 1, method=method)
    assert caught.value.index == (1,)
    result = partial_eigh(target.array(a), 1, method=method, on_error="nan")
    np.testing.assert_allclose(target.numpy(result.eigenvalues), [[19], [np.nan]])
    assert target.numpy(result.converged).tolist() == [True, False]


@pytest.mark.parametrize("method", ITERATIVE)
class TestWarmStart:
    def test_saves_products(self, target, rng, method):
        a = with_spectrum(rng, [*np.linspace(0, 0.95, 147), 0.98, 0.99, 1])
        cold = solve_and_check(target, a, 3, method=method)
        nearby = a + with_spectrum(rng, np.linspace(-1e-7, 1e-7, 150))
        warm = solve_and_check(target, nearby, 3, method=method, v0=cold.eigenvectors)
        assert warm.n_matvecs < cold.n_matvecs

    def test_wrong_eigenvectors_do_not_mislead(self, target, method):
        a = np.diag([*np.linspace(0, 0.7, 60), *np.ones(10)])
        for columns in (slice(50, 60), slice(59, 60), slice(40, 65)):
            solve_and_check(target, a, 10, method=method, v0=target.array(np.eye(70)[:, columns]))

    def test_zero_and_repeated_columns(self, target, method):
        a = np.diag(np.arange(30.0))
        for v0 in (np.zeros(30), np.ones((30, 2))):
            solve_and_check(target, a, 2, method=method, v0=target.array(v0))


def test_preconditioner_saves_products(target, rng):
    d = np.logspace(0, 3, 150)
    a = np.diag(d) + with_spectrum(rng, np.linspace(-0.1, 0.1, 150))
    inverse = target.array(1 / d[:, None])
    stored = target.array(a)  # an operator hides the diagonal, which would serve as well
    hidden = Operator(lambda x: stored @ x, 150, like=stored, block_size=4)
    plain = partial_eigh(hidden, 2, which="smallest", method="krylov")
    for given in (lambda x: inverse * x, target.array(np.diag(1 / d))):
        helped = solve_and_check(target, a, 2, "smallest", method="krylov", preconditioner=given)
        assert helped.n_matvecs < plain.n_matvecs / 4


@pytest.mark.parametrize("method", ["dense", "krylov"])
@pytest.mark.parametrize(("n", "precision"), [(12, "float32"), (200, "complex128")])
def test_nearest_to_a_sigma_that_is_an_eigenvalue(target, rng, method, n, precision):
    a = with_spectrum(rng, [*np.arange(n - 2.0), 5, 5], precision)
    check(target, partial_eigh(target.array(a), 5, sigma=5, method=method), a, [4, 5, 5, 5, 6])


def test_semidefinite_metric(target):
    a, b = np.array([[2.0, -1], [-1, 2]]), np.stack([np.diag([1.0, 0]), np.diag([1.0, 1])])
    w = partial_eigh(target.array(a), 1, b=target.array(b), which="smallest").eigenvalues
    np.testing.assert_allclose(target.numpy(w), [[1.5], [1]], rtol=1e-14)
    with pytest.raises(LinAlgError, match=r"b\[0\] is not positive definite"):
        partial_eigh(target.array(a), 1, b=target.array(b - 1e-3), which="smallest")


def test_diagonal_saves_products(target, rng):
    a = np.diag(np.sqrt(np.arange(300.0))) + with_spectrum(rng, np.linspace(-0.3, 0.3, 300))
    stored, diagonal = target.array(a), target.array(np.diag(a).copy())
    for given in stored, Operator(lambda x: stored @ x, 300, like=stored, diagonal=diagonal):
        result = partial_eigh(given, 3, which="smallest")
        check(target, result, a, np.linalg.eigvalsh(a)[:3])
        assert result.n_matvecs <= 70


@pytest.mark.parametrize("lowest", [-1, 1.5])
def test_a_state_that_the_diagonal_hides(target, lowest):
    a = np.diag([*np.arange(260.0), *np.full(20, 100)])
    a[260:, 260:] -= (100 - lowest) / 20  # a block of its own, whose diagonal is near 95
    stored, diagonal = target.array(a), target.array(np.diag(a).copy())
    operator = Operator(lambda x: stored @ x, 280, like=stored, diagonal=diagonal)
    for given in stored, operator:
        check(target, partial_eigh(given, 3, which="smallest"), a, np.linalg.eigvalsh(a)[:3])


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_rows_of_a_boundary_condition_do_not_mislead(target, precision):
    a = np.eye(300, dtype=precision)
    line = 2 * np.eye(17) - np.eye(17, k=1) - np.eye(17, k=-1)
    a[:289, :289] = np.kron(line, np.eye(17)) + np.kron(np.eye(17), line)
    stored, diagonal = target.array(a), target.array(np.diag(a).copy())
    for given in stored, Operator(lambda x: stored @ x, 300, like=stored, diagonal=diagonal):
        result = partial_eigh(given, 3, which="smallest", method="krylov")
        check(target, result, a, np.linalg.eigvalsh(a.astype(float))[:3])


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_small_eigenvalues_are_resolved_under_a_loose_tolerance(target, method):
    d = np.array([*np.linspace(1e-4, 5e-3, 40), *np.linspace(0.1, 1, 40)])
    result = partial_eigh(target.array(np.diag(d)), 2, which="smallest", method=method, tol=1e-2)
    np.testing.assert_allclose(target.numpy(result.eigenvalues), d[:2], rtol=0.1)


@pytest.mark.parametrize("method", ITERATIVE)
def test_repeatable_and_signed_like_eigh(target, rng, method):
    a = target.array(with_spectrum(rng, [*np.linspace(0, 1, 38), 2, 3], np.complex128))
    first, again, other = (partial_eigh(a, 2, method=method, seed=seed) for seed in (1, 1, 2))
    v = target.numpy(first.eigenvectors)
    np.testing.assert_array_equal(v, target.numpy(again.eigenvectors))
    assert not np.array_equal(v, target.numpy(other.eigenvectors))
    np.testing.assert_allclose(v, target.numpy(anyeig.eigh(a).eigenvectors)[:, -2:], atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_asymmetry(target, rng, method):
    graded = np.array([[1e4, 30, 2], [30, 1, 0.1], [2, 0.1, 1]])
    with pytest.raises(LinAlgError, match="not symmetric"):
        partial_eigh(target.array(np.tril(graded)), 1, method=method)
    a, x = with_spectrum(rng, 0.8 ** np.arange(30)), rng.standard_normal((30, 30))
    lopsided = target.array(a + x - x.T)
    with pytest.raises(LinAlgError, match="not symmetric"):
        partial_eigh(Operator(lambda x: lopsided @ x, 30, like=lopsided), 1, method=method)
    check(target, partial_eigh(lopsided, 1, method=method, symmetrize=True), a, [1])
    check(target, partial_eigh(target.array(a + 1e-8 * (x - x.T)), 1, method=method), a, [1])


@pytest.mark.parametrize("method", ["auto", "krylov"])
def test_indefinite_metric(target, rng, method):
    b = target.array(with_spectrum(rng, [-1e-3, *np.linspace(1e-3, 1, 59)]))
    with pytest.raises(LinAlgError, match="b is not positive definite"):
        partial_eigh(target.array(np.eye(60)), 1, b=b, method=method)


@pytest.mark.parametrize("method", METHODS)
def test_integers_and_lists(target, method):
    a = [[2, 1], [1, 2]]
    result = partial_eigh(target.array(a, np.int8), 1, method=method)
    np.testing.assert_allclose(target.numpy(result.eigenvalues), [3], rtol=1e-5)
    np.testing.assert_allclose(partial_eigh(a, 1, method=method).eigenvalues, [3])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 0}, ValueError, "k must be from 1 to n = 4"),
        ({"k": 5}, ValueError, "k must be from 1 to n = 4"),
        ({"k": 2.0}, TypeError, "k must be a whole number"),
        ({"which": "LM"}, ValueError, "which must be one of"),
        ({"method": "arpack"}, ValueError, "method must be one of"),
        ({"tol": 0}, ValueError, "tol must be"),
        ({"max_matvecs": 0}, ValueError, "max_matvecs must be"),
        ({"v0": [1, 2, 3]}, ValueError, "v0 must have shape"),
        ({"v0": [1, 2, 3, np.nan]}, ValueError, "v0 is not finite"),
        ({"b": [[1, 0], [0, 1]]}, ValueError, "b must be square"),
        ({"b": np.eye(4).tolist(), "method": "fpl"}, ValueError, "takes no b"),
        ({"sigma": np.nan}, ValueError, "sigma must be a finite real"),
        ({"sigma": 0, "which": "smallest"}, ValueError, "leave out which"),
        ({"sigma": 0, "method": "fpl"}, ValueError, "sigma takes no"),
        ({"solve": abs}, ValueError, "needs sigma"),
        ({"which": "magnitude", "method": "chebyshev"}, ValueError, "finds one end"),
    ],
)
def test_bad_options(target, options, error, message):
    with pytest.raises(error, match=message):
        partial_eigh(target.array(np.eye(4)), **{"k": 1, **options})


def test_bad_operators(target):
    like = target.array(np.eye(4))
    with pytest.raises(ValueError, match=r"matmat must return an array of shape \(4, 4\)"):
        partial_eigh(Operator(lambda x: x[:, 0], 4, like=like), 1)
    with pytest.raises(TypeError, match="is complex, but the matrix is real"):
        partial_eigh(Operator(lambda x: target.array(1j * np.eye(4)), 4, like=like), 1)
    with pytest.raises(TypeError, match=r"wrap it in anyeig\.Operator"):
        partial_eigh(lambda x: x, 1)
    with pytest.raises(ValueError, match=r"a\[1\] must be square"):
        partial_eigh([like, Operator(lambda x: x, 5, like=like)], 1)


@pytest.mark.parametrize(("dtype", "top"), [("float32", 1e4), ("float64", 1e9)])
@pytest.mark.parametrize("seed", range(3))
def test_copies_beside_a_dominant_value(target, dtype, top, seed):
    a = np.diag([*np.linspace(0.9, 1, 394), *[1.5] * 5, top]).astype(dtype)
    w = target.call(lambda a: partial_eigh(a, 6, seed=seed).eigenvalues, a)
    np.testing.assert_allclose(w, [*[1.5] * 5, top], rtol=1e-3)


def test_single_precision_values_near_rounding(target, rng):
    x = rng.standard_normal((1200, 300)) * [*[2.2] * 5, *[1] * 295] + 42
    a = (x.T @ x / len(x)).astype("float32")
    w = target.call(lambda a: partial_eigh(a, 6).eigenvalues, a)
    assert w.dtype == a.dtype
    np.testing.assert_allclose(w, np.linalg.eigvalsh(a.astype(float))[-6:], rtol=1e-3)

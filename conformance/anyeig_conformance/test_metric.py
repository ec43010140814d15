"""`factorize`, and a `b` that is singular or nearly so."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families, references


def factorized(function=anyeig.eigh, **how):
    def solve(a, b, on_error="raise", **options):
        return function(
            a, anyeig.factorize(b, on_error=on_error, **how, **options), on_error=on_error
        )

    return solve


@pytest.mark.parametrize("rcond", [None, 1e-4])
def test_a_metric_stands_for_b(run, dtype, scheme, rng, rcond):
    a, b = families.pencil(rng, [-2, -1, 1, 2, 3], dtype)
    w, v = run(factorized(scheme=scheme, rcond=rcond), a, b)
    checks.check_eigenpairs(a, w, v, b)
    checks.close(v, run(anyeig.eigh, a, b).eigenvectors)
    checks.close(run(factorized(anyeig.eigvalsh, scheme=scheme, rcond=rcond), a, b), w)


@pytest.mark.parametrize("rcond", [None, 1e-4])
def test_a_metric_brings_its_mask(run, dtype, scheme, rng, rcond):
    mask = np.array([1, 0, 1, 1, 0], bool)
    a, b = (families.pad(x, mask, np.nan) for x in families.pencil(rng, np.arange(5) - 2, dtype))
    checks.check_padded(a, mask, *run(factorized(scheme=scheme, rcond=rcond), a, b, mask=mask), b)


@pytest.mark.parametrize("count", [2, 200])
def test_one_metric_serves_many_solves(target, scheme, rng, count):
    b = families.metric(rng, (4,), "f4")
    metric = anyeig.factorize(target.array(b), scheme=scheme)
    for dtype in "f4", "f8", "c8":
        a = families.hermitian(rng, (count, 4), dtype)
        checks.check_eigenpairs(a, *target.call(anyeig.eigh, a, metric), b)
    mask = rng.random((count, 4)) < 0.7
    checks.check_padded(a, mask, *target.call(anyeig.eigh, a, metric, mask=mask), b)


@pytest.mark.parametrize("rcond", [None, 1e-10])
def test_factorize_checks_b_and_the_solve_checks_a(run, scheme, rcond):
    solve, good = factorized(scheme=scheme, rcond=rcond), np.eye(2)
    run.fails("not positive definite", "^b", solve, good, np.array([[1.0, 2], [2, 1]]))
    for cause, bad in ("not finite", good * np.nan), ("not Hermitian", np.tril(good + 1)):
        run.fails(cause, "^b", solve, good, bad)
        run.fails(cause, "^a", solve, bad, good)


@pytest.mark.parametrize("rcond", [-0.1, 1.0, np.nan])
def test_a_bad_rcond(target, rcond):
    with pytest.raises(ValueError, match="rcond"):
        anyeig.factorize(target.array(np.eye(2)), rcond=rcond)


def test_centred_channels(run, scheme, rng):
    for _ in range(8):  # rounding gives the last pivot either sign
        x = rng.standard_normal((6, 100))
        x -= x.mean(axis=0)
        b = x @ x.T
        run.fails("not positive definite", "rcond", anyeig.eigh, 2 * b, b, scheme=scheme)
        w, v = run(factorized(scheme=scheme, rcond=1e-10), 2 * b, b)
        checks.close(w, [2, 2, 2, 2, 2, 0])
        v = v / [1, 1, 1, 1, 1, np.linalg.norm(b, 2) ** 0.5]  # a ghost has unit length instead
        checks.close(v.T @ b @ v, np.diag([1, 1, 1, 1, 1, 0]))


@pytest.mark.parametrize("n", [3, 6, 20])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_no_rounding_makes_a_singular_gram_matrix_pass(target, dtype, rng, n):
    x = rng.standard_normal((2000, n, 100)).astype(dtype)
    x -= x.mean(axis=1, keepdims=True)
    b = x @ families.adjoint(x)
    assert np.isnan(target.call(anyeig.eigvalsh, 2 * b, b, on_error="nan")).all()


def test_rcond_solves_in_the_space_that_it_keeps(run, double, rng):
    a = families.hermitian(rng, (5,), double)
    b = families.with_spectrum(rng, [1e-9, 1e-7, 0.3, 0.6, 1], double)
    kept = np.linalg.eigh(b)[1][:, 2:]
    w, y = references.eigh(*(families.adjoint(kept) @ x @ kept for x in (a, b)))
    found = run(factorized(rcond=1e-6), a, b)
    checks.close(found.eigenvalues, [*w, 0, 0])
    checks.check_phase(found.eigenvectors)
    lowest = run(factorized(lambda a, b, **_: anyeig.projector(a, 1, b=b), rcond=1e-6), a, b)
    checks.close(lowest, references.recompose(kept @ y, np.array([1, 0, 0])))


@pytest.mark.parametrize("solve", [anyeig.eigh, factorized()], ids=["b", "metric"])
def test_hilbert(run, double, scheme, solve):
    a, b = families.second_difference(10).astype(double), families.hilbert(10).astype(double)
    w = run(solve, a, b, scheme=scheme).eigenvalues
    checks.close(w[0], 0.0734609405069942, 1e-11, name="Hilbert(10) lowest eigenvalue")


def test_hilbert_without_vectors_and_with_padding(run):
    a, b = (np.pad(x, (1, 1)) for x in (families.second_difference(10), families.hilbert(10)))
    w = run(anyeig.eigvalsh, a, b, mask=np.diag(b) > 0)
    checks.close(w[0], 0.0734609405069942, 1e-11, name="Hilbert(10) lowest eigenvalue")


def test_a_badly_scaled_b_is_not_singular(run, rng):
    a, b = families.pencil(rng, [1, 2, 3, 4])
    scales = np.outer(*[[1e-12, 1, 1e6, 1e-3]] * 2)
    checks.close(run(anyeig.eigvalsh, a * scales, b * scales), [1, 2, 3, 4])


@pytest.mark.parametrize("scheme", ["chol", "lowd", "stable"])
@pytest.mark.parametrize("count", [1, 5])
def test_every_pair_is_accurate_at_any_condition(target, dtype, rng, scheme, count):
    """Well and ill conditioned metrics share a batch, and each has a row of padding."""
    digits, limit = (6, 1e-4) if dtype.char in "fF" else (14, 1e-9)
    spectra = np.tile([np.logspace(0, -x, 8) for x in np.linspace(0, digits, 7)], (count, 1))
    a, b = (
        families.hermitian(rng, spectra.shape, dtype),
        families.with_spectrum(rng, spectra, dtype),
    )
    padded = (np.pad(x, [(0, 0), (1, 0), (1, 0)]) for x in (a, b))
    w, v = target.call(anyeig.eigh, *padded, mask=np.arange(9) > 0, scheme=scheme)
    a, b, w, v = map(checks.widen, (a, b, w[:, None, :8], v[:, 1:, :8]))
    size = np.linalg.norm(a, 2, axis=(-2, -1), keepdims=True) + np.abs(w)
    size = size * np.linalg.norm(v, axis=-2, keepdims=True)
    checks.within(f"backward error, {dtype}", np.abs(a @ v - b @ v * w) / size, limit)
    assert np.all(np.diff(w) >= 0)

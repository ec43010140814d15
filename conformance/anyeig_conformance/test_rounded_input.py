"""Matrices as computations leave them: a little asymmetric, or a little negative."""

import numpy as np
import pytest
import scipy.linalg

import anyeig
from anyeig_conformance import checks, families, references


def posterior_covariance():
    t = np.linspace(0, 1, 60, dtype=np.float32)
    k = np.exp(-((t - t[:, None]) ** 2) / np.float32(0.02))
    # NumPy inverts in double precision, and most libraries do not.
    return k - k @ scipy.linalg.inv(k + np.float32(1e-2) * np.eye(60, dtype=np.float32)) @ k


def with_asymmetry(rng, share, dtype):
    a, x = families.hermitian(rng, (12,), dtype), families.normal(rng, (12, 12), dtype)
    skew = x - families.adjoint(x)
    return (a + share / 2 * np.linalg.norm(a) / np.linalg.norm(skew) * skew).astype(dtype)


def test_the_posterior_of_a_gaussian_process(run):
    a = posterior_covariance()
    checks.check_eigenpairs(families.hermitian_part(a), *run(anyeig.eigh, a))


def test_only_single_precision_allows_percents_of_asymmetry(run, dtype, rng):
    a = with_asymmetry(rng, 0.04, dtype)
    if dtype.char in "fF":
        checks.check_eigenpairs(families.hermitian_part(a), *run(anyeig.eigh, a))
    else:
        run.fails("not Hermitian", "symmetrize=True", anyeig.eigh, a)
    for refused in with_asymmetry(rng, 0.06, dtype), families.normal(rng, (12, 12), dtype):
        run.fails("not Hermitian", "symmetrize=True", anyeig.eigh, refused)


def test_a_faint_triangle_is_no_rounding(run, dtype):
    a = (np.eye(12) + 0.01 * np.eye(12, k=1)).astype(dtype)
    run.fails("not Hermitian", "Fill both triangles", anyeig.eigh, a)


@pytest.mark.sample
@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize("below", [0.1 - 0.3 + 0.2, 0])
def test_a_matrix_that_cancels_is_judged_by_its_stack(target, count, below):
    a = np.tile([[0.0, 1], [1, 0]], (count, 1, 1))
    a[1] = [[0, 0.1 + 0.2 - 0.3], [below, 0]]
    checks.check_eigenpairs(families.hermitian_part(a), *target.call(anyeig.eigh, a))
    with pytest.raises(anyeig.LinAlgError, match="may have cancelled"):
        target.call(anyeig.eigh, a[1])
    a[2, 0, 1] = 0
    with pytest.raises(anyeig.LinAlgError, match=r"a\[2\] is not symmetric"):
        target.call(anyeig.eigh, a)


def check_root(run, a, limit):
    root = checks.widen(run(anyeig.sqrtm, a))
    checks.close(root @ root, a, limit)


def test_the_root_of_a_gram_matrix_that_was_rounded(run, rng):
    x = rng.standard_normal((5, 40), np.float32)
    gram = x.T @ x
    check_root(run, gram.astype(np.float64), 1e-6)
    check_root(run, gram.astype(np.float16).astype(np.float32), 2e-3)
    bfloat16 = ((gram.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    check_root(run, bfloat16, 1e-2)


def test_the_roots_of_softmax_covariances(target, rng):
    p = np.exp(8 * rng.standard_normal((300, 10), np.float32))
    p /= p.sum(axis=-1, keepdims=True)
    a = p[:, None] * np.eye(10, dtype=np.float32) - p[:, None] * p[..., None]
    root = checks.widen(target.call(anyeig.sqrtm, a))
    checks.close(root @ root, a, 2e-6, scale=1)


def test_a_softmax_covariance_with_classes_that_underflow(target):
    p = np.array([[1 - q, q, 1e-42, 1e-42] for q in np.linspace(1e-4, 2e-4, 20)], np.float32)
    a = p[:, None] * np.eye(4, dtype=np.float32) - p[:, None] * p[..., None]
    a[:, 2:, :2] = a[:, :2, 2:] = 0  # as where products are flushed to zero
    root = checks.widen(target.call(anyeig.sqrtm, a))
    checks.close(root @ root, a, 2e-6, scale=1)


def test_the_fidelity_of_nearly_orthogonal_states(run, double, rng):
    psi, other = np.linalg.qr(families.normal(rng, (8, 2), double))[0].T
    phi = 1e-4 * psi + np.sqrt(1 - 1e-8) * other
    rho, sigma = (np.outer(x, x.conj()) for x in (psi, phi))
    root = run(anyeig.sqrtm, rho)
    checks.close(np.trace(run(anyeig.sqrtm, root @ sigma @ root)).real, 1e-4, 1e-3)


def test_what_is_plainly_negative_has_no_root(run, dtype, rng):
    rotated = families.with_spectrum(rng, [1, -0.01], dtype)
    for a in np.diag([1, -0.01]), rotated, np.diag([1, -1e-4]):
        run.fails("not positive semidefinite", "nearest_psd", anyeig.sqrtm, a.astype(dtype))


@pytest.mark.parametrize("shape", [(32, 256), (200, 3, 12)])
def test_single_precision_is_inverted_in_double(target, rng, shape):
    x = rng.standard_normal(shape, np.float32)
    a = families.adjoint(x) @ x / shape[-2] + np.float32(1e-5) * np.eye(shape[-1], dtype=x.dtype)
    a = np.tril(a) + families.adjoint(np.tril(a, -1))  # the reference reads one triangle
    for function, f in (anyeig.invsqrtm, lambda w: w**-0.5), (anyeig.logm, np.log):
        found = target.call(function, a)
        assert found.dtype == np.float32
        checks.close(found, references.function(a, f), 1e-5, axis=(-2, -1))


@pytest.mark.parametrize("n", [3, 40])
def test_a_gram_matrix_that_lacks_one_rank_is_singular(target, dtype, rng, n):
    x = families.normal(rng, (100, 500, n), dtype)
    x -= x.mean(axis=-1, keepdims=True)
    found = target.call(anyeig.invsqrtm, families.adjoint(x) @ x, on_error="nan")
    assert np.isnan(found).all()

"""The CUDA kernel's arithmetic and the routes around it, on the CPU. See cuda_host.py."""

import importlib
import itertools
import shutil
import sys

import array_api_compat.numpy as xp
import numpy as np
import pytest
from cuda_host import HostBackend, run

import anyeig
import anyeig_backends.numpy
from anyeig._base.errors import Status
from anyeig._dense import solve as portable
from anyeig._dense.rule import EighRule
from anyeig_backends import cuda, table
from anyeig_backends.cuda import audit, gpu
from anyeig_backends.generic import GenericBackend
from anyeig_conformance import checks, effort, families, references

DTYPES = [np.dtype(name) for name in ("float32", "float64", "complex64", "complex128")]
# Each variant costs a compilation. These have every team size, with and without idle members.
WIDEST = DTYPES if effort.is_long() else DTYPES[1:3]  # for order 32, which is slow on a CPU
COMMON = [(n, dtype) for n in (3, 8) for dtype in DTYPES] + [(32, dtype) for dtype in WIDEST]
VARIANTS = [*COMMON, *zip((1, 2, 13, 17), DTYPES[::-1], strict=True)]
if effort.is_long():
    VARIANTS = [(n, dtype) for n in range(1, 33) for dtype in DTYPES]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture
def rng():
    return np.random.default_rng(90)


@pytest.fixture
def host(monkeypatch):
    """Send NumPy arrays down the GPU routes."""
    monkeypatch.setattr(anyeig_backends.numpy, "BACKEND", HostBackend())
    monkeypatch.delitem(table.SIGNATURES, np.ndarray)  # or a plan would recall NumPy's adapter
    return anyeig_backends.numpy.BACKEND.gpu


@pytest.fixture
def kernel(host):
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("needs Linux and a C++ compiler")
    pytest.importorskip("cuda.bindings")
    former = cuda.use_kernel()
    yield host
    cuda.use_kernel(former)
    assert host.launches, "the kernel did not run"


def assert_same_bits(first, second):
    for x, y in zip(first, second, strict=True):
        assert x.tobytes() == y.tobytes()


@pytest.mark.parametrize(("n", "dtype"), VARIANTS, ids=str)
def test_lapack_families(kernel, n, dtype):
    a = families.lapack_standard(n, dtype, families.STANDARD_TYPES + 1)  # a part-filled warp
    w, v = anyeig.eigh(a)
    checks.check_eigenpairs(a, w, v)
    checks.check_phase(v)
    assert np.array_equal(anyeig.eigvalsh(a), w)
    assert not kernel.chunks


@each_dtype
@pytest.mark.parametrize("scheme", ["chol", "lowd"])
def test_generalised_families(kernel, dtype, scheme):
    a, b = families.lapack_generalised(8, dtype)
    checks.check_eigenpairs(a, *anyeig.eigh(a, b, scheme=scheme), b)


@each_dtype
def test_padding(kernel, dtype, rng):
    a = families.lapack_standard(8, dtype)
    mask = rng.random(a.shape[:-1]) < 0.7
    w, v = anyeig.eigh(families.pad(a, mask, np.nan), mask=mask)
    checks.check_padded(families.pad(a, mask), mask, w, v)


@pytest.mark.parametrize(("n", "dtype"), VARIANTS, ids=str)
def test_b_and_a_mask_need_one_launch(kernel, n, dtype, rng):
    a, b = families.separated(rng, (7, n), dtype), families.metric(rng, (7, n), dtype)
    mask = rng.random((7, n)) < np.linspace(0, 1, 7)[:, None]
    kernel.seed = 12345
    w, v = anyeig.eigh(*(families.pad(x, mask, np.nan) for x in (a, b)), mask=mask, on_error="nan")
    assert (len(kernel.launches), kernel.chunks) == (1, [])
    checks.check_padded(families.pad(a, mask), mask, w, v, families.pad(b, mask))


@each_dtype
@pytest.mark.parametrize("scheme", [None, "chol", "lowd"])
def test_status_with_b_matches_the_portable_solve(kernel, dtype, scheme, rng):
    a, b = families.hermitian(rng, (8,), dtype), families.metric(rng, (8,), dtype)
    eps, largest, nudge = np.finfo(dtype).eps, np.finfo(dtype).max, np.eye(8, k=7)
    grades = np.outer(*[np.geomspace(1, eps, 8)] * 2)
    steep = (families.with_spectrum(rng, [x, *[1] * 7], dtype) for x in (-1, eps / 9, eps**0.7))
    lefts = [a, np.tril(a), np.where(nudge, np.nan, a), a * grades, a * (largest / 9), 0 * a]
    rights = [b, np.tril(b), np.where(nudge, np.inf, b), b * grades, b / 99, 0 * b, *steep]
    a, b = (np.array(x, dtype) for x in zip(*itertools.product(lefts, rights), strict=True))
    options = {"vectors": True, "tolerance": 1e-3, "triangular": scheme != "lowd"}
    with np.errstate(all="ignore"):
        basis = scheme and portable.SCHEMES[scheme](GenericBackend(xp), b, None, 1e-3)[0]
        expected = portable.solve(GenericBackend(xp), a, b, basis, None, **options)[2]
    w, v, status = kernel.accelerate(portable.solve, a, b, basis, None, after="nothing", **options)
    assert status.tolist() == expected.tolist()
    assert len(set(status)) >= (5 if scheme else 8)
    for x in w, v:
        assert np.isnan(x[status != Status.OK]).all()
        assert np.isfinite(x[status == Status.OK]).all()


def test_the_rule_judges_an_asymmetric_b_that_the_kernel_flags(kernel, rng):
    a, b = families.hermitian(rng, (3, 8), np.float32), families.metric(rng, (3, 8), np.float32)
    b[1] *= 1 + 0.01 * rng.standard_normal((8, 8), np.float32)
    checks.check_eigenpairs(a, *anyeig.eigh(a, b), families.hermitian_part(b))
    b[2] = np.tril(b[2])
    with pytest.raises(anyeig.LinAlgError, match=r"b\[2\] is not symmetric"):
        anyeig.eigh(a, b)


@pytest.mark.parametrize("dtype", WIDEST, ids=str)
def test_hard_matrices(kernel, dtype, rng):
    n, eps = 32, float(np.finfo(dtype).eps)
    grades = np.geomspace(1, eps**2, n)
    graded = families.hermitian(rng, (n,), dtype) * grades * grades[:, None]
    wilkinson = abs(np.arange(n) % 16 - 7.5)
    matrices = [
        *(graded, graded[::-1, ::-1], np.ones((n, n))),
        *(families.hilbert(n), families.ring_laplacian(n)),
        families.tridiagonal(wilkinson, np.where(np.arange(1, n) == 16, eps**0.5, 1)),
        families.tridiagonal(np.zeros(n), grades[1:]),
        families.tridiagonal(np.zeros(n), np.resize([1, eps**1.9, eps**1.5], n - 1)),
        families.pad(families.hermitian(rng, (n,), dtype), np.arange(n) % 5 == 0),
    ]
    a = families.hermitian_part(np.array(matrices)).astype(dtype)
    checks.check_eigenpairs(a, *anyeig.eigh(a))


@each_dtype
def test_any_scale_gives_the_same_digits(kernel, dtype, rng):
    limits = np.finfo(dtype)
    a = np.round(8 * families.hermitian(rng, (8,), dtype))  # exact even when subnormal
    exponents = np.linspace(limits.minexp - limits.nmant, limits.maxexp - 8, 15).astype(int)
    scales = np.ldexp(limits.dtype.type(1), exponents)[:, None]
    w, v = anyeig.eigh(a * scales[..., None])
    expected = anyeig.eigh(a)
    assert np.array_equal(w, expected.eigenvalues * scales)
    assert (v == expected.eigenvectors).all()


@each_dtype
def test_vectors_match_the_portable_solve(kernel, dtype, rng):
    # The vectors of the second matrix have entries that tie in modulus.
    a = np.array([families.separated(rng, (8,), dtype), families.second_difference(8)], dtype)
    w, v, _ = portable.solve(GenericBackend(xp), a, None, None, None, vectors=True, tolerance=None)
    actual = anyeig.eigh(a)
    checks.close(actual.eigenvalues, w)
    checks.close(actual.eigenvectors, v)


@each_dtype
@pytest.mark.parametrize("tolerance", [1e-3, None])
def test_status_matches_the_portable_solve(kernel, dtype, tolerance, rng):
    good, largest = families.hermitian(rng, (8,), dtype), np.finfo(dtype).max
    grades, nudge = np.geomspace(1, 1e-3, 8), np.eye(8, k=7)
    faulty = [np.where(nudge, x, good) for x in (np.nan, np.inf, -np.inf)]
    faulty += [np.tril(good), np.tril(good * grades * grades[:, None]), np.zeros((8, 8))]
    faulty += [np.full((8, 8), largest / 2), largest / 2 * (nudge - nudge.T)]
    faulty += [
        scale * (good + size * nudge) for size in 0.1 ** np.arange(9) for scale in (1e-9, 1e9)
    ]
    faulty += [good * grades * grades[:, None] + size * nudge for size in (1e-6, 1e-4)]
    if dtype.kind == "c":
        faulty += [good + 1j * np.eye(8), np.where(nudge, complex(0, np.nan), good)]
    a, options = np.array(faulty, dtype), {"vectors": True, "tolerance": tolerance}
    with np.errstate(all="ignore"):
        expected, _, status = portable.solve(GenericBackend(xp), a, None, None, None, **options)
    kernel.seed = 12345
    # The rule judges the asymmetry that the kernel flags, and refines graded matrices.
    w, v, actual, _ = kernel.backend.apply(EighRule(tolerance=tolerance), a, *[None] * 5)
    status = np.where(status == Status.ILL_CONDITIONED, Status.OK, status)
    assert actual.tolist() == status.tolist()
    assert {Status.OK, Status.OVERFLOW, Status.A_NOT_FINITE} <= set(status)
    failed = status != Status.OK
    assert np.isnan(w[failed]).all()
    assert np.isnan(v[failed]).all()
    checks.close(w[~failed], expected[~failed], axis=-1)


@pytest.mark.parametrize("n", [3, 8, 32])
def test_bits_depend_on_neither_neighbours_nor_thread_order(kernel, n):
    a = families.lapack_standard(n, DTYPES[2])[6:15]
    w, v = anyeig.eigh(a)
    kernel.seed = 12345
    spoiled = np.concatenate([np.full_like(a[:1], np.nan), a[::-1]])
    assert_same_bits((x[:0:-1] for x in anyeig.eigh(spoiled, on_error="nan")), (w, v))


def test_shapes_and_strides(kernel, rng):
    a = families.hermitian(rng, (2, 10, 3), np.complex128)[:, ::2].mT
    checks.check_eigenpairs(a, *anyeig.eigh(a))
    checks.check_eigenpairs(a[1, 2], *anyeig.eigh(a[1, 2]))
    a[1, 2, 0, 1] += 1
    with pytest.raises(anyeig.LinAlgError, match=r"a\[1, 2\] is not symmetric"):
        anyeig.eigh(a)


def test_lazily_conjugated_tensors(kernel, monkeypatch, rng):
    torch = pytest.importorskip("torch")
    routes = importlib.import_module("anyeig_backends.torch")._GPU
    monkeypatch.setattr(routes, "launch", lambda variant, job, like: run(variant, job))
    a = families.hermitian(rng, (5, 3), np.complex64)
    results = routes.eigh(torch.from_numpy(a).conj(), vectors=True)
    assert_same_bits((x.numpy() for x in results), anyeig.eigh(a.conj()))


def test_complex64_tensors_are_widened_for_an_old_cusolver(monkeypatch, rng):
    torch = pytest.importorskip("torch")
    routes = importlib.import_module("anyeig_backends.torch")._GPU
    monkeypatch.setattr("anyeig_backends.cuda.torch._WIDEN_COMPLEX64", True)
    a = families.hermitian(rng, (2, 3, 40), np.complex64)
    w, v = (x.numpy() for x in routes.eigh(torch.from_numpy(a), vectors=True))
    checks.check_eigenpairs(a, w, v)
    checks.close(w, np.linalg.eigvalsh(checks.widen(a)), checks.epsilon(w) / 2)


def test_explain_tells_the_route(kernel, rng):
    for n, enabled, route in (32, True, "cuda"), (33, True, "linalg"), (32, False, "linalg"):
        a, launches = families.hermitian(rng, (2, n)), len(kernel.launches)
        cuda.use_kernel(enabled)
        anyeig.eigh(a)
        assert anyeig.explain(a).route == route
        assert len(kernel.launches) - launches == (route == "cuda")


def test_the_kernel_is_off_by_default(host):
    assert "not switched on" in anyeig.explain(np.eye(3)).reason


@pytest.mark.parametrize(("entries", "lengths"), [(999, [5, 5, 2]), (64, [4] * 3), (9, [1] * 12)])
def test_the_library_gets_chunks(host, monkeypatch, rng, entries, lengths):
    monkeypatch.setattr(gpu, "_ENTRIES_PER_CALL", entries)
    a = families.hermitian(rng, (3, 4, 4))
    w, v = anyeig.eigh(a)
    assert host.chunks == [(length, 4, 4) for length in lengths]
    checks.check_eigenpairs(a, w, v)
    checks.close(anyeig.eigvalsh(a), w)


@each_dtype
def test_audit_finds_an_unfinished_cholesky_factor(dtype, rng):
    # LAPACK's potrf, which cuSOLVER's follows, also stops at a bad pivot and leaves finite numbers.
    lapack = pytest.importorskip("scipy.linalg.lapack")
    spectra = [[1, 2, 3, 4], [1e-4, 1, 1, 1], [-1e-3, 2, 3, 4], [-1, -2, 3, 4], [-1, -1, -1, -1]]
    b = np.concatenate([x * families.with_spectrum(rng, spectra, dtype) for x in (1e-12, 1, 1e12)])
    lower, info = zip(*(lapack.get_lapack_funcs("potrf", [x])(x, lower=1) for x in b), strict=True)
    with np.errstate(invalid="ignore"):
        failed = np.isnan(audit.cholesky_factor(xp, b, np.array(lower))).all(axis=(-2, -1))
    assert failed.tolist() == [i != 0 for i in info] == [False, False, True, True, True] * 3


@each_dtype
def test_audit_finds_an_unfinished_spectrum(dtype, rng):
    a = families.hermitian(rng, (3, 20), dtype)
    a[0] = 0
    w = np.linalg.eigvalsh(a)
    w[1] = np.sort(a[1].diagonal().real)
    assert np.isnan(audit.eigenvalues(xp, a, w)).all(axis=-1).tolist() == [False, True, False]


@pytest.mark.parametrize(("n", "dtype"), COMMON, ids=str)
def test_graded_matrices_need_one_launch(kernel, n, dtype, rng):
    a = families.graded(rng, n, dtype)
    expected = np.stack([references.definite_values(x) for x in a])
    checks.check_small_pairs(a, expected, *anyeig.eigh(a, on_error="nan"))
    checks.check_small_pairs(a, expected, anyeig.eigvalsh(a, on_error="nan"))
    w = anyeig.eigvalsh(a, mask=np.arange(n) > 0, on_error="nan")
    expected = np.stack([references.definite_values(x) for x in a[:, 1:, 1:]])
    checks.check_small_pairs(a[:, 1:, 1:], expected, w[:, :-1])
    assert len(kernel.launches) == 3


@each_dtype
@pytest.mark.parametrize("route", ["host", "kernel"])
def test_graded_matrices_with_b_and_padding(request, route, dtype, rng):
    request.getfixturevalue(route)
    a, b = families.graded(rng, 8, dtype, definite=False)[-2], families.metric(rng, (8,), dtype)
    expected = references.precise_values(a[:6, :6], b[:6, :6])
    # Around the kernel, only a call that may raise looks at the status.
    on_error = "raise" if route == "kernel" else "nan"
    w, v = anyeig.eigh(a, b, mask=np.arange(8) < 6, on_error=on_error)
    checks.check_small_pairs(a[:6, :6], expected, w[:6], v[:6, :6], b[:6, :6])

"""What the conformance suite does not ask of CuPy. on_cupy.py runs these on the stand-in."""

import cupy
import dask.array as da
import numpy as np
import pytest
from cupy_stand_in import tally
from cupyx.scipy import sparse
from cupyx.scipy.sparse.linalg import aslinearoperator
from scipy import linalg
from scipy import sparse as host_sparse
from test_dask import CALLS, definite, leaves

import anyeig
from anyeig_backends import cuda
from anyeig_backends.cupy import BACKEND
from anyeig_conformance import checks, families

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])


@pytest.fixture
def rng():
    return np.random.default_rng(17)


# The stand-in itself


def test_host_arrays_do_not_mix_with_the_devices():
    x, host = cupy.ones((2, 2)), np.ones((2, 2))
    for mix in np.add, cupy.matmul, lambda *xs: cupy.concatenate(xs), lambda x, _: np.asarray(x):
        with pytest.raises(TypeError):
            mix(x, host)


def test_hidden_launches_and_reads_are_counted():
    x = cupy.ones((3, 2, 2))
    with tally.counting() as seen:
        assert (x.mT[1:] @ x[1:]).any()
    assert seen == (["copy", "gemm", "any"], ["__bool__"])


# The adapter


@each_dtype
@pytest.mark.parametrize("power", [-0.9, -0.6, 0.6, 0.9])
def test_the_audits_pass_any_scale(dtype, power, rng):
    scale = float(np.finfo(dtype).max) ** power
    b = families.metric(rng, (3, 5), dtype)
    w, _ = BACKEND.eigh(cupy.asarray(b * scale), vectors=False)
    checks.close(w.get() / scale, np.linalg.eigvalsh(b))
    lower = BACKEND.cholesky(cupy.asarray(b * scale))
    checks.close(lower.get() / scale**0.5, np.linalg.cholesky(b))


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3, 3), (2, 0, 0)], ids=str)
def test_the_primitives_take_an_empty_batch(shape):
    a = cupy.empty(shape)
    w, v = BACKEND.eigh(a, vectors=True)
    assert (w.shape, v.shape) == (shape[:-1], shape)
    assert BACKEND.invert_upper(BACKEND.cholesky(a)).shape == shape


# Launches and reads


@pytest.fixture
def use_kernel():
    former = cuda.use_kernel(False)
    yield cuda.use_kernel
    cuda.use_kernel(former)


def pencil(rng, shape, dtype):
    return families.hermitian(rng, shape, dtype), families.metric(rng, shape, dtype)


def count(function, *arrays, **options):
    """Return the launches and the reads of a call, after comparing its results with NumPy's."""
    expected = function(*arrays, **options)
    arrays = [cupy.asarray(x) for x in arrays]
    options = {k: cupy.asarray(x) if type(x) is np.ndarray else x for k, x in options.items()}
    with tally.counting() as seen:
        found = function(*arrays, **options)
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x.get(), y, rtol=0, atol=1e4 * np.finfo(y.dtype).eps)
    return len(seen.launches), len(seen.reads)


@each_dtype
@pytest.mark.parametrize("shape", [(8,), (20, 8), (4, 5, 40)], ids=str)
@pytest.mark.parametrize(("operands", "most"), [(1, 40), (2, 80)])
def test_a_solve_makes_few_launches_and_one_read(use_kernel, dtype, shape, operands, most, rng):
    launches, reads = count(anyeig.eigh, *pencil(rng, shape, dtype)[:operands], on_error="nan")
    assert launches <= most
    assert reads == 1


@each_dtype
@pytest.mark.parametrize("kt", [0.0, 1e-4, 0.05, 1.0])
@pytest.mark.parametrize("target", [{"n_electrons": 6}, {"n_electrons": 5}, {"fermi_level": 0.1}])
def test_a_density_matrix_makes_few_launches(use_kernel, dtype, kt, target, rng):
    h, s = pencil(rng, (20, 8), dtype)
    launches, reads = count(anyeig.density_matrix, h, s, kt=kt, on_error="nan", **target)
    assert launches <= (210 if kt and "complex" in dtype else 200)  # conjugates are copies
    assert reads == 3


def test_only_a_doubtful_matrix_is_solved_again(use_kernel, monkeypatch, rng):
    a, b = pencil(rng, (4, 5, 8), "float64")
    a[1, 2] *= 1e-100
    sizes, solve = [], cupy.linalg.eigh
    monkeypatch.setattr(cupy.linalg, "eigh", lambda x: sizes.append(x.size // 64) or solve(x))
    w, v = anyeig.eigh(cupy.asarray(a), cupy.asarray(b))
    checks.check_eigenpairs(a, w.get(), v.get(), b)
    assert sizes == [20, 1]


@pytest.mark.parametrize("b_shape", [None, (8,), (20, 8)], ids=str)
@pytest.mark.parametrize("mask_shape", [None, (8,), (20, 8)], ids=str)
def test_the_kernel_is_one_launch_and_no_read(use_kernel, b_shape, mask_shape, rng):
    use_kernel()
    arrays = [families.hermitian(rng, (20, 8))]
    arrays += [families.metric(rng, b_shape)] if b_shape else []
    mask = mask_shape and rng.random(mask_shape) < 0.7
    assert count(anyeig.eigh, *arrays, mask=mask, on_error="nan") == (1, 0)


# Sparse matrices


def chain(n, dtype):
    """Return the stiffness and the mass of an uneven chain."""
    coupling = np.full(n - 1, -np.exp(0.3j) if np.dtype(dtype).kind == "c" else -1)
    a = host_sparse.diags([coupling, np.linspace(2, 3, n), coupling.conj()], [-1, 0, 1])
    b = host_sparse.diags([1 / 6, 2 / 3, 1 / 6], [-1, 0, 1], shape=(n, n))
    return a.astype(dtype).tocoo(), b.astype(dtype).tocoo()


def check_pairs(a, b, result, expected):
    w, v = result.eigenvalues.get(), result.eigenvectors.get()
    tolerance = 10 * float(np.finfo(w.dtype).eps) ** 0.5
    assert abs(np.sort(w) - np.sort(expected)).max() < tolerance
    assert abs(a @ v - (v if b is None else b @ v) * w).max() < tolerance


@pytest.mark.parametrize("layout", ["coo_matrix", "csr_matrix", "csc_matrix", "csr_array"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_sparse_layouts(layout, dtype):
    a, _ = chain(300, dtype)
    result = anyeig.partial_eigh(getattr(sparse, layout)(a), 3, which="largest")
    check_pairs(a, None, result, linalg.eigvalsh(a.toarray())[-3:])


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("sigma", [None, 2.0])
def test_sparse_pencils(dtype, sigma):
    a, b = chain(400, dtype)
    options = {"which": "smallest"} if sigma is None else {"sigma": sigma}
    result = anyeig.partial_eigh(sparse.csr_matrix(a), 4, b=sparse.csr_matrix(b), **options)
    w = linalg.eigvalsh(a.toarray(), b.toarray())
    check_pairs(a, b, result, w[np.argsort(abs(w - (sigma or 0)))[:4]])


def test_small_sparse_matrices_and_linear_operators():
    for n, convert in (8, lambda x: x), (300, aslinearoperator):
        a, _ = chain(n, "float64")
        result = anyeig.partial_eigh(convert(sparse.csr_matrix(a)), 2, which="largest")
        check_pairs(a, None, result, linalg.eigvalsh(a.toarray())[-2:])


def test_a_sparse_matrix_is_checked():
    with pytest.raises(anyeig.LinAlgError, match="not symmetric"):
        anyeig.partial_eigh(sparse.csr_matrix(host_sparse.tril(chain(300, "float64")[0])), 2)


def test_sparse_rows_of_a_stream(rng):
    x = rng.random((300, 700)) * (rng.random((300, 700)) < 0.01)
    rows = sparse.csr_matrix(host_sparse.csr_matrix(x))
    ours, reference = (anyeig.online.StreamingPCA(2).partial_fit(y).transform(y) for y in (rows, x))
    np.testing.assert_allclose(ours.get(), reference, atol=1e-10)


# Dask with CuPy's chunks


def chunked(x):
    return da.from_array(cupy.asarray(x), chunks=3, asarray=False, name=False)


@pytest.mark.parametrize("name", CALLS)
def test_dask_keeps_its_chunks_on_the_device(name):
    mask, k = np.arange(4) != np.arange(5)[:, None], np.array([1, 2, 3, 2, 1])
    operands = definite(3, 5, 4), definite(3, 1, 4, seed=1), mask, k
    found, expected = CALLS[name](*map(chunked, operands)), CALLS[name](*operands)
    for lazy, right in zip(leaves(found), leaves(expected), strict=True):
        if right is not None:
            assert type(lazy._meta) is cupy.ndarray
            found = lazy.compute(scheduler="sync").get()
            np.testing.assert_allclose(found, right, rtol=1e-11, atol=1e-11)


def test_dask_explains_and_places_a_failure():
    a = definite(5, 4)
    a[4, 0, 0] = np.nan
    assert "cuSOLVER" in anyeig.explain(chunked(a)).reason
    with pytest.raises(anyeig.LinAlgError, match=r"a\[4\] is not finite"):
        anyeig.eigvalsh(chunked(a)).compute(scheduler="sync")


def test_a_few_pairs_of_a_dask_matrix():
    a = chain(300, "float64")[0].toarray()
    lazy = da.from_array(cupy.asarray(a), chunks=150, asarray=False, name=False)
    check_pairs(a, None, anyeig.partial_eigh(lazy, 2, which="largest"), linalg.eigvalsh(a)[-2:])

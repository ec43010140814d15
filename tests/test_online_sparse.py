"""StreamingPCA gives sparse rows the results of dense ones, in a fraction of their memory."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from anyeig import LinAlgError
from anyeig.online import StreamingPCA

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

# The scatter matrix; a sketch from the side of the rows; and one from the side of the columns.
SHAPES = {"exact": (1600, 90), "wide": (300, 600), "tall": (1140, 560)}
shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def mostly_zero(shape, dtype=np.float64, density=0.02):
    rng = np.random.default_rng(0)
    x = rng.random(shape) + (1j * rng.random(shape) if np.dtype(dtype).kind == "c" else 0)
    return (1000 * x * (rng.random(shape) < density) / np.arange(1, shape[1] + 1)).astype(dtype)


def fit(batches, **options):
    pca = StreamingPCA(3, **options)
    for batch in batches:
        pca.partial_fit(batch)
    return pca


def assert_same(x, sparse=scipy.sparse.csr_array, dense=np.asarray, tol=1e-10, **options):
    halves = np.split(x, 2)
    ours, reference = fit(map(sparse, halves), **options), fit(map(dense, halves), **options)
    assert ours.components_.dtype == reference.components_.dtype
    np.testing.assert_allclose(ours.components_, reference.components_, atol=tol)
    for name in "mean_", "explained_variance_", "explained_variance_ratio_":
        np.testing.assert_allclose(getattr(ours, name), getattr(reference, name), rtol=tol)
    expected = np.asarray(ours.transform(dense(x)))
    errors = np.abs(np.asarray(ours.transform(sparse(x))) - expected)
    assert np.all(errors <= tol * np.abs(expected).max(axis=0))


@shapes
@pytest.mark.parametrize(
    ("dtype", "density", "half_life"),
    [(float, 0.02, None), (complex, 0.02, 200), (complex, 0.2, None)],
)
def test_sparse_rows_equal_dense_ones(shape, dtype, density, half_life):
    assert_same(mostly_zero(shape, dtype, density), half_life=half_life)


@pytest.mark.parametrize("layout", ["coo_matrix", "csc_array", "lil_array", "dok_matrix"])
@pytest.mark.parametrize("dtype", [bool, np.int16, np.float32])
def test_any_format_and_dtype(layout, dtype):
    x = mostly_zero(SHAPES["exact"], dtype)
    assert_same(x, getattr(scipy.sparse, layout), tol=1e-6 if dtype is np.float32 else 1e-10)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [("exact", "coo", complex), ("wide", "csr", complex), ("tall", "csc", float)],
)
def test_sparse_tensors(shape, layout, dtype):
    torch = pytest.importorskip("torch")
    x = mostly_zero(SHAPES[shape], dtype)
    x[:, 7] += 1e4
    convert = getattr(torch.Tensor, f"to_sparse_{layout}")
    assert_same(x, lambda x: convert(torch.tensor(x)), torch.tensor, half_life=500)


def test_only_transform_records_a_derivative():
    torch = pytest.importorskip("torch")
    x = torch.tensor(mostly_zero(SHAPES["exact"]), requires_grad=True)
    pca = fit([x.to_sparse()])
    assert not pca.components_.requires_grad
    pca.transform(x.to_sparse()).sum().backward()
    torch.testing.assert_close(x.grad, (x != 0) * pca.components_.sum(0))


@shapes
def test_a_column_far_from_the_origin(shape):
    x = mostly_zero(shape)
    x[:, 0] += 1e9
    assert_same(x, tol=1e-7)  # the mean itself is rounded by 1e-7, beside a spread of 80


@shapes
def test_a_column_in_other_units(shape):
    x = mostly_zero(shape)
    x[:, 5] *= 1e9
    assert_same(x, tol=1e-6)


@pytest.mark.parametrize("rank", [0, 1])
@shapes
def test_fewer_directions_than_components(shape, rank):
    x = mostly_zero(shape) * (np.arange(shape[1]) < rank)
    pca = fit([scipy.sparse.csr_array(x)])
    expected = [x[:, 0].var(ddof=1), 0, 0]
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-12, atol=1e-20)
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(3), atol=1e-12)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.csr_array])
def test_a_constant_column_of_a_long_batch_is_not_whitened(form):
    x = mostly_zero((200_000, 3))
    x[:, 1] = 1234.1
    pca = fit([form(x)])
    assert pca.mean_[1] == pytest.approx(1234.1, rel=2e-14)
    np.testing.assert_allclose(pca.transform(x, whiten=True).std(axis=0, ddof=1), [1, 1, 0])
    assert not pca.transform(x, whiten=True)[:, 2].any()


def test_short_batches_of_both_kinds_wait_together():
    batches = np.split(mostly_zero((500, 600)), [1, 1, 40, 60, 250, 270, 480])
    expected = fit(batches).components_
    for parity in 0, 1:
        pca = StreamingPCA(3)
        for i, batch in enumerate(batches):
            pca.partial_fit(scipy.sparse.csr_array(batch) if i % 2 == parity else batch)
            pca = pickle.loads(pickle.dumps(pca))
        np.testing.assert_allclose(pca.components_, expected, atol=1e-10)


def test_repeated_entries_add_up_and_the_input_is_left_alone():
    data, columns = np.array([1.0, 2, 3, 4]), np.array([2, 0, 2, 1], np.int32)
    x = scipy.sparse.csr_array((data, columns, [0, 3, 3, 4]), shape=(3, 30_000))
    dense = x.toarray()
    pca = StreamingPCA(1).partial_fit(x)
    assert (x.data.tolist(), x.indices.tolist()) == ([1, 2, 3, 4], [2, 0, 2, 1])
    x.data[:], x.indices[:] = 0, 0
    expected = StreamingPCA(1).partial_fit(dense).explained_variance_ratio_
    np.testing.assert_allclose(pca.explained_variance_ratio_, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ([1, np.nan, 0], LinAlgError, "not finite"),
        ([1.0, 2.0], ValueError, r"shape \(rows, 3\); got \(1, 2\)"),
        ([1j, 0, 0], TypeError, "is complex"),
    ],
)
def test_bad_sparse_rows_are_refused(row, error, message):
    pca = fit([np.eye(3)])
    for method in pca.partial_fit, pca.transform:
        with pytest.raises(error, match=message):
            method(scipy.sparse.csr_array([row]))
    assert pca.n_samples_seen_ == 3


def test_lazy_rows_are_refused():
    with pytest.raises(TypeError, match=r"lazy.*merge"):
        fit([pytest.importorskip("dask.array").ones((9, 4))])


@pytest.mark.parametrize("shape", [(100_000, 400), (2000, 20_000)])
def test_the_batch_is_never_dense(shape):
    rng = np.random.default_rng(0)
    rows, columns = (rng.integers(size, size=50_000) for size in shape)
    x = scipy.sparse.csr_array((1 / (1 + columns), (rows, columns)), shape=shape)
    tracemalloc.start()
    try:
        fit([x]).transform(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * np.prod(shape) / 8

"""The iterative solvers on JAX's immutable arrays, and on Dask's chunks and workers."""

import pickle

import numpy as np
import pytest
from jax_precision import enable_x64

from anyeig import LinAlgError, Operator, eigh, partial_eigh
from anyeig.online import ExponentialWeights, PerturbedLeader, StreamingPCA
from anyeig_conformance import effort
from anyeig_conformance.families import with_spectrum


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    with enable_x64():
        yield jax


@pytest.fixture
def da():
    return pytest.importorskip("dask.array")


long_run = pytest.mark.skipif(not effort.is_long(), reason="JAX compiles for each shape")
QUICK = with_spectrum(np.random.default_rng(0), [*np.linspace(0, 1e-3, 88), 1, 2])


@pytest.mark.parametrize("method", ["krylov", "chebyshev", "fpl"])
def test_jax_equals_numpy(jax, method):
    found = partial_eigh(jax.numpy.asarray(QUICK), 2, method=method)
    assert isinstance(found.eigenvectors, jax.Array)
    np.testing.assert_allclose(found.eigenvalues, [1, 2], atol=1e-12)
    np.testing.assert_allclose(found.eigenvectors, partial_eigh(QUICK, 2).eigenvectors, atol=1e-9)


def chain(jax, n):
    """Return the Laplacian of a path as a BCOO with repeats and padding, and its values."""
    i = np.arange(n)
    rows, columns = np.r_[i, i, i[1:], i[:-1], n, n], np.r_[i, i, i[:-1], i[1:], n, 0]
    values = np.r_[np.ones(2 * n), -np.ones(2 * n - 2), 7, np.nan]
    arrays = jax.numpy.asarray(values), jax.numpy.asarray(np.c_[rows, columns])
    a = pytest.importorskip("jax.experimental.sparse").BCOO(arrays, shape=(n, n))
    return a, 2 - 2 * np.cos(np.pi * (i + 1) / (n + 1))


def test_bcoo(jax):
    a, values = chain(jax, 300)
    for options, wanted in (
        ({"method": "dense"}, values[-2:]),
        ({"which": "smallest"}, values[:2]),
        ({"sigma": values[100:102].mean()}, values[100:102]),
    ):
        w, v, *_ = partial_eigh(a, 2, **options)
        assert isinstance(v, jax.Array)
        np.testing.assert_allclose(w, wanted, atol=1e-12)
        np.testing.assert_allclose(np.asarray(a.todense()) @ np.asarray(v), v * w, atol=1e-9)
    with pytest.raises(ValueError, match="two axes, both sparse"):
        partial_eigh(type(a)((a.data[None], a.indices[None]), shape=(1, 300, 300)), 2)
    with pytest.raises(TypeError, match="todense"):
        eigh(a)


@long_run
def test_bcoo_gradients(jax):
    a, _ = chain(jax, 300)

    def loss(values, method):
        given = type(a)((values, a.indices), shape=a.shape)
        w, v, *_ = partial_eigh(given, 1, which="smallest", method=method)
        return w.sum() + v[:100].sum()

    found, expected = (jax.grad(loss)(a.data, method) for method in ("auto", "dense"))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8)


@long_run
def test_jax_gradients(jax):
    a, c = jax.numpy.asarray(QUICK), np.cos(np.arange(180.0)).reshape(90, 2)

    def of_a_matrix(a, method):
        w, v, *_ = partial_eigh(a, 2, method=method)
        return w.sum() + (c * v).sum()

    def of_an_operator(a, method):
        operator = Operator(lambda x, a: a @ x, 90, like=a, params=(a,))
        return partial_eigh(operator, 2, method=method).eigenvalues.sum()

    for loss in (of_a_matrix, of_an_operator):
        found, expected = (jax.grad(loss)(a, method) for method in ("fpl", "dense"))
        np.testing.assert_allclose(found + found.T, expected + expected.T, atol=1e-8)


def test_jit_takes_the_dense_route(jax):
    w = jax.jit(lambda a: partial_eigh(a, 2).eigenvalues)(QUICK)
    np.testing.assert_allclose(w, [1, 2], atol=1e-12)
    with pytest.raises(TypeError, match="must read values"):
        jax.jit(lambda a: partial_eigh(a, 2, method="krylov").eigenvalues)(QUICK)


@long_run
@pytest.mark.parametrize("kind", [PerturbedLeader, ExponentialWeights])
def test_learners_on_jax(jax, kind):
    ours, reference = kind(90, 5, like=jax.numpy.zeros(1), scale=2), kind(90, 5, scale=2)
    for _ in range(2):
        gain = ours.update(jax.numpy.asarray(QUICK))
        assert gain == pytest.approx(reference.update(QUICK), abs=1e-7)
        ours = pickle.loads(pickle.dumps(ours))
    assert isinstance(ours.predict(), jax.Array)
    np.testing.assert_allclose(ours.predict(), reference.predict(), atol=1e-6)


def test_dask_matrix_is_only_multiplied(da):
    loads = []

    def chunk(block_info):
        loads.append(None)
        rows, columns = (np.arange(*span) for span in block_info[None]["array-location"])
        return 0.5 ** np.abs(rows[:, None] - columns) / np.outer(1 + rows, 1 + columns)

    a = da.map_blocks(chunk, chunks=((500, 300),) * 2, meta=np.zeros((0, 0)))
    w, v, *_ = partial_eigh(a, 3)
    assert len(loads) < 4 * 20
    dense = a.compute()
    np.testing.assert_allclose(w, np.linalg.eigvalsh(dense)[-3:], atol=1e-12)
    np.testing.assert_allclose(dense @ v, v * w, atol=2e-10)


def test_dask_input_is_checked(da):
    a = da.from_array(np.diag(np.arange(300)), chunks=200)
    np.testing.assert_allclose(partial_eigh([a, np.eye(300)], 1, method="dense").eigenvalues, 300)
    with pytest.raises(LinAlgError, match="not symmetric"):
        partial_eigh(da.tril(da.ones_like(a)), 1)
    with pytest.raises(ValueError, match="unbatched"):
        partial_eigh(a[None], 1)


def test_shards_merge_across_dask_workers(da):
    distributed = pytest.importorskip("distributed")
    x = np.random.default_rng(0).standard_normal((900, 30)) / np.arange(1, 31) + 5
    scheduler = {"dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": scheduler}
    with distributed.Client(n_workers=2, threads_per_worker=1, **options) as client:
        shards = [
            client.submit(StreamingPCA(3).partial_fit, rows, workers=[worker])
            for rows, worker in zip(np.split(x, [200]), client.nthreads(), strict=True)
        ]
        merged = client.submit(lambda a, b: StreamingPCA(3).merge(a).merge(b), *shards).result()
    assert merged.n_samples_seen_ == 900
    expected = StreamingPCA(3).partial_fit(x).components_
    np.testing.assert_allclose(merged.components_, expected, atol=1e-10)

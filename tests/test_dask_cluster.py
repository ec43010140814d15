"""Dask arrays on worker processes with a memory limit."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import effort

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

WORKERS, MEMORY_LIMIT = 2, 512 * 2**20


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            processes=True,
            memory_limit=MEMORY_LIMIT,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("limits", [0.25, 4] if effort.is_long() else [0.25])
def test_a_batch_of_so_many_memory_limits_of_a_worker(client, limits):
    pytest.importorskip("numba")
    n, count, chunk = 8, int(limits * MEMORY_LIMIT) // 512, 2**15
    x = np.random.default_rng(0).normal(size=(n, n))
    matrix = x + x.T
    scales = da.linspace(1, 2, count, chunks=chunk)[:, None]
    a = scales[..., None] * matrix
    assert a.nbytes >= limits * MEMORY_LIMIT
    assert anyeig.explain(a).route == "kernel"

    workers = set(client.nthreads())
    w = anyeig.eigvalsh(a)
    assert abs(w - scales * np.linalg.eigvalsh(matrix)).max().compute() < 1e-13
    assert set(client.nthreads()) == workers  # none was killed and replaced


def test_a_metric_and_a_users_function_reach_the_workers(client):
    x = np.random.default_rng(0).normal(size=(6, 3, 3))
    a, b = x + x.swapaxes(1, 2), np.eye(3) + 0.1
    lazy = da.from_array(a, (2, 2, 2))
    w = anyeig.eigvalsh(lazy, anyeig.factorize(da.from_array(b)))
    np.testing.assert_allclose(w.compute(), anyeig.eigvalsh(a, b), atol=1e-13)
    squares = anyeig.matrix_function(lazy, lambda w: w * w)
    np.testing.assert_allclose(squares.compute(), a @ a, atol=1e-12)


def test_an_error_crosses_from_a_worker(client):
    a = np.tile(np.eye(3), (6, 1, 1))
    a[5, 0, 0] = -1
    with pytest.raises(anyeig.LinAlgError, match=r"a\[5\] is not positive") as caught:
        anyeig.sqrtm(da.from_array(a, (2, 3, 3))).compute()
    assert (caught.value.index, caught.value.cause) == ((5,), "not positive semidefinite")

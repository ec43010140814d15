"""The online learners with particular libraries: sparse formats, NumPy layouts, autograd, peers."""

import pickle

import numpy as np
import pytest

from anyeig import LinAlgError
from anyeig.online import ExponentialWeights, PerturbedLeader, StreamingPCA

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
learners = pytest.mark.parametrize("kind", [PerturbedLeader, ExponentialWeights])


@pytest.fixture(
    params=[
        "csr_array",
        "coo_matrix",
        "lil_array",
        "to_sparse_coo",
        "to_sparse_csr",
        "to_sparse_csc",
    ]
)
def library(request):
    """Return functions that turn a NumPy matrix into a dense and into a sparse one."""
    if request.param.startswith("to_"):
        torch = pytest.importorskip("torch")
        return torch.tensor, lambda a: getattr(torch.tensor(a), request.param)()
    return np.array, getattr(pytest.importorskip("scipy.sparse"), request.param)


@learners
@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.complex128])
def test_sparse_rounds_equal_dense_ones(library, kind, dtype):
    dense, sparse = library
    n, rng = 60, np.random.default_rng(0)
    like = dense(np.zeros(1, np.promote_types(dtype, np.float64)))
    ours, reference = (kind(n, 4, like=like, scale=20.0) for _ in range(2))
    for _ in range(4):
        a = (rng.random((n, n)) < 0.03) * (1 + 1j if dtype is np.complex128 else 1)
        a = (a + a.conj().T).astype(dtype)
        assert ours.update(sparse(a)) == pytest.approx(reference.update(dense(a)), abs=1e-6)
        ours = pickle.loads(pickle.dumps(ours))
    assert ours.regret == pytest.approx(reference.regret, abs=1e-6)


def test_bad_sparse_rounds_are_refused(library):
    dense, sparse = library
    learner = PerturbedLeader(3, 5, like=dense(np.zeros(1)), scale=1e9)
    with pytest.raises(LinAlgError, match="not symmetric"):
        learner.update(sparse(np.array([[1e8, 0, 0], [0, 1, 0.1], [0, 0, 1]])))
    with pytest.raises(LinAlgError, match="not finite"):
        learner.update(sparse(np.diag([1, np.nan, 1])))
    with pytest.raises(ValueError, match="must have shape"):
        learner.update(sparse(np.eye(4)))
    with pytest.raises(TypeError, match="is complex"):
        learner.update(sparse(np.eye(3, dtype=complex)))
    assert learner.n_rounds == 0


def test_a_sparse_sum_does_not_grow_with_the_rounds(library):
    dense, sparse = library
    learner, sizes = ExponentialWeights(100, 10, like=dense(np.zeros(1))), []
    for _ in range(10):
        learner.update(sparse(np.diag(np.linspace(-1, 1, 100))))
        sizes.append(len(pickle.dumps(learner)))
    assert sizes[-1] < 2 * sizes[0]


def test_regret_where_the_top_of_the_spectrum_is_crowded():
    sparse, n = pytest.importorskip("scipy.sparse"), 1000
    learner = ExponentialWeights(n, 1, scale=4.0)
    learner.update(sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(n, n)))
    assert learner.gain + learner.regret == pytest.approx(2 + 2 * np.cos(np.pi / (n + 1)), rel=1e-5)


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f8"),
        np.float16,
        list,
    ],
)
def test_layout_and_dtype_do_not_matter(arrange):
    x = np.random.default_rng(0).integers(-9, 9, (30, 4)).astype(float)
    expected = StreamingPCA(2).partial_fit(x).components_
    np.testing.assert_allclose(StreamingPCA(2).partial_fit(arrange(x)).components_, expected, 1e-6)


def test_no_memory_is_shared_with_the_caller():
    buffer = np.array([[1.0, 0.0], [0.0, 0.5]])
    pca, learner = StreamingPCA(1).partial_fit(buffer), PerturbedLeader(2, 5)
    learner.update(buffer)
    learner.update(buffer[0])
    for array in (buffer, pca.components_, pca.mean_, learner.predict()):
        array[:] = 0
    pca.partial_fit([[0.5, 0.25]])
    np.testing.assert_allclose(pca.mean_, [0.5, 0.25])
    assert learner.gain + learner.regret == pytest.approx(2)
    assert np.linalg.norm(learner.predict()) == pytest.approx(1)


def test_libraries_do_not_mix():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="torch array, among arrays of numpy"):
        PerturbedLeader(2, 5).update(torch.eye(2))
    with pytest.raises(TypeError, match="torch array, among arrays of numpy"):
        StreamingPCA(1).partial_fit(np.eye(2)).merge(StreamingPCA(1).partial_fit(torch.eye(2)))


def test_only_transform_records_a_derivative():
    torch = pytest.importorskip("torch")
    x = torch.tensor([[1.0, 0.0], [0.0, 0.5]], requires_grad=True)
    pca, learner = StreamingPCA(1).partial_fit(x), ExponentialWeights(2, 5, like=x)
    learner.update(x)
    learner.update(x.to_sparse())
    assert not pca.components_.requires_grad
    assert not learner.predict().requires_grad
    pca.transform(x).sum().backward()
    torch.testing.assert_close(x.grad, pca.components_.expand(2, 2))


def drifting(rng, rows, n):
    """Noise, plus five directions that change six times."""
    parts = [rng.standard_normal((rows // 6, 5)) @ rng.standard_normal((5, n)) for _ in range(6)]
    return 0.3 * np.concatenate(parts) + rng.standard_normal((rows, n))


STREAMS = {
    "flat": lambda rng, rows, n: rng.standard_normal((rows, n)),
    "power law": lambda rng, rows, n: rng.standard_normal((rows, n)) / np.arange(1, n + 1) + 5,
    "walk": lambda rng, rows, n: np.cumsum(rng.standard_normal((rows, n)), axis=0),
    "drifting": drifting,
}


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize(("n", "batch"), [(40, 50), (540, 30), (540, 450)])
def test_loses_no_more_variance_than_incremental_pca(stream, n, batch):
    peer = pytest.importorskip("sklearn.decomposition").IncrementalPCA
    x = STREAMS[stream](np.random.default_rng(0), 900, n)
    centred, lost = x - x.mean(axis=0), []
    for pca in (StreamingPCA(5), peer(5)):
        for first in range(0, len(x), batch):
            pca.partial_fit(x[first : first + batch])
        lost.append(np.sum((centred - centred @ pca.components_.T @ pca.components_) ** 2))
    assert lost[0] <= lost[1]

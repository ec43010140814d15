"""PerturbedLeader and ExponentialWeights against their definitions and their regret bounds."""

import pickle

import numpy as np
import pytest

from anyeig import LinAlgError, eigh
from anyeig.online import ExponentialWeights, PerturbedLeader

# A small order is solved densely, and a larger one by Lanczos.
orders = pytest.mark.parametrize("n", [5, 60])
learners = pytest.mark.parametrize("kind", [PerturbedLeader, ExponentialWeights])


def normal(rng, n, dtype):
    if np.dtype(dtype).kind != "c":
        return rng.standard_normal(n)
    x, y = rng.standard_normal((2, n))
    return (x + 1j * y) / np.sqrt(2)


def mixed_stream(rng, n, rounds, dtype=np.float64):
    """Yield unit vectors and indefinite matrices of norm 1, each with the matrix that it means."""
    for t in range(rounds):
        if t % 3 < 2:
            x = normal(rng, n, dtype)
            x = (x / np.linalg.norm(x)).astype(dtype)
            yield x, np.outer(x, x.conj())
        else:
            a = normal(rng, n * n, dtype).reshape(n, n)
            a = a + a.conj().T
            a = (a / np.linalg.norm(a, 2)).astype(dtype)
            yield a, a


def start(target, kind, n, horizon, dtype=np.float64, **options):
    return kind(n, horizon, like=target.array(0, dtype), **options)


def tolerance(dtype):
    return 1e-5 if np.finfo(dtype).bits == 32 else 1e-6


@orders
def test_perturbed_leader_plays_its_definition(target, dtype, rng, n):
    horizon, scale = 400, 3.0
    learner = start(target, PerturbedLeader, n, horizon, dtype, scale=scale, seed=7)
    v = normal(np.random.default_rng(7), n, dtype)
    c = np.sqrt(horizon / n * max(1, np.log(horizon / n)))
    perturbed = scale * c * np.outer(v, v.conj())
    for given, matrix in mixed_stream(rng, n, 7, dtype):
        x = target.numpy(learner.predict())
        assert x.dtype == dtype
        np.testing.assert_allclose(x, eigh(perturbed).eigenvectors[:, -1], atol=tolerance(dtype))
        learner.update(target.array(given))
        perturbed += matrix


@orders
def test_exponential_weights_plays_its_definition(target, dtype, rng, n):
    horizon, scale = 7, 1.5
    learner = start(target, ExponentialWeights, n, horizon, dtype, scale=scale, seed=7)
    eta, total = np.sqrt(2 * np.log(4 * n) / horizon) / scale, np.zeros((n, n))
    for t, (given, matrix) in enumerate(mixed_stream(rng, n, horizon, dtype), start=1):
        w, v = np.linalg.eigh(total)
        u = normal(np.random.default_rng([7, t]), n, dtype)
        expected = v @ (np.exp(eta * w / 2) * (v.conj().T @ u))
        x = target.numpy(learner.predict())
        assert x.dtype == dtype
        expected *= np.vdot(expected, x) / np.vdot(expected, expected)
        np.testing.assert_allclose([*x, 1], [*expected, np.linalg.norm(x)], atol=tolerance(dtype))
        learner.update(target.array(given))
        total = total + matrix


@learners
@orders
@pytest.mark.sample
def test_gain_and_regret(target, rng, kind, n):
    learner = start(target, kind, n, 9, np.complex128, scale=2.0)
    assert (learner.gain, learner.regret) == (0, 0)
    gain, total = 0.0, 0.0
    for given, matrix in mixed_stream(rng, n, 9, np.complex128):
        x = target.numpy(learner.predict())
        expected = np.vdot(x, matrix @ x).real
        assert learner.update(target.array(given)) == pytest.approx(expected, abs=1e-13)
        gain, total = gain + expected, total + matrix
    assert learner.n_rounds == 9
    assert learner.gain == pytest.approx(gain, abs=1e-12)
    assert learner.regret == pytest.approx(np.linalg.eigvalsh(total)[-1] - gain, abs=1e-12)


def test_the_warm_start_leaves_a_leader_that_is_overtaken(target):
    # Both directions are orthogonal to the perturbation, so each stays an exact eigenvector.
    n = 60
    v = np.random.default_rng(0).standard_normal(n)
    first, second = np.linalg.qr(np.column_stack([v, np.eye(n, 2)]))[0].T[1:]
    learner = start(target, PerturbedLeader, n, 60)
    bulk = np.eye(n) - np.outer(first, first) - np.outer(second, second)
    for _ in range(28):
        learner.update(target.array(np.eye(n) - 2 * bulk))
    learner.update(target.array(0.5 * first))
    assert abs(target.numpy(learner.predict()) @ first) == pytest.approx(1, abs=1e-9)
    learner.update(target.array(second))
    assert abs(target.numpy(learner.predict()) @ second) == pytest.approx(1, abs=1e-9)


def random_stream(n, rounds):
    a = np.random.default_rng(1).standard_normal((rounds, n, n))
    a = a + a.swapaxes(1, 2)
    return a / np.linalg.norm(a, 2, axis=(1, 2), keepdims=True)


def alternating_stream(n, rounds):
    """Reward whichever of two axes is behind, so that the leader is always the wrong one."""
    a = np.zeros((rounds, n, n))
    a[0::2, 0, 0] = a[1::2, 1, 1] = 1
    a[0] /= 2
    return a


def test_the_alternating_stream_defeats_the_plain_leader():
    stream = alternating_stream(4, 300)
    sums = np.cumsum(stream, axis=0)
    leaders = np.linalg.eigh(sums[:-1])[1][..., -1]
    gain = np.einsum("ti,tij,tj->", leaders, stream[1:], leaders)
    assert np.linalg.eigvalsh(sums[-1])[-1] - gain == pytest.approx(150)


@learners
@pytest.mark.parametrize("stream", [random_stream, alternating_stream])
@pytest.mark.parametrize("n", [2, 10])
def test_mean_regret_is_within_its_bound(kind, stream, n):
    # NumPy only: the tests above show that every backend plays the same vectors.
    horizon, regrets = 200, []
    for seed in range(3):
        learner = kind(n, horizon, seed=seed)
        for a in stream(n, horizon):
            learner.update(a)
        regrets.append(learner.regret)
    if kind is PerturbedLeader:
        assert np.mean(regrets) < 1.5 * np.sqrt(n * horizon * np.log(horizon / n))
    else:
        assert np.mean(regrets) < 2 * np.sqrt(horizon * np.log(n))


@learners
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_scale_changes_only_the_score(target, rng, kind, scale):
    plain, scaled = start(target, kind, 5, 6), start(target, kind, 5, 6, scale=scale)
    for given, _ in mixed_stream(rng, 5, 6):
        plain.update(target.array(given))
        scaled.update(target.array(given * scale ** (given.ndim / 2)))
    np.testing.assert_allclose(*map(target.numpy, (scaled.predict(), plain.predict())), atol=1e-12)
    assert scaled.regret / scale == pytest.approx(plain.regret, rel=1e-12)


@learners
@orders
def test_pickling_and_reading_change_no_bit(target, rng, kind, n):
    straight, resumed = (start(target, kind, n, 6, np.float32, seed=3) for _ in range(2))
    for given, _ in mixed_stream(rng, n, 6):
        resumed.predict()
        regret = resumed.regret
        resumed = pickle.loads(pickle.dumps(resumed))
        assert resumed.update(target.array(given)) == straight.update(target.array(given))
    np.testing.assert_array_equal(*map(target.numpy, (resumed.predict(), straight.predict())))
    assert resumed.regret == straight.regret != regret


@learners
def test_vectors_never_form_a_matrix(target, rng, kind):
    n = 20_000
    learner = start(target, kind, n, 3)
    x = rng.standard_normal(n)
    for _ in range(3):
        learner.update(target.array(x / np.linalg.norm(x)))
    assert learner.gain + learner.regret == pytest.approx(3)
    assert len(pickle.dumps(learner)) < 8 * n * 5


@learners
@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([[0.5, 0.0], [0.25, 0.5]], LinAlgError, "not symmetric"),
        ([[np.nan, 0.0], [0.0, 1.0]], LinAlgError, "not finite"),
        ([np.inf, 0.0], LinAlgError, "not finite"),
        ([1e200, 0.0], LinAlgError, "too large"),
        ([1.0, 0.0, 0.0], ValueError, r"shape \(2, 2\) or \(2,\); got \(3,\)"),
        ([[1.0, 0.0]], ValueError, "must have shape"),
        ([1j, 0.0], TypeError, "is complex"),
    ],
)
def test_a_refused_matrix_changes_nothing(target, kind, given, error, message):
    learner, twin = (start(target, kind, 2, 5) for _ in range(2))
    with pytest.raises(error, match=message):
        learner.update(target.array(given))
    assert learner.update([[1, 0], [0, 0]]) == twin.update(target.array([1, 0], np.int8))
    assert (learner.n_rounds, learner.regret) == (1, twin.regret)


@learners
def test_leaving_the_terms_of_the_bound_warns(kind):
    learner = kind(2, 1)
    with pytest.warns(UserWarning, match="exceeds scale=1"):
        learner.update(2 * np.eye(2))
    with pytest.warns(UserWarning, match="longer than horizon=1"):
        learner.update(np.eye(2))
    assert learner.gain == pytest.approx(3)


@learners
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"n": 0}, ValueError),
        ({"horizon": 2.5}, TypeError),
        ({"scale": 0.0}, ValueError),
        ({"scale": np.inf}, ValueError),
        ({"seed": -1}, ValueError),
    ],
)
def test_bad_options(kind, options, error):
    with pytest.raises(error, match=f"^{next(iter(options))} must"):
        kind(**{"n": 2, "horizon": 5, **options})

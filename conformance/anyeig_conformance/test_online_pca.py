"""StreamingPCA against the PCA of all its rows."""

import pickle

import numpy as np
import pytest

from anyeig import LinAlgError, eigh
from anyeig.online import StreamingPCA

# Few columns keep the whole scatter matrix; many are sketched.
EXACT, SKETCHED = 12, 604
widths = pytest.mark.parametrize("n", [EXACT, SKETCHED])


def normal(rng, shape, dtype=np.float64):
    x = rng.standard_normal(shape)
    return x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x


def low_rank(rng, rows, n, dtype=np.float64, spreads=(8, 4, 2, 1, 0.5)):
    """Return rows off the origin whose rank is low enough for a sketch to lose nothing."""
    axes = np.linalg.qr(normal(rng, (n, len(spreads)), dtype))[0].T
    return ((normal(rng, (rows, len(spreads)), dtype) * spreads) @ axes + 3).astype(dtype)


def fit(target, x, k, batch, **options):
    pca = StreamingPCA(k, **options)
    for start in range(0, len(x), batch):
        assert pca.partial_fit(target.array(x[start : start + batch])) is pca
    return pca


def assert_is_pca(target, pca, x, tol, weights=None):
    x = x.astype(np.promote_types(x.dtype, np.float64))
    covariance = np.cov(x.T, aweights=weights)
    axes, variances = target.numpy(pca.components_), target.numpy(pca.explained_variance_)
    top = np.abs(covariance).sum(axis=0).max()
    np.testing.assert_allclose(axes @ axes.conj().T, np.eye(len(axes)), atol=tol)
    np.testing.assert_allclose(covariance @ axes.T, axes.T * variances, atol=tol * top)
    centred = (x - np.average(x, axis=0, weights=weights)) * np.sqrt(
        np.ones(len(x)) if weights is None else weights
    )[:, None]
    scatter = np.linalg.eigvalsh(centred @ centred.conj().T)[::-1]
    ratios = target.numpy(pca.explained_variance_ratio_)
    np.testing.assert_allclose(ratios, scatter[: len(axes)] / scatter.sum(), atol=tol)
    mean = np.average(x, axis=0, weights=weights)
    np.testing.assert_allclose(target.numpy(pca.mean_), mean, atol=tol * np.abs(x).max())
    assert pca.n_samples_seen_ == len(x)


@widths
def test_matches_batch_pca(target, dtype, rng, n):
    x = low_rank(rng, 230, n, dtype)
    pca = fit(target, x, 3, 100)
    assert_is_pca(target, pca, x, 1e-6 if np.finfo(dtype).bits == 32 else 1e-11)
    assert target.numpy(pca.components_).dtype == target.numpy(pca.mean_).dtype == dtype
    assert target.numpy(pca.explained_variance_).dtype == np.finfo(dtype).dtype


@pytest.mark.parametrize("batch", [1, 620])
def test_batching_does_not_matter_at_low_rank(target, rng, batch):
    x = low_rank(rng, max(200, batch), SKETCHED)
    pca, whole = fit(target, x, 3, batch), fit(target, x, 3, len(x) // 2)
    assert_is_pca(target, pca, x, 1e-9)
    np.testing.assert_allclose(*map(target.numpy, (pca.components_, whole.components_)), atol=1e-9)


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_full_rank_stream_keeps_most_of_the_best_variance(target, rng, decay):
    x = normal(rng, (1000, SKETCHED)) * np.arange(1.0, SKETCHED + 1) ** -decay
    pca, covariance = fit(target, x, 4, 250), np.cov(x.T)
    axes = target.numpy(pca.components_)
    kept = np.diag(axes @ covariance @ axes.T)
    assert kept.sum() > (0.999 if decay else 0.8) * np.linalg.eigvalsh(covariance)[-4:].sum()
    assert np.all(target.numpy(pca.explained_variance_) <= kept * (1 + 1e-12))


@pytest.mark.sample
def test_signs_follow_eigh(target, dtype, rng):
    x = low_rank(rng, 50, EXACT, dtype)
    expected = eigh(np.cov(x.T)).eigenvectors[:, :-3:-1].T
    np.testing.assert_allclose(target.numpy(fit(target, x, 2, 50).components_), expected, atol=1e-5)


@widths
def test_first_batch_of_one_row(target, n):
    pca = StreamingPCA(2).partial_fit(target.array(np.arange(float(n))[None]))
    axes = target.numpy(pca.components_)
    np.testing.assert_allclose(axes @ axes.T, np.eye(2), atol=1e-14)
    np.testing.assert_array_equal(target.numpy(pca.explained_variance_), 0)
    np.testing.assert_array_equal(target.numpy(pca.explained_variance_ratio_), 0)
    np.testing.assert_array_equal(target.numpy(pca.mean_), np.arange(n))


@pytest.mark.parametrize("n", [3, SKETCHED])
def test_float32_far_from_the_origin(target, n):
    rows = np.eye(3, n) * [[3], [2], [1]]
    x = (np.tile(np.concatenate([rows, -rows]), (100, 1)) + 10000).astype(np.float32)
    variances = target.numpy(fit(target, x, 2, 25).explained_variance_)
    np.testing.assert_allclose(variances, np.array([3, 4 / 3]) * 600 / 599, rtol=1e-6)


@pytest.mark.parametrize("n", [2, SKETCHED])
def test_a_late_direction_overtakes(target, n):
    e1, e2 = np.eye(2, n)
    pca = fit(target, np.array([3 * e1, -3 * e1] + [e2, -e2] * 100), 1, 2)
    np.testing.assert_allclose(target.numpy(pca.components_), [e2], atol=1e-9)


def test_a_late_direction_enters_a_full_sketch(target):
    # No one block of the late rows outweighs any of the 20 early directions.
    axes = np.eye(21, SKETCHED)
    x = np.concatenate([12 * axes[:20], -12 * axes[:20], np.tile([axes[20], -axes[20]], (600, 1))])
    pca = fit(target, x, 1, 40)
    np.testing.assert_allclose(target.numpy(pca.components_), axes[20:], atol=1e-6)


@widths
def test_one_column_in_other_units(target, rng, n):
    x = low_rank(rng, 230, n)
    x[:, 5] = 1e10 * rng.standard_normal(230)
    centred = np.roll(x - x.mean(axis=0), -5, axis=1)
    expected = np.linalg.svd(centred, compute_uv=False)[:3] ** 2 / 229
    variances = fit(target, x, 3, 100).explained_variance_
    np.testing.assert_allclose(target.numpy(variances), expected, rtol=1e-5)


@widths
def test_float32_keeps_small_components(target, rng, n):
    x = low_rank(rng, 250, n, np.float32, spreads=(1e4, 1, 0.5))
    expected = np.linalg.svd(x - x.mean(axis=0, dtype=float), compute_uv=False)[:3] ** 2 / 249
    variances = target.numpy(fit(target, x, 3, 100).explained_variance_)
    np.testing.assert_allclose(variances, expected, rtol=1e-5)


@widths
@pytest.mark.parametrize("scale", [1e-120, 1e120])
def test_scale_changes_only_the_variances(target, rng, n, scale):
    x = low_rank(rng, 400, n)
    plain, scaled = fit(target, x, 3, 200), fit(target, scale * x, 3, 200)
    np.testing.assert_allclose(
        *map(target.numpy, (scaled.components_, plain.components_)), atol=1e-9
    )
    ratios = target.numpy(scaled.explained_variance_) / target.numpy(plain.explained_variance_)
    np.testing.assert_allclose(ratios, scale**2, rtol=1e-9)


@pytest.mark.parametrize(("scale", "cause"), [(1e25, "overflow"), (1e-25, "underflow")])
def test_variances_outside_float32_are_an_error(target, scale, cause):
    pca = fit(target, np.float32(scale) * np.float32([[3, 4], [-3, -4]]), 1, 2)
    np.testing.assert_allclose(target.numpy(pca.components_), [[0.6, 0.8]], rtol=1e-6)
    with pytest.raises(LinAlgError, match="outside the range") as caught:
        _ = pca.explained_variance_
    assert caught.value.cause == cause


@widths
def test_forgetting_weights_each_row(target, rng, n):
    x = low_rank(rng, 450, n) + np.linspace(0, 1, 450)[:, None]
    weights = 0.5 ** (np.arange(449, -1, -1) / 120)
    assert_is_pca(target, fit(target, x, 3, 70, half_life=120), x, 1e-10, weights)


@widths
def test_merge_equals_one_stream(target, rng, n):
    x = low_rank(rng, 300, n, np.complex128)
    x[210:] += 1
    first, second = fit(target, x[:210], 3, 100), fit(target, x[210:], 3, 100)
    merged = StreamingPCA(3).merge(first).merge(StreamingPCA(3)).merge(second)
    assert_is_pca(target, merged, x, 1e-10)
    assert (first.n_samples_seen_, second.n_samples_seen_) == (210, 90)
    assert_is_pca(target, second, x[210:], 1e-10)


def test_merge_refuses_a_different_fit(target):
    pca = fit(target, np.eye(3), 2, 3)
    with pytest.raises(ValueError, match="options differ"):
        pca.merge(StreamingPCA(2, half_life=5))
    with pytest.raises(ValueError, match=r"shape \(rows, 3\)"):
        pca.merge(fit(target, np.eye(4), 2, 4))
    with pytest.raises(TypeError, match="must be a StreamingPCA"):
        pca.merge(np.eye(3))
    assert_is_pca(target, pca, np.eye(3), 1e-14)


def test_transform_and_back(target, dtype, rng):
    x = low_rank(rng, 40, EXACT, dtype)
    pca = fit(target, x, 5, 40)
    scores = pca.transform(target.array(x))
    assert target.numpy(scores).dtype == dtype
    variances = np.diag(target.numpy(pca.explained_variance_))
    np.testing.assert_allclose(np.cov(target.numpy(scores).T), variances, atol=1e-4)
    np.testing.assert_allclose(target.numpy(pca.inverse_transform(scores)), x, atol=1e-5)


@widths
@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float32, 1e-25), (np.float64, 1.0), (np.complex128, 1e100)]
)
def test_whitening_drops_only_what_is_rounding(target, rng, n, dtype, scale):
    x = dtype(scale) * low_rank(rng, 100, n, dtype, spreads=(8, 1, 1e-3))
    pca = fit(target, x, 5, 100)
    scores = pca.transform(target.array(x), whiten=True)
    np.testing.assert_allclose(np.cov(target.numpy(scores).T), np.diag([1, 1, 1, 0, 0]), atol=1e-6)
    rows = target.numpy(pca.inverse_transform(scores, whiten=True))
    np.testing.assert_allclose(rows / scale, x / scale, atol=1e-5)


@widths
def test_pickling_and_reading_change_no_bit(target, rng, n):
    x = normal(rng, (630, n))
    resumed = pickle.loads(pickle.dumps(StreamingPCA(3, half_life=500)))
    for rows in np.split(x, 7):
        resumed.partial_fit(target.array(rows)).transform(target.array(rows))
        resumed = pickle.loads(pickle.dumps(resumed))
    straight = fit(target, x, 3, 90, half_life=500)
    for name in ("components_", "explained_variance_", "explained_variance_ratio_", "mean_"):
        np.testing.assert_array_equal(
            *(target.numpy(getattr(p, name)) for p in (resumed, straight))
        )


def test_state_is_far_smaller_than_the_covariance(target, rng):
    n, k = 4000, 4
    pca = StreamingPCA(k)
    for _ in range(12):
        pca.partial_fit(target.array(normal(rng, (20, n))))
        assert len(pickle.dumps(pca)) < 8 * n * 5 * (k + 21)


def test_lists_integers_and_empty_batches_follow_the_first_batch(target):
    x = np.array([[1, 0, 2], [4, 1, 0], [0, 3, 3], [2, 2, 7], [1, 1, 1]])
    pca = StreamingPCA(2).partial_fit(target.array(x[:2], np.float32))
    pca.partial_fit(x[2:3].tolist()).partial_fit(target.array(x[3:4], np.int8))
    pca.partial_fit(target.array(np.zeros((0, 3)))).partial_fit(target.array(x[4:], np.float64))
    assert target.numpy(pca.components_).dtype == np.float32
    assert_is_pca(target, pca, x, 1e-6)


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ([[1.0, np.nan, 0.0]], LinAlgError, "not finite"),
        ([[1.0, np.inf, 0.0]], LinAlgError, "not finite"),
        ([[1e200, 0.0, 0.0]], LinAlgError, "too large"),
        ([[1.0, 2.0]], ValueError, r"shape \(rows, 3\); got \(1, 2\)"),
        ([1.0, 2.0, 3.0], ValueError, "single row"),
        ([[1j, 0, 0]], TypeError, "is complex"),
    ],
)
def test_a_refused_batch_changes_nothing(target, batch, error, message):
    pca = fit(target, np.eye(3), 2, 3)
    for method in (pca.partial_fit, pca.transform):
        with pytest.raises(error, match=message):
            method(target.array(batch))
    assert_is_pca(target, pca, np.eye(3), 1e-14)


def test_a_refused_first_batch_fixes_nothing(target):
    pca = StreamingPCA(3)
    with pytest.raises(ValueError, match="only 2 columns"):
        pca.partial_fit(target.array(np.eye(2)))
    with pytest.raises(LinAlgError, match="too small"):
        pca.partial_fit(target.array(1e-170 * np.eye(4)))
    with pytest.raises(AttributeError, match="no rows yet"):
        _ = pca.components_
    assert_is_pca(target, pca.partial_fit(target.array(np.eye(5))), np.eye(5), 1e-14)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"n_components": 0}, ValueError),
        ({"n_components": 0.9}, TypeError),
        ({"half_life": 0.99}, ValueError),
        ({"half_life": np.nan}, ValueError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        StreamingPCA(**{"n_components": 1, **options})


def test_a_quiet_stream_fades_to_zero(target, rng):
    pca = StreamingPCA(2, half_life=10).partial_fit(target.array(rng.normal(size=(100, 4)), "f"))
    for _ in range(7):
        pca.partial_fit(target.array(np.zeros((200, 4), "f")))
    assert np.all(target.numpy(pca.explained_variance_) < 1e-30)

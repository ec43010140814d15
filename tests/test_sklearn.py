"""The estimator keeps scikit-learn's contract, and agrees with its PCA."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from anyeig import LinAlgError, online
from anyeig.sklearn import StreamingPCA

X, Y = load_iris(return_X_y=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("options", [{}, {"n_components": 1, "whiten": True, "half_life": 50}])
def test_check_estimator(options):
    results = estimator_checks.check_estimator(StreamingPCA(**options))
    assert sum(result["status"] == "passed" for result in results) >= 46


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
    ],
)
def test_the_checks_that_it_leaves_out(check):
    check("StreamingPCA", StreamingPCA())


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csc_matrix, pd.DataFrame])
def test_agrees_with_pca(form, whiten):
    x = load_breast_cancer().data  # its variances span twelve decades
    ours = StreamingPCA(whiten=whiten, batch_size=100).fit(X).fit(form(x))
    peer = PCA(whiten=whiten, svd_solver="full").fit(x)
    for name in "explained_variance_", "explained_variance_ratio_", "mean_", "n_components_":
        np.testing.assert_allclose(getattr(ours, name), getattr(peer, name), rtol=1e-8)
    signs = np.sign(np.sum(ours.components_ * peer.components_, axis=1))
    scores = ours.transform(form(x))
    np.testing.assert_allclose(scores * signs, peer.transform(x), atol=1e-6)
    np.testing.assert_allclose(ours.inverse_transform(scores), x, atol=1e-9)


def test_a_search_over_a_pipeline_finds_what_it_does_with_pca():
    scores = []
    for step in StreamingPCA(), PCA():
        pipeline = make_pipeline(step, NearestCentroid())
        name = pipeline.steps[0][0]
        grid = {f"{name}__n_components": [1, 3], f"{name}__whiten": [False, True]}
        search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(X, Y)
        scores.append(search.cv_results_["mean_test_score"].tolist())
    assert scores[0] == scores[1]
    assert len(set(scores[0])) > 2


def test_frames_keep_their_labels():
    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(150) + 7).astype("Float64")
    pca = StreamingPCA(2).set_output(transform="pandas")
    scores = pca.fit_transform(frame)
    assert list(pca.feature_names_in_) == list("abcd")
    assert list(scores.columns) == ["streamingpca0", "streamingpca1"]
    assert scores.index.equals(frame.index)
    np.testing.assert_allclose(scores, StreamingPCA(2).fit_transform(X), atol=1e-12)


def test_partial_fit_is_the_online_one():
    ours, stream = StreamingPCA(2, half_life=30), online.StreamingPCA(2, half_life=30)
    for rows in np.split(X, [1, 3, 70]):
        np.testing.assert_array_equal(
            ours.partial_fit(rows).components_, stream.partial_fit(rows).components_
        )
    assert ours.n_samples_seen_ == 150


def test_what_is_refused_changes_nothing():
    pca = StreamingPCA(2, batch_size=10).fit(X)
    with pytest.raises(LinAlgError, match="too large"):
        pca.partial_fit(np.concatenate([X, 1e200 * X]))
    with pytest.raises(ValueError, match="NaN"):
        pca.partial_fit(np.ma.masked_greater(X, 7))
    with pytest.raises(ValueError, match="changed in mid-stream"):
        pca.set_params(n_components=3).partial_fit(X)
    assert (pca.n_samples_seen_, pca.n_components_) == (150, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_components", 5), ("n_components", 0.9), ("whiten", "no"), ("batch_size", 0)],
)
def test_a_bad_option_is_named(name, value):
    pca = StreamingPCA(**{name: value})
    with pytest.raises((TypeError, ValueError), match=name):
        pca.fit(X)
    with pytest.raises(NotFittedError):
        _ = pca.components_

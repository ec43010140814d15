"""Pickles of every state version still open and resume.

A new state version adds a sample, `gzip.compress(pickle.dumps(first_half()))`. None is rewritten.
The sample named for commit 41d8897 was written by that release.
"""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from anyeig import online
from anyeig.online import ExponentialWeights, PerturbedLeader, StreamingPCA
from anyeig.online._space import STATE_VERSION


def feed(name, learner, first):
    """Give a learner the part of a fixed stream that starts at `first`."""
    if isinstance(learner, StreamingPCA):
        rows = np.zeros((205, 520 if name == "sketched" else 6), np.float32)
        rows[:, :3] = np.cos(np.outer(first + np.arange(205), [1, 2, 3])) * [3, 2, 1] + 1
        last = scipy.sparse.csr_array(rows[200:]) if name == "sparse rows" else rows[200:]
        learner.partial_fit(rows[:200]).partial_fit(last)
    elif name.startswith("sparse"):  # of an order that takes Lanczos
        learner.update(scipy.sparse.diags(np.cos(first + np.arange(60))))
        learner.update(np.sin(first + np.arange(60)) / 6)
    else:
        learner.update(np.diag(np.cos(first + np.arange(6))))
        learner.update(np.sin(first + np.arange(6)) / 2)
    return learner


def first_half():
    fresh = {
        "leader": PerturbedLeader(6, 50, scale=2.0, seed=1),
        "weights": ExponentialWeights(6, 50, like=np.zeros(1, np.complex64), seed=2),
        "exact": StreamingPCA(2, half_life=100),
        "sketched": StreamingPCA(1),
        "sparse rows": StreamingPCA(2),
        "sparse leader": PerturbedLeader(60, 50),
        "sparse weights": ExponentialWeights(60, 50),
    }
    return {name: feed(name, learner, 0) for name, learner in fresh.items()}


def report(learner):
    if isinstance(learner, StreamingPCA):
        variances = learner.explained_variance_, learner.explained_variance_ratio_
        return learner.components_, learner.mean_, *variances, learner.n_samples_seen_
    return learner.predict(), learner.gain, learner.regret, learner.n_rounds


@pytest.mark.parametrize("writer", ["41d8897", *(f"v{i + 1}" for i in range(STATE_VERSION))])
def test_a_stored_sample_resumes(writer):
    sample = Path(__file__).with_name(f"online_state_{writer}.pickle.gz")
    stored = pickle.loads(gzip.decompress(sample.read_bytes()))
    assert {type(learner).__name__ for learner in stored.values()} == set(online.__all__)
    fresh = first_half()
    for name in stored:
        resumed, expected = (report(feed(name, each[name], 205)) for each in (stored, fresh))
        for ours, reference in zip(resumed, expected, strict=True):
            assert np.asarray(ours).dtype == np.asarray(reference).dtype
            np.testing.assert_allclose(ours, reference, rtol=1e-6, atol=1e-6)


def test_a_pickle_names_no_private_module():
    assert b"anyeig.online._" not in pickle.dumps(first_half())


def test_a_later_version_is_refused():
    for learner in first_half().values():
        with pytest.raises(ValueError, match="Upgrade anyeig"):
            learner.__setstate__({**learner.__getstate__(), "version": STATE_VERSION + 1})

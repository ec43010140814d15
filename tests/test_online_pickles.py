"""Pickles of every state version still open and resume.

A new state version adds a sample, `gzip.compress(pickle.dumps(first_half()))`. None is rewritten.
"""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest

from anyeig.online import ExponentialWeights, PerturbedLeader, StreamingPCA
from anyeig.online._options import STATE_VERSION


def feed(name, learner, first):
    """Give a learner the part of a fixed stream that starts at `first`."""
    if isinstance(learner, StreamingPCA):
        rows = np.zeros((205, 520 if name == "sketched" else 6), np.float32)
        rows[:, :3] = np.cos(np.outer(first + np.arange(205), [1, 2, 3])) * [3, 2, 1] + 1
        learner.partial_fit(rows[:200]).partial_fit(rows[200:])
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
    }
    return {name: feed(name, learner, 0) for name, learner in fresh.items()}


def report(learner):
    if isinstance(learner, StreamingPCA):
        variances = learner.explained_variance_, learner.explained_variance_ratio_
        return learner.components_, learner.mean_, *variances, learner.n_samples_seen_
    return learner.predict(), learner.gain, learner.regret, learner.n_rounds


@pytest.mark.parametrize("version", range(1, STATE_VERSION + 1))
def test_a_stored_sample_resumes(version):
    sample = Path(__file__).with_name(f"online_state_v{version}.pickle.gz")
    stored = pickle.loads(gzip.decompress(sample.read_bytes()))
    for name, fresh in first_half().items():
        resumed, expected = (report(feed(name, each, 205)) for each in (stored[name], fresh))
        for ours, reference in zip(resumed, expected, strict=True):
            assert np.asarray(ours).dtype == np.asarray(reference).dtype
            np.testing.assert_allclose(ours, reference, rtol=1e-6, atol=1e-6)


def test_a_pickle_names_no_private_module():
    assert b"anyeig.online._" not in pickle.dumps(first_half())


def test_a_later_version_is_refused():
    for learner in first_half().values():
        with pytest.raises(ValueError, match="Upgrade anyeig"):
            learner.__setstate__({**learner.__getstate__(), "version": STATE_VERSION + 1})

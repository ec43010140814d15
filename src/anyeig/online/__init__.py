"""Eigenvectors of streams: two learners with bounded regret, and PCA in O(nk) memory."""

from anyeig.online._learners import ExponentialWeights, PerturbedLeader
from anyeig.online._pca import StreamingPCA

__all__ = ["ExponentialWeights", "PerturbedLeader", "StreamingPCA"]

# Pickles record the module of a class: the public one, so that the private files can move.
for _public in (ExponentialWeights, PerturbedLeader, StreamingPCA):
    _public.__module__ = __name__

"""Follow the Perturbed Leader."""

import math
from functools import cached_property

from anyeig._base.backend import Array
from anyeig._base.random import Generator
from anyeig.online._learner import Learner
from anyeig.online._running_sum import RunningSum
from anyeig.online._spectral import leading_pair

# The last play may still be an eigenvector, but no longer the leading one. This much of a random
# vector in the warm start, far above the tolerance, keeps the search from stopping there.
START_NOISE = 1e-2


class PerturbedLeader(Learner):
    """Play the leading eigenvector of the sum so far plus one fixed random rank-one matrix.

    That matrix is scale·c·v vᴴ, with v standard normal and c = sqrt((T/n)·max(1, ln(T/n))) for
    horizon T (Garber, Hazan and Ma, "Online Learning of Eigenvectors", 2015). Regret grows as
    sqrt(nT); `ExponentialWeights` has less, but its predictions jump from round to round.

    Parameters
    ----------
    n : int
        The order of the matrices.
    horizon : int
        The number of rounds T to be played.
    like : array, optional
        Sets the library, device and dtype of the predictions; a complex stream needs a complex
        one. The default is NumPy's float64.
    scale : float
        A bound on the spectral norm of every matrix.
    seed : int
        The same seed gives the same v on every backend.

    Examples
    --------
    >>> from anyeig.online import PerturbedLeader
    >>> learner = PerturbedLeader(2, horizon=200)
    >>> gains = [learner.update([0.6, 0.8]) for _ in range(200)]
    >>> learner.predict().round(1)
    array([0.6, 0.8])
    """

    @cached_property
    def _perturbation(self) -> RunningSum:
        ratio = self._horizon / self._n
        c = math.sqrt(ratio * max(1.0, math.log(ratio)))
        v = self._space.normal(self._generator(0), self._n, 1)
        return RunningSum.of(self._space, self._n, vectors=math.sqrt(c) * v)

    def _choose(self, rng: Generator) -> Array:
        space = self._space

        def multiply(x: Array) -> Array:
            return self._multiply(x) + self._perturbation.multiply(x)

        start = space.normal(rng, self._n, 1)
        if self._last_play is not None:
            start = self._last_play + START_NOISE / math.sqrt(self._n) * start
        return leading_pair(space, multiply, start, rng)[1]

"""The rank-one sketch of matrix multiplicative weights."""

import math

from anyeig._base.backend import Array
from anyeig._base.random import Generator
from anyeig.online._learner import Learner
from anyeig.online._spectral import exponential_direction


class ExponentialWeights(Learner):
    """Play the unit vector along exp(ηS/2)·u, for the sum S so far and a fresh normal vector u.

    This is the rank-one sketch of matrix multiplicative weights (Carmon, Duchi, Sidford and
    Tian, 2019), here with η = sqrt(2·ln(4n)/T)/scale for horizon T. Regret grows as sqrt(T·ln n).
    Each prediction is a random draw that favours the leading directions, not an estimate of one.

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
        The same seed gives the same draws on every backend.

    Examples
    --------
    >>> from anyeig.online import ExponentialWeights
    >>> learner = ExponentialWeights(2, horizon=200)
    >>> gains = [learner.update([0.6, 0.8]) for _ in range(200)]
    >>> learner.regret < 20
    True
    """

    def _choose(self, rng: Generator) -> Array:
        eta = math.sqrt(2 * math.log(4 * self._n) / self._horizon)
        u = self._space.normal(rng, self._n, 1)
        return exponential_direction(self._space, self._multiply, eta / 2, u, rng)

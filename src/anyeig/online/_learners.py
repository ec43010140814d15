"""The game that both learners play: predict a unit vector x, see a matrix A, gain xᴴAx."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Generic

from anyeig._base.backend import Array, ArrayT
from anyeig._base.matrix import adjoint, conj, identity, real
from anyeig._base.options import whole_number
from anyeig._base.random import Generator, generator
from anyeig._dense.phase import fix_phase
from anyeig._krylov.lanczos import KrylovSpace
from anyeig._krylov.operators import Product
from anyeig.online._running_sum import RunningSum, as_term
from anyeig.online._space import STATE_VERSION, Space, as_positive, check_version

# A matrix that was normalised in half precision can exceed its bound by this factor.
SCALE_SLACK = 1.01
# The last play may still be an eigenvector, but no longer the leading one. This much of a random
# vector in the warm start, far above the tolerance, keeps the search from stopping there.
START_NOISE = 1e-2
# Up to this order a dense solve beats Lanczos: a round took 0.8 ms at n = 48, and 1.3 ms at 49.
MAX_DENSE_ORDER = 48
# Lanczos restarts at this depth, which bounds its memory and fits in every larger order.
RESTART_DEPTH = MAX_DENSE_ORDER
# The top of a spectrum may be too crowded to single out a vector. Any mixture then gains the same,
# so the search also ends when a restart adds less than this to the value, relative to the norm.
MIN_PROGRESS = 1e-7
FIRST_DEPTH = 8
# A round holds at least this many: a basis, and its copy.
LEAST_VECTORS = 2 * FIRST_DEPTH


class Learner(ABC, Generic[ArrayT]):
    """Keeps the score and the sum of the stream, both in units of `scale`."""

    def __init__(
        self, n: int, horizon: int, *, like: ArrayT | None = None, scale: float = 1.0, seed: int = 0
    ) -> None:
        self._n = whole_number("n", n, 1)
        self._horizon = whole_number("horizon", horizon, 1)
        self._scale = as_positive("scale", scale)
        self._seed = whole_number("seed", seed, 0)
        self._space = Space(0.0 if like is None else like)
        request = f"a learner of order {self._n:,}"
        self._space.check_room(LEAST_VECTORS * self._n, request, "Lower n.")
        self._rounds = 0
        self._gain = 0.0
        self._sum = RunningSum.of(self._space, self._n)
        self._last_play: Array | None = None
        self._next_play: Array | None = None

    @abstractmethod
    def _choose(self, rng: Generator) -> Array:
        """Return this round's play, as a unit column."""

    def predict(self) -> ArrayT:
        """Return the unit vector, shape (n,), played this round. Only `update` changes it."""
        with self._space.backend.exact_arithmetic():
            return self._space.export(fix_phase(self._space.xp, self._play())[:, 0])

    def update(self, a_t: Array) -> float:
        """Reveal this round's matrix. One that is refused leaves the learner as it was.

        Parameters
        ----------
        a_t : array or sparse matrix, shape (n, n), or array, shape (n,)
            A Hermitian matrix, or a vector x that stands for x xᴴ.

        Returns
        -------
        float
            The gain of this round's prediction.

        Warns
        -----
        UserWarning
            If the matrix is seen to exceed `scale`, or the round is the first past `horizon`.
            Play goes on, but the regret bound no longer holds.
        """
        space = self._space
        with space.backend.exact_arithmetic():
            term = as_term(space, a_t, self._n, self._scale)
            play = self._play()
            image = term.multiply(play)
            gain = float(real(space.xp, adjoint(space.xp, play) @ image)[0, 0])
            stretch = space.norm(image)
            new_sum = self._sum.plus(space, term)
        if stretch > SCALE_SLACK:
            message = f"the norm of a_t exceeds scale={self._scale:g}: pass a bound on it as scale"
            warnings.warn(message, stacklevel=2)
        if self._rounds == self._horizon:
            message = f"the stream is longer than horizon={self._horizon}: pass a bound on it"
            warnings.warn(message, stacklevel=2)
        self._sum, self._last_play, self._next_play = new_sum, play, None
        self._rounds += 1
        self._gain += gain
        return self._scale * gain

    @property
    def n_rounds(self) -> int:
        """The number of updates so far."""
        return self._rounds

    @property
    def gain(self) -> float:
        """The total gain so far."""
        return self._scale * self._gain

    @property
    def regret(self) -> float:
        """The gain of the best fixed vector in hindsight, less `gain`. It takes one eigensolve."""
        space, rng = self._space, self._generator(self._rounds + 1)
        with space.backend.exact_arithmetic():
            best, _ = _leading_pair(space, self._sum.multiply, space.normal(rng, self._n, 1), rng)
        return self._scale * (best - self._gain)

    def __repr__(self) -> str:
        options = f"scale={self._scale}, seed={self._seed}"
        return f"{type(self).__name__}({self._n}, {self._horizon}, {options})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "n": self._n,
            "horizon": self._horizon,
            "like": self._space.like,
            "scale": self._scale,
            "seed": self._seed,
            "rounds": self._rounds,
            "gain": self._gain,
            "sum": self._sum.parts(),
            "last_play": self._last_play,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state)
        n, horizon, like = state["n"], state["horizon"], state["like"]
        Learner.__init__(self, n, horizon, like=like, scale=state["scale"], seed=state["seed"])
        self._rounds, self._gain = state["rounds"], state["gain"]
        self._sum = RunningSum.of(self._space, self._n, **state["sum"])
        self._last_play = state["last_play"]

    def _play(self) -> Array:
        if self._next_play is None:
            self._next_play = self._choose(self._generator(self._rounds + 1))
        return self._next_play

    def _generator(self, index: int) -> Generator:
        """Return the draws of one round, or of the set-up at 0. No generator need be stored."""
        return generator([self._seed, index])


class PerturbedLeader(Learner[ArrayT]):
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
            return self._sum.multiply(x) + self._perturbation.multiply(x)

        start = space.normal(rng, self._n, 1)
        if self._last_play is not None:
            start = self._last_play + START_NOISE / math.sqrt(self._n) * start
        return _leading_pair(space, multiply, start, rng)[1]


class ExponentialWeights(Learner[ArrayT]):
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
        return _exponential_direction(self._space, self._sum.multiply, eta / 2, u, rng)


def _leading_pair(
    space: Space, multiply: Product, start: Array, rng: Generator
) -> tuple[float, Array]:
    """Return the largest eigenvalue and its unit vector, searching from the column `start`."""
    if start.shape[0] <= MAX_DENSE_ORDER:
        values, vectors = space.eigh(multiply(identity(space.xp, start[:, 0])))
        return float(values[0]), vectors[:, :1]
    reached = -math.inf
    while True:
        krylov = KrylovSpace(space.backend, multiply, space.orthonormalize(start), rng)
        for depth in _depths(RESTART_DEPTH):
            values, coordinates = space.descending(*krylov.grow(depth))
            value, top = float(values[0]), coordinates[:, :1]
            norm = max(value, -float(values[-1]))
            if space.norm(krylov.residuals(top)) <= _tolerance(space) * norm:
                return value, krylov.vectors(top)
        start = krylov.vectors(top)
        if not value - reached > MIN_PROGRESS * norm:
            return value, start
        reached = value


def _exponential_direction(
    space: Space, multiply: Product, rate: float, start: Array, rng: Generator
) -> Array:
    """Return the unit vector along exp(rate·A)·start."""
    xp, n = space.xp, start.shape[0]

    def direction(values: Array, vectors: Array, overlaps: Array) -> Array:
        # The shift cancels on normalising, and keeps the exponential from overflowing.
        growth = xp.exp(rate * (values - values[0]))
        return space.orthonormalize(vectors @ (growth[:, None] * overlaps))

    if n <= MAX_DENSE_ORDER:
        values, vectors = space.eigh(multiply(identity(space.xp, start[:, 0])))
        return direction(values, vectors, adjoint(xp, vectors) @ start)
    krylov = KrylovSpace(space.backend, multiply, space.orthonormalize(start), rng)
    for depth in _depths(n):
        values, coordinates = space.descending(*krylov.grow(depth))
        x = direction(values, coordinates, conj(xp, coordinates[0, :])[:, None])
        if rate * space.norm(krylov.residuals(x)) <= _tolerance(space):
            break
    return krylov.vectors(x)


def _depths(limit: int) -> Iterator[int]:
    """Yield the depths at which to test: growing by half bounds both the tests and the waste."""
    depth = FIRST_DEPTH
    while depth < limit:
        yield depth
        depth += depth // 2
    yield limit


def _tolerance(space: Space) -> float:
    """Return the relative residual at which a Rayleigh quotient is exact to rounding."""
    return math.sqrt(float(space.limits.eps))

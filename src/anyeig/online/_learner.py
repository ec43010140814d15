"""The game that both learners play: predict a unit vector x, see a matrix A, gain xᴴAx."""

import warnings
from abc import ABC, abstractmethod
from typing import Any

from anyeig._base.backend import Array
from anyeig._base.matrix import adjoint, real
from anyeig._base.options import whole_number
from anyeig._base.random import Generator, generator
from anyeig._dense.phase import fix_phase
from anyeig.online._options import STATE_VERSION, as_positive, check_version
from anyeig.online._rounds import as_term
from anyeig.online._running_sum import RunningSum
from anyeig.online._space import Space
from anyeig.online._spectral import LEAST_VECTORS, leading_pair

# A matrix that was normalised in half precision can exceed its bound by this factor.
SCALE_SLACK = 1.01


class Learner(ABC):
    """Keeps the score and the sum of the stream, both in units of `scale`."""

    def __init__(
        self, n: int, horizon: int, *, like: Array = None, scale: float = 1.0, seed: int = 0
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

    def predict(self) -> Array:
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
            best, _ = leading_pair(space, self._multiply, space.normal(rng, self._n, 1), rng)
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
        options = {name: state[name] for name in ("n", "horizon", "like", "scale", "seed")}
        Learner.__init__(self, **options)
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

    def _multiply(self, x: Array) -> Array:
        return self._sum.multiply(x)

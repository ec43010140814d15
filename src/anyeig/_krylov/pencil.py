"""One vetted problem, as the iterations see it."""

import math
from dataclasses import dataclass

from anyeig._base.backend import Array
from anyeig._base.matrix import epsilon
from anyeig._base.random import Generator
from anyeig._krylov.columns import dots, draw
from anyeig._krylov.operators import Product
from anyeig._krylov.terms import Terms


@dataclass
class Pencil:
    """sign·A x = θ B x. The sign turns the wanted end of the spectrum into the low one."""

    terms: Terms
    sign: int
    b: Product | None
    preconditioner: Product | None
    rng: Generator
    norm_a: float = 0.0  # estimates from below, which rise as the spectrum is explored
    norm_b: float = 1.0
    n_matvecs: int = 0
    max_matvecs: float = math.inf
    row_sizes: Array | None = None  # of A, where they differ too much for its norm to serve

    def __post_init__(self) -> None:
        self.backend, self.xp, self.n = self.terms.backend, self.terms.backend.xp, self.terms.n
        self.eps = epsilon(self.xp, self.terms.like)

    @property
    def matvecs_left(self) -> float:
        return self.max_matvecs - self.n_matvecs

    @property
    def is_plain(self) -> bool:
        return self.b is None and self.preconditioner is None

    def a(self, x: Array) -> Array:
        """Return sign·A x, and count the product."""
        self.n_matvecs += x.shape[-1]
        return self.signed(self.terms.product(x))

    def signed(self, x: Array) -> Array:
        return x if self.sign > 0 else -x

    def times_b(self, x: Array) -> Array:
        return x if self.b is None else self.b(x)

    def residuals(self, values: Array, x: Array) -> Array:
        return self.a(x) - self.times_b(x) * values

    def seen(self, x: Array) -> Array:
        """Return about |x|ᵀ|A||x|, the scale of the rounding error in each Rayleigh quotient."""
        return dots(self.xp, x, (self.norm_a if self.row_sizes is None else self.row_sizes) * x)

    def draw(self, m: int) -> Array:
        return draw(self.xp, self.rng, self.n, m, self.terms.like)

    def raise_norm(self, seen: Array | float) -> None:
        """Record a lower bound on ‖A‖."""
        self.norm_a = max(self.norm_a, float(seen))

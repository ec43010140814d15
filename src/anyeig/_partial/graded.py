"""When a pair counts as found, in a pencil whose rows differ widely in size.

‖A‖ says nothing of a vector that avoids the large rows, so every test here uses the scale that
the vector itself sees. All are written for b balanced to rows of size 1, and so ignore units.
"""

import math
from dataclasses import dataclass

from anyeig._base.backend import Array
from anyeig._base.matrix import indices, select
from anyeig._krylov.columns import dots, nonzero, safe_norms
from anyeig._krylov.goal import ROUNDING_FLOOR, ZERO, Goal, Ritz, resolution
from anyeig._krylov.pencil import Pencil

# Rows this much larger than those on which a vector lives are solved for, given the others.
_STIFF = 1e3


@dataclass(frozen=True)
class Grading:
    """The balanced sizes of the rows of a and of b, as columns."""

    pencil: Pencil
    a: Array
    b: Array

    def weights(self, values: Array) -> Array:
        """Return the sizes of the rows of A − θB, a column for each value θ."""
        return self.a + self.b * self.pencil.xp.abs(values)

    def stiff_rows(self, values: Array, x: Array) -> Array:
        """Return 1/√weight in the rows that dwarf those on which each vector lives, or else 0."""
        xp, weights = self.pencil.xp, self.weights(values)
        is_stiff = weights * self.compliance(values, x) > _STIFF * self.b
        return select(xp, is_stiff, 1 / xp.sqrt(weights))

    def compliance(self, values: Array, x: Array) -> Array:
        """Return the mean of 1/weight over the rows of each vector."""
        return dots(self.pencil.xp, self.b * x, self.b * x / self.weights(values))

    def measure(self, goal: Goal, values: Array, x: Array) -> Ritz:
        """Measure pairs by their backward error in the balanced pencil."""
        xp, residuals = self.pencil.xp, self.pencil.residuals(values, x)
        root = xp.sqrt(self.weights(values))
        length = safe_norms(xp, root * x)
        errors = safe_norms(xp, residuals / root) / length
        # The rounding error of a value leaves a residual in every row.
        leak = self._noise(goal, x) * safe_norms(xp, self.b * x / root) / length
        allowed = max(goal.tol, ROUNDING_FLOOR * self.pencil.eps) + leak
        return Ritz(values, x, residuals, errors, errors / allowed)

    def confirm(self, goal: Goal, ritz: Ritz) -> Ritz:
        """Also hold the plain residuals to ‖|A||x|‖, and resolve the values as `Goal` does.

        Balancing alone would hide an error in a mode of the large rows that costs no energy.
        """
        pencil, xp, x = self.pencil, self.pencil.xp, ritz.vectors
        root, size = xp.sqrt(self.b), xp.abs(ritz.values)
        # Random signs keep the terms of a product from cancelling.
        scrambled = math.sqrt(pencil.n) * pencil.draw(x.shape[1]) * x
        scale = safe_norms(xp, pencil.a(scrambled) / root) + size * safe_norms(xp, root * x)
        scale = xp.maximum(scale, safe_norms(xp, self.a * x / root))
        resolved = resolution(pencil, size * safe_norms(xp, pencil.times_b(x) / root))
        resolved = select(xp, size > self._noise(goal, x), resolved, xp.inf)
        allowed = xp.minimum(goal.tol * scale, resolved)
        allowed = xp.maximum(allowed, ROUNDING_FLOOR * pencil.eps * scale)
        excess = safe_norms(xp, ritz.residuals / root) / nonzero(xp, allowed)
        excess = select(xp, indices(xp, size) < goal.k, excess)
        return ritz._replace(excess=xp.maximum(ritz.excess, excess))

    def _noise(self, goal: Goal, x: Array) -> Array:
        """Return for each vector the value that counts as zero."""
        return max(ZERO * self.pencil.eps, goal.noise) * self.pencil.seen(x)

    def is_drowned(self, values: Array, x: Array) -> bool:
        """Tell whether large terms cancel in a value, and leave more noise than signal."""
        xp, eps = self.pencil.xp, self.pencil.eps
        typical = xp.sort((self.a / self.b)[:, 0])[self.pencil.n // 2]
        signal = xp.maximum(xp.max(xp.abs(values)) / 1000, math.sqrt(eps) * typical)
        return bool(xp.any(eps * self.pencil.seen(x) > signal))

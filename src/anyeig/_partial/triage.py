"""Decide whether the norm of a pencil may stand for the scale that its wanted vectors see."""

import math
import sys
from dataclasses import dataclass

from anyeig._base.backend import Array
from anyeig._base.matrix import select
from anyeig._krylov.columns import dots, norms, unit
from anyeig._krylov.goal import ZERO, Goal, resolution
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.vetting import Vetted
from anyeig._partial.routes import Found
from anyeig._partial.rows import even_spread, is_uneven, probed_sizes, row_norms

# Small rows up to this share are outliers, such as the loosely tied nodes of a graph.
_OUTLIERS = 0.05


@dataclass
class Triage:
    """Reads the vetting probe, and spends more products only where that leaves a doubt."""

    pencil: Pencil
    goal: Goal
    probe: Array
    a: Vetted
    b: Vetted | None

    def may_search_plainly(self) -> bool:
        """Tell whether most rows are even, or the wanted end is that of the large rows."""
        pencil, xp = self.pencil, self.pencil.xp
        if not hasattr(xp, "linalg"):  # nothing else can run, and `may_trust` judges the result
            return True
        if self.b is not None and self._is_graded(self.b):
            return False
        trace = float(xp.sum(dots(xp, self.probe, self.a.image)))
        sizes = xp.sort(row_norms(xp, self.a.image)[:, 0])
        wants_large = self.goal.by_magnitude or pencil.sign * trace < 0
        if wants_large and sizes[-self.goal.k] * even_spread(pencil.eps) ** 2 > sizes[-1]:
            return True
        # Up to this spread the plain search is the faster in any precision, and mostly trusted.
        eps = sys.float_info.epsilon
        is_mostly_even = sizes[int(_OUTLIERS * pencil.n)] * even_spread(eps) > sizes[-1]
        return bool(is_mostly_even) or not self._is_graded(self.a, eps)

    def may_trust(self, found: Found) -> bool:
        """Tell whether each value is resolved, or zero beside the least row, or rows are even."""
        pencil, xp = self.pencil, self.pencil.xp
        if not found.is_met:  # nothing is claimed, so only a search with products left goes on
            return 2 * pencil.n_matvecs > pencil.max_matvecs or not self._is_graded(self.a)
        size = xp.abs(found.values) * norms(xp, pencil.times_b(found.x))
        allowed = xp.minimum(math.sqrt(self.goal.tol) * size, resolution(pencil, size))
        is_resolved = found.residual_norms < allowed
        if xp.all(is_resolved):
            return True
        least = xp.min(row_norms(xp, self.a.image)) * math.sqrt(pencil.n / self.probe.shape[1])
        scale = even_spread(pencil.eps) * least * norms(xp, found.x)
        is_zero = (size < ZERO * pencil.eps * scale) & (
            found.residual_norms < scale * math.sqrt(pencil.eps)
        )
        if xp.all(is_resolved | is_zero) or self._has_null_vector(found, size):
            return True
        return not self._is_graded(self.a)

    def _has_null_vector(self, found: Found, size: Array) -> bool:
        """Tell whether nearly all rows are large and cancel in a wanted value, as in a Laplacian.

        That value is then as uncertain as ‖A‖ says, however small the other rows are.
        """
        pencil, xp = self.pencil, self.pencil.xp
        rows, scale = row_norms(xp, self.a.image), pencil.norm_a * norms(xp, found.x)
        is_null = (size < ZERO * pencil.eps * scale) & (
            found.residual_norms < scale * math.sqrt(pencil.eps)
        )
        x, common = unit(xp, found.x), xp.sort(rows[:, 0])[int(_OUTLIERS * pencil.n)]
        seen = xp.sum(select(xp, is_null, dots(xp, x, xp.minimum(rows, common) * x)))
        return bool(seen * even_spread(pencil.eps) > xp.max(rows))

    def _is_graded(self, matrix: Vetted, eps: float | None = None) -> bool:
        pencil, xp = self.pencil, self.pencil.xp
        product = pencil.a if matrix is self.a else matrix.terms.product
        seems = is_uneven(xp, row_norms(xp, matrix.image), eps)  # so few columns exaggerate
        return bool(seems and is_uneven(xp, probed_sizes(pencil, product)[0], eps))

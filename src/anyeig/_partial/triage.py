"""Decide whether the norm of a pencil may stand for the scale that its wanted vectors see."""

import functools
import math
from dataclasses import dataclass

from anyeig._backend import Array
from anyeig._partial.columns import dots, norms
from anyeig._partial.goal import Goal, resolution
from anyeig._partial.pencil import Pencil
from anyeig._partial.routes import Found
from anyeig._partial.rows import even_spread, is_uneven, probed_sizes, row_norms
from anyeig._partial.vetting import Vetted


@dataclass
class Triage:
    """Reads the vetting probe, and spends more products only where that leaves a doubt."""

    pencil: Pencil
    goal: Goal
    probe: Array
    a: Vetted
    b: Vetted | None

    def may_search_plainly(self) -> bool:
        """Tell whether the rows are even, or the wanted end is that of the large rows."""
        pencil, xp = self.pencil, self.pencil.xp
        if not hasattr(xp, "linalg"):  # nothing else can run, and `may_trust` judges the result
            return True
        if self.b is not None and self._is_graded(self.b):
            return False
        trace = float(xp.sum(dots(xp, self.probe, self.a.image)))
        if self.goal.by_magnitude or pencil.sign * trace < 0:
            sizes = xp.sort(row_norms(xp, self.a.image)[:, 0])
            if sizes[-self.goal.k] * even_spread(pencil.eps) ** 2 > sizes[-1]:
                return True
        return not self._has_graded_a

    def may_trust(self, found: Found) -> bool:
        """Tell whether each residual is small beside its own value, or else the rows are even."""
        pencil, xp = self.pencil, self.pencil.xp
        if not found.is_met:  # nothing is claimed, so only a search with products left goes on
            return 2 * pencil.n_matvecs > pencil.max_matvecs or not self._has_graded_a
        size = xp.abs(found.values) * norms(xp, pencil.times_b(found.x))
        allowed = xp.minimum(math.sqrt(self.goal.tol) * size, resolution(pencil, size))
        return bool(xp.all(found.residual_norms < allowed)) or not self._has_graded_a

    @functools.cached_property
    def _has_graded_a(self) -> bool:
        return self._is_graded(self.a)

    def _is_graded(self, matrix: Vetted) -> bool:
        pencil, xp = self.pencil, self.pencil.xp
        product = pencil.a if matrix is self.a else matrix.terms.product
        seems = is_uneven(xp, row_norms(xp, matrix.image))  # so few columns exaggerate
        return bool(seems and is_uneven(xp, probed_sizes(pencil, product)[0]))

"""The iterative route for one problem: vet it, search, and restore its scale and derivatives."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anyeig._base.backend import Array, Arrays, Backend, device, products
from anyeig._base.errors import Cause
from anyeig._base.matrix import epsilon, real
from anyeig._base.random import generator
from anyeig._dense.phase import fix_phase
from anyeig._krylov.bases import NOT_DEFINITE, NOT_FINITE
from anyeig._krylov.columns import draw, norms, safe_norms, unit
from anyeig._krylov.operators import Coordinates
from anyeig._krylov.terms import Terms
from anyeig._partial.davidson import dominant_diagonal
from anyeig._partial.implicit import ImplicitRule
from anyeig._partial.pencil import ROUNDING_FLOOR, Goal, Pencil
from anyeig._partial.request import (
    Matrices,
    PartialEighResult,
    Report,
    Request,
)
from anyeig._partial.searches import block_width, from_graded, search_graded, search_plainly
from anyeig._partial.shift_invert import Inverse
from anyeig._partial.shifts import Shifts
from anyeig._partial.vetting import Found, Triage, Vetted, is_definite, vet

# Columns that vet a matrix. Asymmetry shows between any two.
_PROBE_COLUMNS = 4
# Up to this order (130 MB), a matrix that resists iteration is made dense.
_AFFORDABLE_ORDER = 4096
# With b, a product and the steps of Davidson around it take as long as so many in a filter.
_DAVIDSON_WEIGHT = 100
_MOST_STRETCH = 100
_NO_FLOOR = (
    "is singular, and a is not positive definite on its null space, as with Lagrange multipliers. "
    "Pass a sigma at or below the wanted values."
)


def solve_iteratively(matrices: Matrices, request: Request, report: Report) -> PartialEighResult:
    """Return the best pairs found, converged or not. Bad input raises LinAlgError."""
    a, b, preconditioner = matrices.a, matrices.b, matrices.preconditioner
    if b and not (preconditioner or matrices.solve) and (masses := _lumped_masses(b)) is not None:
        return _solve_lumped(matrices, masses, request, report)
    if matrices.solve or any(x and x.operators for x in (a, b, preconditioner)):
        return _solve_on_threads(matrices, request, report)
    # An adapter may have a faster way to run many small steps on plain arrays.
    arrays = *_stored(a), *_stored(b), *_stored(preconditioner), matrices.v0
    return a.backend.offload(
        _solve_arrays, *arrays, n=a.n, input_eps=matrices.input_eps, request=request, report=report
    )


def _stored(x: Terms | None) -> Arrays:
    """Return the dense part, and the rows, columns and values of the sparse one."""
    return x and x.dense, *(x.sparse[:3] if x and x.sparse else [None] * 3)


def _lumped_masses(b: Terms) -> Array | None:
    """Return the diagonal of a constant b, if that is all of it and is positive."""
    backend, xp = b.backend, b.backend.xp
    if backend.is_tracked(b.dense, b.sparse_values) or (masses := b.diagonal()) is None:
        return None
    if not backend.is_readable(masses) or not b.is_diagonal():
        return None
    is_real = b.row_sums() == xp.astype(masses, b.like.dtype)
    return masses if xp.all((masses > 0) & xp.isfinite(masses) & is_real) else None


def _solve_lumped(
    matrices: Matrices, masses: Array, request: Request, report: Report
) -> PartialEighResult:
    """Solve the standard problem for B^(−1/2) A B^(−1/2)."""
    backend, xp, like = matrices.a.backend, matrices.a.backend.xp, matrices.a.like
    a = matrices.a.widened()  # so that the scaling rounds less than the entries were
    root = xp.sqrt(xp.astype(masses, real(xp, a.like).dtype))
    v0 = None if matrices.v0 is None else root * xp.astype(matrices.v0, a.like.dtype)
    # Scaling back may stretch a residual by the spread of the masses, but rarely by all of it.
    spread = min(float(xp.max(masses) / xp.min(masses)), _MOST_STRETCH)
    tol = max(request.tol / spread, min(request.tol, ROUNDING_FLOOR * epsilon(xp, a.like)))
    standard = matrices._replace(a=a.scaled(1 / root), b=None, v0=v0)
    result = solve_iteratively(standard, request._replace(tol=tol), report)
    w, v = result.eigenvalues, fix_phase(xp, result.eigenvectors / root)
    w, v = xp.astype(w, real(xp, like).dtype), xp.astype(v, like.dtype)
    values, x, given = backend.detach(w), backend.detach(v), matrices.a.map(backend.detach)
    residuals = (given.symmetrized() if request.symmetrize else given).product(
        x
    ) - masses * x * values
    count = result.n_matvecs + request.k
    return PartialEighResult(w, v, safe_norms(xp, residuals), result.converged, count)


def _solve_arrays(
    backend: Backend, *arrays: Array, n: int, input_eps: float, request: Request, report: Report
) -> PartialEighResult:
    def terms(dense: Array, rows: Array, columns: Array, values: Array) -> Terms | None:
        if (entries := values if dense is None else dense) is None:
            return None
        like = backend.xp.zeros((), dtype=entries.dtype, device=device(entries))
        sparse = None if values is None else Coordinates(rows, columns, values, (n, n))
        return Terms(backend, n, like, dense, sparse)

    a, b, preconditioner = (terms(*arrays[i : i + 4]) for i in (0, 4, 8))
    assert a is not None
    matrices = Matrices(a, b, preconditioner, arrays[-1], (), input_eps)
    return _solve_on_threads(matrices, request, report)


def _solve_on_threads(matrices: Matrices, request: Request, report: Report) -> PartialEighResult:
    a = matrices.a
    needs_blas = a.operators or matrices.b or matrices.preconditioner or request.sigma is not None
    if needs_blas:
        return _solve(matrices, request, report)
    with products().threads_for(a.backend, a.dense, a.sparse):
        return _solve(matrices, request, report)


class _Outcome(NamedTuple):
    """What a search found, and the pencil in whose scale it did."""

    found: Found
    pencil: Pencil
    a: Vetted
    b: Vetted | None
    inverse: Inverse | None = None


@dataclass
class _Problem:
    """A vetted problem, and the searches that it may take."""

    matrices: Matrices
    request: Request
    pencil: Pencil
    probe: Array
    a: Vetted
    b: Vetted | None

    def __post_init__(self) -> None:
        by_magnitude = self.request.which == "magnitude"
        self.goal = Goal(self.request.k, self.request.tol, by_magnitude, 2 * by_magnitude)

    def search(self) -> _Outcome:
        """Multiply or factorise, whichever is asked for or should be the sooner done."""
        pencil, request, b = self.pencil, self.request, self.b
        may_factorize = request.may_factorize and self.matrices.preconditioner is None
        if request.sigma is not None:
            return self._factorized_first()
        price = self._shifts.price(request.k) if may_factorize and self._may_have_floor() else None
        weight = 1 if b is None else _DAVIDSON_WEIGHT
        if price is not None and (self.matrices.v0 is None or b):
            expected = self._shifts.filter_price(block_width(pencil.terms, request.k))
            if price < weight * expected:
                return self._factorized_first()
        if b and not is_definite(pencil, b.terms):
            if price is None and not request.is_retry:
                raise Cause.NOT_DEFINITE.error("b", message=NOT_DEFINITE)
            return self._factorized_first()
        if price is None:
            return self._multiplied()
        # Multiplying until that has cost as much as the factor at most doubles the better time.
        pencil.factor_price = price / weight
        outcome = self._multiplied()
        pencil.n_matvecs, pencil.factor_price = outcome.pencil.n_matvecs, math.inf
        if outcome.found.is_met or request.max_matvecs - pencil.n_matvecs < 10 * request.k:
            return outcome
        return self._factorized() or self._multiplied()

    def _factorized_first(self) -> _Outcome:
        pencil, b = self.pencil, self.b
        if b and not is_definite(pencil, b.terms, may_be_singular=True):
            raise Cause.NOT_DEFINITE.error("b", message=NOT_DEFINITE)
        if outcome := self._factorized():
            return outcome
        if b and not is_definite(pencil, b.terms):
            raise Cause.NOT_DEFINITE.error("b", message=_NO_FLOOR)
        return self._multiplied()

    def _may_have_floor(self) -> bool:
        """Tell whether a shift just below the spectrum may be found without knowing its end."""
        diagonal = self.a.terms.diagonal()
        return self.b is not None or (diagonal is not None and self.pencil.xp.all(diagonal >= 0))

    @functools.cached_property
    def _untamed(self) -> tuple[Vetted, Vetted | None]:
        return self.a.untamed(), self.b and self.b.untamed()

    def _untamed_pencil(self) -> Pencil:
        a, b = self._untamed
        return replace(self.pencil, terms=a.terms, b_terms=b and b.terms)

    @functools.cached_property
    def _shifts(self) -> Shifts:
        pencil = self._untamed_pencil()
        return Shifts(pencil if self.matrices.solve else pencil.widened())

    def _factorized(self) -> _Outcome | None:
        request, shifts, solve = self.request, self._shifts, self.matrices.solve
        wide, goal = shifts.pencil, self.goal._replace(noise=self.pencil.eps)
        wide.n_matvecs = self.pencil.n_matvecs
        allowed = _budget(self.matrices, request, is_filtered=False)
        wide.max_matvecs = min(wide.n_matvecs + allowed, request.max_matvecs)
        if request.sigma is None:
            reached = shifts.lowest(goal)
        else:
            reached = shifts.nearest(
                goal, request.sigma, solve.map(wide.backend.detach).product if solve else None
            )
        self.pencil.n_matvecs = wide.n_matvecs
        if reached is None:
            return None
        (ritz, inverse), pencil = reached, self._untamed_pencil()
        found = from_graded(pencil, shifts.grading, goal, ritz)
        xp, dtype = pencil.xp, wide.terms.like.dtype

        def narrow(x: Array) -> Array:
            return xp.astype(inverse.solve(xp.astype(x, dtype)), x.dtype)

        return _Outcome(found, pencil, *self._untamed, inverse._replace(solve=narrow))

    def _multiplied(self) -> _Outcome:
        matrices, request, pencil, goal = self.matrices, self.request, self.pencil, self.goal
        xp = pencil.xp
        v0 = None if matrices.v0 is None else unit(xp, matrices.v0)
        if v0 is not None and pencil.sign < 0:
            v0 = xp.flip(v0, axis=1)  # results ascend, and the leader comes first
        triage, found = Triage(pencil, goal, self.probe, self.a, self.b), None
        if request.method != "dense" and triage.may_search_plainly():
            pencil.max_matvecs = _budget(matrices, request, is_filtered=self.b is None)
            if pencil.is_plain and request.method in ("auto", "krylov") and not goal.by_magnitude:
                pencil.diagonal = dominant_diagonal(pencil, goal.k, self.probe, self.a.image)
            found = search_plainly(pencil, goal, request.method, v0)
            is_given_up = not found.is_met and pencil.n_matvecs > pencil.factor_price
            if is_given_up or triage.may_trust(found):
                return _Outcome(found, pencil, self.a, self.b)
        pencil = self._untamed_pencil()
        pencil.max_matvecs = _budget(matrices, request, is_filtered=True)
        if matrices.preconditioner is None:  # drop the one that the plain search made from b
            pencil.preconditioner = None
        m = pencil.n if request.method == "dense" else block_width(pencil.terms, goal.k)
        found = search_graded(pencil, goal, m, found.x if found else v0)
        return _Outcome(found, pencil, *self._untamed)


def _solve(matrices: Matrices, request: Request, report: Report) -> PartialEighResult:
    backend, k, n = matrices.a.backend, request.k, matrices.a.n
    xp, rng = backend.xp, generator(request.seed)
    probe = draw(xp, rng, n, _PROBE_COLUMNS, matrices.a.like)
    checks = probe, matrices.input_eps, request.symmetrize
    a = vet("a", matrices.a, *checks)
    b = None if matrices.b is None else vet("b", matrices.b, *checks)

    sign = -1 if request.which == "largest" and request.sigma is None else 1
    pencil = Pencil(a.terms, sign, rng, b and b.terms, n_matvecs=_PROBE_COLUMNS, report=report)
    pencil.raise_norm(float(xp.max(norms(xp, a.image))) or 1.0)
    if matrices.preconditioner is not None:
        pencil.preconditioner = matrices.preconditioner.map(backend.detach).product
        if not xp.all(xp.isfinite(pencil.preconditioner(probe))):
            raise Cause.NOT_FINITE.error("preconditioner", message=NOT_FINITE)

    found, pencil, a, b, inverse = _Problem(matrices, request, pencil, probe, a, b).search()
    converged = xp.asarray(found.is_met, device=device(probe))

    w = pencil.signed(found.values)
    order = xp.argsort(w, stable=True)
    w, residual_norms = xp.take(w, order), xp.take(found.residual_norms, order)
    v = fix_phase(xp, xp.take(found.x, order, axis=1))
    if converged:
        av, bv = a.tracked_product(v), b and b.tracked_product(v)
        pencil.n_matvecs += k * bool(matrices.a.operators)
        if av is not None or bv is not None:
            w, v = backend.apply(ImplicitRule(pencil, request.tol, inverse), av, bv, w, v)
    root_b = 1.0 if b is None else math.sqrt(b.factor)
    w, residual_norms = (x * root_b / a.factor for x in (w, residual_norms))
    return PartialEighResult(w * root_b, v * root_b, residual_norms, converged, pencil.n_matvecs)


def may_go_dense(matrices: Matrices, request: Request, spent: float) -> bool:
    """Tell whether a dense solve may follow a search that took so many products."""
    a = matrices.a
    is_affordable = a.n <= _AFFORDABLE_ORDER or a.dense is not None
    return request.method == "auto" and is_affordable and spent + a.n <= request.max_matvecs


def _budget(matrices: Matrices, request: Request, is_filtered: bool) -> float:
    """Return the products allowed to a search: under "auto", those worth a dense solve."""
    # A dense solve takes about as long as 4n dense products, or n²/100 steps of a sparse filter.
    n, is_sparse = matrices.a.n, all(x.is_sparse for x in (matrices.a, matrices.b) if x)
    is_cheap = is_filtered and is_sparse and matrices.preconditioner is None
    trial = max(4 * n, n * n // 100 if is_cheap else 0)
    return trial if may_go_dense(matrices, request, trial) else request.max_matvecs

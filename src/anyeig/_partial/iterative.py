"""The iterative route for one problem: vet it, search, and restore its scale and derivatives."""

import math
from collections.abc import Iterator
from dataclasses import replace

from anyeig._base.backend import Array, Backend, device, products
from anyeig._base.errors import Cause
from anyeig._base.matrix import real
from anyeig._base.random import generator
from anyeig._dense.phase import fix_phase
from anyeig._krylov.bases import NOT_FINITE
from anyeig._krylov.columns import draw, inner, norms, safe_norms, squared_norm, unit
from anyeig._krylov.terms import Terms
from anyeig._partial.chebyshev import chebyshev_steps
from anyeig._partial.davidson import davidson_steps
from anyeig._partial.fpl import follow_leaders
from anyeig._partial.implicit import ImplicitRule
from anyeig._partial.pencil import Goal, Patience, Pencil, Ritz
from anyeig._partial.request import (
    Matrices,
    PartialEighResult,
    PartialMethod,
    Report,
    Request,
    gather,
)
from anyeig._partial.stiff import Grading, stiff_steps
from anyeig._partial.thick_restart import basis_sizes, lanczos_steps, may_lack_copies
from anyeig._partial.vetting import Found, Triage, balanced_sizes, check_definite, vet

# Columns that vet a matrix. Asymmetry shows between any two.
_PROBE_COLUMNS = 4
# Up to this order (130 MB), a matrix that resists iteration is made dense.
_AFFORDABLE_ORDER = 4096
# Steps of a whole block before a flat residual counts as a stall. Those of a sparse filter are
# cheap, and on the mass matrix bcsstm08, 2000 gave up for two seeds of four, and 10,000 for none.
_GRACE_STEPS, _SPARSE_GRACE_STEPS = 2000, 10_000
# Products a pair, counting at least ten pairs, after which "auto" may filter an operator instead.
# On four grid Laplacians of 10⁴ rows, 40 took at most 1.4 times the CPU time of the best of 20, 80
# and never, and never took up to 6 times as long.
_KRYLOV_PRODUCTS = 40


def solve_iteratively(matrices: Matrices, request: Request, report: Report) -> PartialEighResult:
    """Return the best pairs found, converged or not. Bad input raises LinAlgError."""
    a, b, preconditioner = matrices.a, matrices.b, matrices.preconditioner
    if any(x and (x.sparse or x.operators) for x in (a, b, preconditioner)):
        return _solve_on_threads(matrices, request, report)
    # An adapter may have a faster way to run many small steps on plain arrays.
    arrays = a.dense, b and b.dense, preconditioner and preconditioner.dense, matrices.v0
    return a.backend.offload(
        _solve_arrays, *arrays, input_eps=matrices.input_eps, request=request, report=report
    )


def _solve_arrays(
    backend: Backend, *arrays: Array, input_eps: float, request: Request, report: Report
) -> PartialEighResult:
    return _solve_on_threads(gather(*arrays)._replace(input_eps=input_eps), request, report)


def _solve_on_threads(matrices: Matrices, request: Request, report: Report) -> PartialEighResult:
    a = matrices.a
    if a.operators or matrices.b or matrices.preconditioner:  # these may be work for BLAS
        return _solve(matrices, request, report)
    with products().threads_for(a.backend, a.dense, a.sparse):
        return _solve(matrices, request, report)


def _solve(matrices: Matrices, request: Request, report: Report) -> PartialEighResult:
    backend, k, n = matrices.a.backend, request.k, matrices.a.n
    xp, rng = backend.xp, generator(request.seed)
    probe = draw(xp, rng, n, _PROBE_COLUMNS, matrices.a.like)
    checks = probe, matrices.input_eps, request.symmetrize
    a = vet("a", matrices.a, *checks)
    b = None if matrices.b is None else vet("b", matrices.b, *checks)

    sign = -1 if request.which == "largest" else 1
    pencil = Pencil(a.terms, sign, rng, b and b.terms, n_matvecs=_PROBE_COLUMNS, report=report)
    pencil.raise_norm(float(xp.max(norms(xp, a.image))) or 1.0)
    if b is not None:
        check_definite(pencil, b.terms)
    if matrices.preconditioner is not None:
        pencil.preconditioner = matrices.preconditioner.map(backend.detach).product
        if not xp.all(xp.isfinite(pencil.preconditioner(probe))):
            raise Cause.NOT_FINITE.error("preconditioner", message=NOT_FINITE)

    by_magnitude = request.which == "magnitude"
    goal = Goal(k, request.tol, by_magnitude, sentinels=2 * by_magnitude)
    v0 = None if matrices.v0 is None else unit(xp, matrices.v0)
    if v0 is not None and sign < 0:
        v0 = xp.flip(v0, axis=1)  # results ascend, and the leader comes first
    triage, found = Triage(pencil, goal, probe, a, b), None
    if request.method != "dense" and triage.may_search_plainly():
        pencil.max_matvecs = _budget(matrices, request, is_filtered=b is None)
        found = _search_plainly(pencil, goal, request.method, v0)
    if found is None or not triage.may_trust(found):
        a, b = a.untamed(), b and b.untamed()
        pencil = replace(pencil, terms=a.terms, b_terms=b and b.terms)
        pencil.max_matvecs = _budget(matrices, request, is_filtered=True)
        if matrices.preconditioner is None:  # drop the one that the plain search made from b
            pencil.preconditioner = None
        m = n if request.method == "dense" else block_width(a.terms, k)
        found = _search_graded(pencil, goal, m, found.x if found else v0)
    converged = xp.asarray(found.is_met, device=device(probe))

    w = pencil.signed(found.values)
    order = xp.argsort(w, stable=True)
    w, residual_norms = xp.take(w, order), xp.take(found.residual_norms, order)
    v = fix_phase(xp, xp.take(found.x, order, axis=1))
    if converged:
        av, bv = a.tracked_product(v), b and b.tracked_product(v)
        pencil.n_matvecs += k * bool(matrices.a.operators)
        if av is not None or bv is not None:
            w, v = backend.apply(ImplicitRule(pencil, request.tol), av, bv, w, v)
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


def _search_plainly(pencil: Pencil, goal: Goal, method: PartialMethod, v0: Array | None) -> Found:
    """Search by the method asked for, and again if rounding has blurred a value.

    The second search is in a wider precision, or else must find each value's leading digit.
    """
    given = pencil.preconditioner
    _survey_b(pencil)
    if not pencil.is_plain:  # the Ritz values of these searches do not reveal ‖A‖
        pencil.raise_norm(pencil.survey(pencil.a, steps=8).norm)
    ritz, goal = _search(pencil, goal, method, v0)
    is_met, k = goal.error(pencil, ritz) <= 1, goal.k
    found = Found(ritz.values[:k], ritz.vectors[:, :k], ritz.residual_norms[:k], is_met)
    if not is_met or not goal.is_blurred(pencil, ritz):
        return found
    wide = replace(pencil, preconditioner=given, report=lambda _: None).widened()
    if wide.eps < pencil.eps:
        goal = goal._replace(noise=pencil.eps)
    else:
        goal, bx = goal._replace(is_strict=True), pencil.b and pencil.b(ritz.vectors)
        strict = goal.measure(pencil, ritz.values, ritz.vectors, ritz.residuals, bx)
        if goal.error(pencil, strict) <= 1:
            return found
    _survey_b(wide)
    ritz, goal = _search(wide, goal, method, None)
    return _rounded(pencil, wide, goal, ritz)


def _search_graded(pencil: Pencil, goal: Goal, m: int, v0: Array | None) -> Found:
    """Search on a block of m columns, in the widest precision. With m = n, solve densely."""
    xp, like = pencil.xp, pencil.terms.like
    if not hasattr(xp, "linalg"):
        message = "has rows that differ too widely in size to solve without the linalg extension."
        raise Cause.ILL_CONDITIONED.error("a", message=message)
    wide = pencil.widened()
    wide.row_sizes = rows = balanced_sizes(wide, wide.a)
    grading = Grading(wide, rows, balanced_sizes(wide, wide.b) if wide.b else xp.ones_like(rows))
    v0 = None if v0 is None else xp.astype(v0, wide.terms.like.dtype)
    goal = goal._replace(noise=pencil.eps)
    ritz = _run(wide, goal, stiff_steps(grading, goal, m, v0))
    found = _rounded(pencil, wide, goal, ritz)
    if grading.is_drowned(ritz.values[: goal.k], ritz.vectors[:, : goal.k]):
        raise Cause.ILL_CONDITIONED.error(
            "a",
            message="has large entries that cancel, and their rounding error exceeds the wanted "
            "eigenvalues. If a penalty ties unknowns together, lower it or eliminate them.",
        )
    # The derivative solves systems in this pencil.
    pencil.row_sizes = xp.astype(rows, real(xp, like).dtype)
    weights = xp.astype(grading.weights(ritz.values[: goal.k]), real(xp, like).dtype)
    pencil.preconditioner = pencil.preconditioner or (lambda x: x / weights)
    return found


def _survey_b(pencil: Pencil) -> None:
    """Estimate ‖B‖, and precondition by its diagonal if nothing better was given."""
    if (b := pencil.b_terms) is not None:
        pencil.norm_b = pencil.survey(b.product).norm
        if pencil.preconditioner is None and (diagonal := b.diagonal()) is not None:
            pencil.preconditioner = lambda x: x / diagonal


def _rounded(pencil: Pencil, wide: Pencil, goal: Goal, ritz: Ritz) -> Found:
    """Return the pairs of a wide pencil in the precision of the one given."""
    xp, like = pencil.xp, pencil.terms.like
    pencil.n_matvecs = wide.n_matvecs
    values = xp.astype(ritz.values[: goal.k], real(xp, like).dtype)
    x = xp.astype(ritz.vectors[:, : goal.k], like.dtype)
    is_met = goal.error(wide, ritz) <= 1
    return Found(values, x, safe_norms(xp, pencil.residuals(values, x)), is_met)


def block_width(terms: Terms, k: int) -> int:
    """Return k plus guard columns, which widen the gap that sets the rate of convergence.

    A random block of k or more meets every copy of a repeated value that is wanted.
    """
    m, width = k + max(4, k // 4), terms.block_size if terms.operators else 16
    return min(terms.n, width * math.ceil(m / width))


def _search(
    pencil: Pencil, goal: Goal, method: PartialMethod, v0: Array | None
) -> tuple[Ritz, Goal]:
    """Return the best pairs found, and the goal to judge them by."""
    xp, k = pencil.xp, goal.k
    if method == "fpl":
        return follow_leaders(pencil, goal, v0), goal
    if v0 is None:
        return _run(pencil, goal, _steps(pencil, goal, method, None)), goal

    # A warm start may be the wrong eigenvectors, with tiny residuals. The random columns beside
    # it find what it lacks, so they are watched too.
    goal = goal._replace(sentinels=max(goal.sentinels, 1))
    if v0.shape[1] > k:
        v0 = next(davidson_steps(pencil, goal, pencil.full_basis(v0, k))).vectors[:, :k]
    while True:
        start = pencil.full_basis(v0, 1)
        ritz = _run(pencil, goal, _steps(pencil, goal, method, start))
        v0 = ritz.vectors[:, :k]
        retained = squared_norm(xp, inner(xp, v0, pencil.times_b(start)))
        # Once displaced columns of the start are the sentinels, these prove nothing.
        is_whole = ritz.values.shape[0] == pencil.n
        if start.shape[1] - retained < 0.5 or is_whole or goal.error(pencil, ritz) > 1:
            return ritz, goal


def _steps(pencil: Pencil, goal: Goal, method: PartialMethod, warm: Array | None) -> Iterator[Ritz]:
    terms, m = pencil.terms, block_width(pencil.terms, goal.k)
    may_filter = method == "auto" and pencil.is_plain and not goal.by_magnitude
    if method != "chebyshev" and not (may_filter and terms.is_sparse):
        budget = pencil.n_matvecs + _KRYLOV_PRODUCTS * max(goal.k, 10) * terms.block_size
        is_narrow = pencil.is_plain and warm is None
        for ritz in _narrow_steps(pencil, goal) if is_narrow else _wide_steps(pencil, goal, warm):
            yield ritz
            is_hard = pencil.n_matvecs > budget and goal.error(pencil, ritz) > goal.tol**-0.5
            if may_filter and terms.operators and is_hard:
                break
        else:
            return
    yield from chebyshev_steps(pencil, goal, m, warm)


def _narrow_steps(pencil: Pencil, goal: Goal) -> Iterator[Ritz]:
    """Run Lanczos. Davidson then checks its predicted residuals, or finds the copies it lacks."""
    width, found = max(pencil.terms.block_size, min(goal.k, 2)), None
    if basis_sizes(goal, width)[1] + width <= pencil.n:
        for ritz in lanczos_steps(pencil, goal, pencil.full_basis(pencil.draw(width), width)):
            if goal.error(pencil, ritz) > 1:
                yield ritz
        found = None if may_lack_copies(pencil, goal, ritz, width) else ritz.vectors
    if found is None:
        yield from _wide_steps(pencil, goal, None)
    else:
        yield from davidson_steps(pencil, goal, pencil.full_basis(found, goal.watched))


def _wide_steps(pencil: Pencil, goal: Goal, warm: Array | None) -> Iterator[Ritz]:
    m = block_width(pencil.terms, goal.k)
    start = pencil.full_basis(pencil.draw(m) if warm is None else warm, m)
    return davidson_steps(pencil, goal, start)


def _run(pencil: Pencil, goal: Goal, steps: Iterator[Ritz]) -> Ritz:
    """Take steps until the goal is met, the products run out or the residuals stall."""
    ritz = next(steps)
    first_error = goal.error(pencil, ritz)
    grace = _SPARSE_GRACE_STEPS if pencil.terms.is_sparse and pencil.is_plain else _GRACE_STEPS
    patience = Patience(grace * block_width(pencil.terms, goal.k))
    while (error := goal.error(pencil, ritz)) > 1:
        pencil.report(1 - math.log(error) / math.log(first_error))
        has_stalled = patience.is_spent(goal.largest_open_residual(pencil, ritz), pencil.n_matvecs)
        if has_stalled or pencil.matvecs_left < 2 * ritz.values.shape[0]:
            break
        if (following := next(steps, None)) is None:
            break
        ritz = following
    return ritz

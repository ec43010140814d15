"""The iterative route for one problem: vet it, search, and restore its scale and derivatives."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from anyeig._base.backend import Array, Backend, device, products
from anyeig._base.matrix import total
from anyeig._base.random import generator
from anyeig._dense.phase import fix_phase
from anyeig._krylov.columns import draw, norms, unit
from anyeig._krylov.goal import Goal
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.terms import Terms
from anyeig._krylov.vetting import Vetted, fault, vet
from anyeig._partial.costs import budget
from anyeig._partial.definite import check_definite
from anyeig._partial.implicit import ImplicitRule
from anyeig._partial.operands import Operands, gather
from anyeig._partial.options import Request
from anyeig._partial.result import PartialEighResult
from anyeig._partial.routes import search_graded, search_plainly
from anyeig._partial.search import block_size
from anyeig._partial.triage import Triage

# Columns that vet a matrix. Asymmetry shows between any two.
_PROBE_COLUMNS = 4


def solve_iteratively(
    operands: Operands, request: Request, report: Callable[[float], None]
) -> PartialEighResult:
    """Return the best pairs found, converged or not. Bad input raises LinAlgError."""
    matrices = operands.a, operands.b, operands.preconditioner
    if any(x and (x.sparse or x.operators) for x in matrices):
        return _solve_on_threads(operands, request, report)
    # An adapter may have a faster way to run many small steps on plain arrays.
    arrays = (*(x and x.dense for x in matrices), operands.v0)
    options = {"input_eps": operands.input_eps, "request": request, "report": report}
    return operands.a.backend.accelerate(_solve_arrays, *arrays, **options)


def _solve_arrays(
    backend: Backend, *arrays: Array, input_eps: float, **options: Any
) -> PartialEighResult:
    return _solve_on_threads(gather(*arrays)._replace(input_eps=input_eps), **options)


def _solve_on_threads(
    operands: Operands, request: Request, report: Callable[[float], None]
) -> PartialEighResult:
    a = operands.a
    if a.operators or operands.b or operands.preconditioner:  # these may be work for BLAS
        return _solve(operands, request, report)
    with products().threads_for(a.backend, a.dense, a.sparse):
        return _solve(operands, request, report)


def _solve(
    operands: Operands, request: Request, report: Callable[[float], None]
) -> PartialEighResult:
    backend, k, n = operands.a.backend, request.k, operands.a.n
    xp, rng = backend.xp, generator(request.seed)
    probe = draw(xp, rng, n, _PROBE_COLUMNS, operands.a.like)
    checks = probe, operands.input_eps, request.symmetrize
    a = vet("a", operands.a, *checks)
    b = None if operands.b is None else vet("b", operands.b, *checks)

    sign = -1 if request.which == "largest" else 1
    pencil = Pencil(a.terms, sign, None, None, rng, n_matvecs=_PROBE_COLUMNS)
    pencil.raise_norm(float(xp.max(norms(xp, a.image))) or 1.0)
    if b is not None:
        check_definite(pencil, b.terms)
    if operands.preconditioner is not None:
        pencil.preconditioner = operands.preconditioner.map(backend.detach).product
        if not xp.all(xp.isfinite(pencil.preconditioner(probe))):
            raise fault("preconditioner", "not finite")

    by_magnitude = request.which == "magnitude"
    goal = Goal(k, request.tol, by_magnitude, sentinels=2 * by_magnitude)
    v0 = None if operands.v0 is None else unit(xp, operands.v0)
    if v0 is not None and sign < 0:
        v0 = xp.flip(v0, axis=1)  # results ascend, and the leader comes first
    triage, found = Triage(pencil, goal, probe, a, b), None
    if request.method != "dense" and triage.may_search_plainly():
        pencil.max_matvecs = budget(operands, request, is_filtered=b is None)
        found = search_plainly(pencil, b and b.terms, goal, request.method, v0, report)
    if found is None or not triage.may_trust(found):
        a, b = _untamed(operands.a, a), _untamed(operands.b, b) if operands.b and b else None
        pencil = replace(pencil, terms=a.terms, max_matvecs=budget(operands, request, True))
        if operands.preconditioner is None:  # drop the one that the plain search made from b
            pencil.preconditioner = None
        m = n if request.method == "dense" else block_size(a.terms, k)
        found = search_graded(pencil, b and b.terms, goal, m, found.x if found else v0, report)
    converged = xp.asarray(found.is_met, device=device(probe))

    w = pencil.signed(found.values)
    order = xp.argsort(w, stable=True)
    w, residual_norms = xp.take(w, order), xp.take(found.residual_norms, order)
    v = fix_phase(xp, xp.take(found.x, order, axis=1))
    if converged:
        av, bv = _tracked_product(operands.a, a, v), _tracked_product(operands.b, b, v)
        pencil.n_matvecs += k * bool(operands.a.operators)
        if av is not None or bv is not None:
            w, v = backend.apply(ImplicitRule(pencil, request.tol), av, bv, w, v)
    root_b = 1.0 if b is None else math.sqrt(b.factor)
    w, residual_norms = (x * root_b / a.factor for x in (w, residual_norms))
    return PartialEighResult(w * root_b, v * root_b, residual_norms, converged, pencil.n_matvecs)


def _untamed(given: Terms, vetted: Vetted) -> Vetted:
    """Undo a scaling by the largest rows, under which the smallest may have underflowed."""
    if vetted.factor == 1:
        return vetted
    terms = replace(given.map(given.backend.detach).symmetrized(), is_hermitian=True)
    return Vetted(terms, 1.0, vetted.image / vetted.factor)


def _tracked_product(given: Terms | None, vetted: Vetted | None, v: Array) -> Array | None:
    """Return the product with the vetted matrix as a function of the given one, if it varies."""
    if given is None or vetted is None:
        return None
    backend, parts = given.backend, [operator(v) for operator in given.operators]
    if backend.is_tracked(given.dense, given.sparse and given.sparse.values):
        parts.append(replace(given, operators=()).symmetrized().product(v))
    image = total(*parts)
    return vetted.factor * image if image is not None and backend.is_tracked(image) else None

"""The iterative route for one problem: vet it, search, and restore its scale and derivatives."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from anyeig._backend import Array, Backend, device, products
from anyeig._matrix import real, total, widest_dtype
from anyeig._partial.columns import draw, nonzero, norms, safe_norms
from anyeig._partial.goal import Goal, Ritz
from anyeig._partial.implicit import ImplicitRule
from anyeig._partial.operands import Operands, gather
from anyeig._partial.options import Request
from anyeig._partial.pencil import Pencil
from anyeig._partial.perturbed_leader import follow_leaders
from anyeig._partial.result import PartialEighResult
from anyeig._partial.search import search
from anyeig._partial.spectrum import survey
from anyeig._partial.terms import Terms
from anyeig._partial.vetting import Vetted, fault, vet
from anyeig._phase import fix_phase
from anyeig._random import generator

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
    pencil = Pencil(a.terms, sign, None, None, rng, max_matvecs=request.max_matvecs)
    pencil.n_matvecs = _PROBE_COLUMNS
    pencil.raise_norm(float(xp.max(norms(xp, a.image))) or 1.0)
    if b is not None:
        _set_metric(pencil, b.terms)
    if operands.preconditioner is not None:
        pencil.preconditioner = operands.preconditioner.map(backend.detach).product
        if not xp.all(xp.isfinite(pencil.preconditioner(probe))):
            raise fault("preconditioner", "not finite")
    if b is not None or operands.preconditioner is not None:
        # The Ritz values of these searches do not reveal ‖A‖.
        pencil.raise_norm(survey(pencil, pencil.a, steps=8).norm)

    by_magnitude = request.which == "magnitude"
    goal = Goal(k, request.tol, by_magnitude, sentinels=2 * by_magnitude)
    v0 = None if operands.v0 is None else operands.v0 / nonzero(xp, safe_norms(xp, operands.v0))
    if request.method == "fpl":
        if v0 is not None and sign < 0:
            v0 = xp.flip(v0, axis=1)  # results ascend, and the leader comes first
        ritz = follow_leaders(pencil, goal, v0, report)
    else:
        ritz, goal = search(pencil, goal, request.method, v0, report)
    is_met = goal.error(pencil, ritz) <= 1
    wide = _wider_dtype(operands)
    if is_met and wide is not None and request.method != "fpl" and goal.is_blurred(pencil, ritz):
        ritz, is_met = _search_in(wide, pencil, b, goal, request.method)
    converged = xp.asarray(is_met, device=device(probe))

    w = pencil.signed(ritz.values[:k])
    order = xp.argsort(w, stable=True)
    w, residual_norms = xp.take(w, order), xp.take(ritz.residual_norms, order)
    v = fix_phase(xp, xp.take(ritz.vectors, order, axis=1))
    if converged:
        av, bv = _tracked_product(operands.a, a, v), _tracked_product(operands.b, b, v)
        pencil.n_matvecs += k * bool(operands.a.operators)
        if av is not None or bv is not None:
            w, v = backend.apply(ImplicitRule(pencil, request.tol), av, bv, w, v)
    root_b = 1.0 if b is None else math.sqrt(b.factor)
    w, residual_norms = (x * root_b / a.factor for x in (w, residual_norms))
    return PartialEighResult(w * root_b, v * root_b, residual_norms, converged, pencil.n_matvecs)


def _wider_dtype(operands: Operands) -> Any:
    """Return the double precision to which stored single precision matrices can be raised."""
    a, xp = operands.a, operands.a.backend.xp
    has_operators = any(x and x.operators for x in (a, operands.b))
    if has_operators or operands.preconditioner or xp.finfo(a.like.dtype).bits == 64:
        return None
    widest = widest_dtype(xp, a.like)
    return None if widest == a.like.dtype else widest


def _search_in(
    dtype: Any, pencil: Pencil, b: Vetted | None, goal: Goal, method: str
) -> tuple[Ritz, bool]:
    """Search again in a higher precision. Return the pairs rounded, and whether they converged."""
    xp, like = pencil.xp, pencil.terms.like

    def widen(x: Array) -> Array:
        return xp.astype(x, dtype)

    wide = replace(pencil, terms=pencil.terms.map(widen), b=None, preconditioner=None)
    if b is not None:
        _set_metric(wide, b.terms.map(widen))
    ritz, goal = search(wide, goal._replace(noise=pencil.eps), method, None, lambda _: None)
    pencil.n_matvecs = wide.n_matvecs
    values = xp.astype(ritz.values[: goal.k], real(xp, like).dtype)
    x = xp.astype(ritz.vectors[:, : goal.k], like.dtype)
    rounded = goal.assess(pencil, values, x, pencil.a(x), pencil.b and pencil.b(x))
    return rounded, goal.error(wide, ritz) <= 1


def _set_metric(pencil: Pencil, b: Terms) -> None:
    """Check b as far as is cheap, and precondition by its diagonal."""
    backend, xp = pencil.backend, pencil.xp
    spectrum, diagonal = survey(pencil, b.product), b.diagonal()
    is_definite = spectrum.nodes[0] > 0 and (diagonal is None or bool(xp.all(diagonal > 0)))
    if is_definite and b.dense is not None:
        is_definite = bool(xp.all(xp.isfinite(backend.cholesky(b.to_dense()))))
    if not is_definite:
        raise fault("b", "not positive definite")
    pencil.b, pencil.norm_b = b.product, spectrum.norm
    if diagonal is not None:
        pencil.preconditioner = lambda x: x / diagonal


def _tracked_product(given: Terms | None, vetted: Vetted | None, v: Array) -> Array | None:
    """Return the product with the vetted matrix as a function of the given one, if it varies."""
    if given is None or vetted is None:
        return None
    backend, parts = given.backend, [operator(v) for operator in given.operators]
    if backend.is_tracked(given.dense, given.sparse and given.sparse.values):
        parts.append(replace(given, operators=()).symmetrized().product(v))
    image = total(*parts)
    return vetted.factor * image if image is not None and backend.is_tracked(image) else None

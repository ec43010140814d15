"""The dense route: solve for all pairs, and keep the wanted ones."""

import math

from anyeig._checks import asymmetry_tolerance
from anyeig._dense import decompose
from anyeig._matrix import hermitian_part
from anyeig._partial.columns import safe_norms
from anyeig._partial.operands import Operands
from anyeig._partial.result import PartialEighResult
from anyeig._problem import pose


def solve_densely(
    operands: Operands, k: int, which: str, on_error: str, symmetrize: bool
) -> PartialEighResult:
    backend, n = operands.a.backend, operands.a.n
    xp = backend.xp
    with backend.exact_arithmetic():
        a, b = operands.a.to_dense(), None if operands.b is None else operands.b.to_dense()
    tolerance = asymmetry_tolerance(operands.input_eps, symmetrize)
    problem = pose(a, b, on_error=on_error)._replace(tolerance=tolerance)
    w, v = decompose(problem, "cond", None)
    if which == "magnitude":
        kept = xp.sort(xp.argsort(xp.abs(w), axis=-1, stable=True)[..., n - k :], axis=-1)
        columns = xp.broadcast_to(kept[..., None, :], (*v.shape[:-1], k))
        w, v = xp.take_along_axis(w, kept, axis=-1), xp.take_along_axis(v, columns, axis=-1)
    else:
        kept = slice(0, k) if which == "smallest" else slice(n - k, n)
        w, v = w[..., kept], v[..., kept]
    # The product is a copy, which lets the other n − k vectors go.
    w = 1 * xp.broadcast_to(w, (*operands.batch, k))
    v = 1 * xp.broadcast_to(v, (*operands.batch, n, k))

    with backend.exact_arithmetic():
        values, x = backend.detach(w), backend.detach(v)
        bx = x if b is None else hermitian_part(xp, backend.detach(b)) @ x
        residuals = hermitian_part(xp, backend.detach(a)) @ x - bx * values[..., None, :]
        residual_norms = safe_norms(xp, residuals)
    converged = xp.asarray(xp.all(xp.isfinite(values), axis=-1))
    return PartialEighResult(w, v, residual_norms, converged, n * math.prod(operands.batch))

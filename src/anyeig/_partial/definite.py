"""Decide whether b is positive definite."""

import itertools
import math

from anyeig._base.errors import LinAlgError
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.terms import Terms
from anyeig._krylov.vetting import fault
from anyeig._partial.conjugate import conjugate_gradients
from anyeig._partial.rows import balanced_sizes

# The chance that a random vector holds too little of a negative direction to show it.
_RISK = 1e-7


def check_definite(pencil: Pencil, b: Terms) -> None:
    """Raise unless a Hermitian b is positive definite to working precision."""
    xp, diagonal = pencil.xp, b.diagonal()
    if diagonal is not None and not xp.all(diagonal > 0):
        is_definite = False
    elif b.dense is not None:
        is_definite = bool(xp.all(xp.isfinite(b.backend.cholesky(b.to_dense()))))
    else:
        is_definite = _is_definite_by_products(pencil, b)
    if not is_definite:
        raise fault("b", "not positive definite")


def _is_definite_by_products(pencil: Pencil, b: Terms) -> bool:
    """Solve a system with a random right side, in O(n) memory.

    While their curvatures are positive, conjugate gradients cannot shrink the part of the residual
    that lies along an eigenvalue ≤ 0. So convergence shows that there is no such part.
    """
    xp, n, sizes, b = pencil.xp, b.n, b.diagonal(), b.widened()
    rhs = pencil.draw(1)
    root = xp.sqrt(balanced_sizes(pencil, b.product) if sizes is None else sizes)
    steps = conjugate_gradients(
        xp, lambda x: b.product(x / root) / root, xp.astype(rhs, b.like.dtype)
    )
    # A mass matrix takes dozens of steps, and the Laplacian of a path takes n.
    for step in itertools.islice(steps, 10_000 + 20 * n):
        if not float(step.curvature[0]) > pencil.eps:
            return False
        if float(step.residual_norms[0]) < _RISK / math.sqrt(n):
            return True
    raise LinAlgError(
        "b is too ill-conditioned for its products to show that it is positive definite. Pass it "
        "as a dense array, which is factorised.",
        cause="ill-conditioned",
    )

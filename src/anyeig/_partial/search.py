"""Run a block method until it meets its goal, runs out of products or stalls."""

import math
from collections.abc import Callable, Iterator

from anyeig._backend import Array
from anyeig._matrix import adjoint, diagonal
from anyeig._partial.chebyshev import chebyshev_steps
from anyeig._partial.goal import Goal, Patience, Ritz
from anyeig._partial.krylov import krylov_steps
from anyeig._partial.pencil import Pencil
from anyeig._partial.polynomial import Band
from anyeig._partial.subspace import Basis, full_basis, is_accurate, whitening, with_products

# Steps of a whole block before a flat residual counts as a stall.
_GRACE_STEPS = 2000
# Krylov steps after which the Ritz values say how hard the problem is.
_TRIAL_STEPS = 5
# Predicted steps from which a filter is cheaper. On a stored matrix it halves the memory traffic;
# on an operator it only saves orthogonalisation, and needs about half as many products again.
_HARD_IF_STORED, _HARD_IF_OPERATOR = 25, 150


def search(
    pencil: Pencil,
    goal: Goal,
    method: str,
    probe: Basis,
    v0: Array | None,
    report: Callable[[float], None],
) -> tuple[Ritz, Goal]:
    """Return the best pairs found, and the goal to judge them by. `probe` sets the block size."""
    xp, k, m = pencil.xp, goal.k, probe.x.shape[1]
    if v0 is None:
        return _run(pencil, goal, _steps(pencil, goal, method, probe, None), report), goal

    # A warm start may be the wrong eigenvectors, with tiny residuals. The random columns beside
    # it find what it lacks, so they are watched too.
    goal = goal._replace(sentinels=max(goal.sentinels, 1))
    if v0.shape[1] > k:
        v0 = next(krylov_steps(pencil, goal, _prepared(pencil, v0, k))).vectors[:, :k]
    while True:
        start = full_basis(pencil, v0, 1)
        ritz = _run(pencil, goal, _steps(pencil, goal, method, probe, start), report)
        v0 = ritz.vectors[:, :k]
        retained = float(xp.sum(xp.abs(adjoint(xp, v0) @ pencil.times_b(start)) ** 2))
        # Once displaced columns of the start are the sentinels, these prove nothing.
        if start.shape[1] - retained < 0.5 or m == pencil.n or goal.error(pencil, ritz) > 1:
            return ritz, goal


def _prepared(pencil: Pencil, x: Array, m: int) -> Basis:
    return with_products(pencil, full_basis(pencil, x, m))


def _steps(
    pencil: Pencil, goal: Goal, method: str, probe: Basis, warm: Array | None
) -> Iterator[Ritz]:
    m = probe.x.shape[1]
    can_filter = pencil.b is None and pencil.preconditioner is None and not goal.by_magnitude
    if method == "chebyshev" or (method == "auto" and can_filter and pencil.terms.is_sparse):
        if warm is None:
            yield from chebyshev_steps(pencil, goal, probe.x, probe.ax)
        else:
            yield from chebyshev_steps(pencil, goal, full_basis(pencil, warm, m), None)
        return
    start = _orthonormal(pencil, probe) if warm is None else _prepared(pencil, warm, m)
    for step, ritz in enumerate(krylov_steps(pencil, goal, start)):
        yield ritz
        if method == "auto" and can_filter and step >= _TRIAL_STEPS and _is_hard(pencil, goal, ritz):
            yield from chebyshev_steps(pencil, goal, ritz.vectors, None)
            return


def _orthonormal(pencil: Pencil, probe: Basis) -> Basis:
    """Orthonormalise the probe, without new products if it is well conditioned."""
    xp, m = pencil.xp, probe.x.shape[1]
    gram = adjoint(xp, probe.x) @ (probe.x if probe.bx is None else probe.bx)
    lengths = xp.sqrt(xp.abs(diagonal(xp, gram)))
    transform, least = whitening(pencil.backend, gram, lengths, pencil.eps)
    if transform.shape[1] == m and is_accurate(least, pencil.eps):
        return probe.times(transform)
    return _prepared(pencil, probe.x, m)


def _is_hard(pencil: Pencil, goal: Goal, ritz: Ritz) -> bool:
    """Predict the steps that are left from the gap below the end of the block."""
    xp = pencil.xp
    if pencil.highest <= float(ritz.values[-1]):
        return False
    band = Band(float(ritz.values[-1]), pencil.highest)
    rate = float(band.rates(xp, ritz.values)[goal.k - 1])
    limit = _HARD_IF_OPERATOR if pencil.terms.operators else _HARD_IF_STORED
    return math.log(goal.error(pencil, ritz)) > limit * rate


def _run(
    pencil: Pencil, goal: Goal, steps: Iterator[Ritz], report: Callable[[float], None]
) -> Ritz:
    ritz = next(steps)
    first_error = goal.error(pencil, ritz)
    patience = Patience(_GRACE_STEPS * ritz.values.shape[0])
    while (error := goal.error(pencil, ritz)) > 1:
        report(1 - math.log(error) / math.log(first_error))
        has_stalled = patience.is_spent(goal.largest_open_residual(pencil, ritz), pencil.n_matvecs)
        if has_stalled or pencil.matvecs_left < 2 * ritz.values.shape[0]:
            break
        if (following := next(steps, None)) is None:
            break
        ritz = following
    return ritz
